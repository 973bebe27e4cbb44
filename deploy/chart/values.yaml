image:
  repository: ghcr.io/crdbus/crdbus
  # Defaults to the chart's appVersion.
  tag: ""
  # Takes precedence over the tag.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

install:
  # A Job runs `crdbus install`, for the CRDs and admission policies. Turn it off to run that yourself.
  enabled: true
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 256Mi}

rbac:
  # Kinds that the watcher may list and watch, e.g. [{apiGroups: [apps], resources: [deployments]}].
  watch: []
  # Kinds that the hook worker may also read and write: the parents and children of its controllers.
  manage: []
  # Grants both for every kind, Secrets included, as people coming from Metacontroller expect.
  allKinds: false

watcher:
  # Each replica watches and holds every kind that is in use, so that a standby takes over at once.
  replicas: 2
  # A kind whose objects take more than this is reported as too large, and the others go on.
  maxKindBytes: 512Mi
  # For each replica. Request twice the sum of crdbus_watcher_stored_bytes: a standby that is evicted
  # for using more than it requested must list everything again.
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 2Gi}
  extraArgs: []

dispatcher:
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}
  extraArgs: []

# The worker for CompositeControllers and DecoratorControllers.
hooks:
  # Turn it off while Metacontroller runs in the cluster.
  enabled: true
  # An existing namespace, for hooks that are called by a bare Service name. Defaults to the release's.
  namespace: ""
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}
  extraArgs: []
  autoscaling:
    # Needs an adapter that serves the metric on external.metrics.k8s.io.
    enabled: false
    minReplicas: 2
    maxReplicas: 10
    metric: crdbus_hook_keys_queued
    queuedKeysPerReplica: 100

# The worker for Deferred objects.
deferred:
  enabled: true
  # Lets this worker, and only this one, act as any user, which it needs to write an object with its
  # submitter's rights. Without it, each Deferred waits and says to set this value.
  impersonate: false
  replicas: 2
  resources:
    requests: {cpu: 50m, memory: 64Mi}
    limits: {memory: 512Mi}
  extraArgs: []

nats:
  # Also the number of copies of each stream.
  replicas: 3
  storage:
    size: 2Gi
    # Defaults to the cluster's default class.
    className: ""
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}
  extraArgs: []
  # Existing namespaces that get a Secret crdbus-bus-ROLE, e.g. [{namespace: shop, role: worker}].
  # The roles are worker, observer and reader.
  clients: []

# An existing NATS with JetStream. Setting the URL leaves the chart's own NATS out.
externalNATS:
  url: ""
  streamReplicas: 3
  # The keys in each Secret: password (username, password), creds (nats.creds),
  # certificate (tls.crt, tls.key) or none.
  auth: password
  # Whether each Secret also has a ca.crt for the server's certificate.
  privateCA: false
  secrets:
    watcher: crdbus-bus-watcher
    dispatcher: crdbus-bus-dispatcher
    worker: crdbus-bus-worker

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may scrape /metrics.
  metricsFrom:
    - namespaceSelector: {}
  # Peers that may reach NATS, besides crdbus itself and the namespaces in nats.clients.
  busFrom: []

monitoring:
  # These two are left out, with a note, while the Prometheus Operator's CRDs are missing.
  serviceMonitor: false
  alerts: false
  # Labels by which Prometheus selects them.
  labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false

logLevel: info
logFormat: json
# Added to every container, e.g. OTEL_EXPORTER_OTLP_ENDPOINT.
env: []

podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
priorityClassName: ""
# Where the platform assigns user ids, set runAsUser, runAsGroup and fsGroup to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
