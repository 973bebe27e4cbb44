# Generated from deploy/chart by `make manifests`. Do not edit.
apiVersion: v1
kind: Namespace
metadata:
  name: crdbus-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Source: crdbus/templates/networkpolicy.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: crdbus
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: network
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: crdbus
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8080}]
      from:
        - namespaceSelector: {}

---
# Source: crdbus/templates/networkpolicy.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: crdbus-nats
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: nats
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: crdbus
      app.kubernetes.io/component: nats
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6222}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: crdbus
              app.kubernetes.io/component: nats
    - ports: [{port: 4222}]
      from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: "crdbus-system"
          podSelector:
            matchLabels:
              app.kubernetes.io/name: crdbus

---
# Source: crdbus/templates/nats.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: crdbus-nats
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: nats
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: crdbus
      app.kubernetes.io/component: nats

---
# Source: crdbus/templates/roles.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: crdbus-watcher
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: watcher
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: crdbus
      app.kubernetes.io/component: watcher

---
# Source: crdbus/templates/roles.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: crdbus-dispatcher
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: dispatcher
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: crdbus
      app.kubernetes.io/component: dispatcher

---
# Source: crdbus/templates/roles.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: crdbus-hooks
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: hooks
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: crdbus
      app.kubernetes.io/component: hooks

---
# Source: crdbus/templates/roles.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: crdbus-deferred
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: deferred
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: crdbus
      app.kubernetes.io/component: deferred

---
# Source: crdbus/templates/install.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: crdbus-install
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: install
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"

---
# Source: crdbus/templates/nats.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: crdbus-nats
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: nats
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"

---
# Source: crdbus/templates/roles.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: crdbus-watcher
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: watcher
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"

---
# Source: crdbus/templates/roles.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: crdbus-dispatcher
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: dispatcher
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"

---
# Source: crdbus/templates/roles.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: crdbus-hooks
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: hooks
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"

---
# Source: crdbus/templates/roles.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: crdbus-deferred
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: deferred
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"

---
# Source: crdbus/templates/nats-secrets.yaml
apiVersion: v1
kind: Secret
metadata:
  name: crdbus-nats
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: nats
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
type: Opaque

---
# Source: crdbus/templates/nats-secrets.yaml
apiVersion: v1
kind: Secret
metadata:
  name: crdbus-bus-dispatcher
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: nats
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
type: Opaque

---
# Source: crdbus/templates/nats-secrets.yaml
apiVersion: v1
kind: Secret
metadata:
  name: crdbus-bus-reader
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: nats
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
type: Opaque

---
# Source: crdbus/templates/nats-secrets.yaml
apiVersion: v1
kind: Secret
metadata:
  name: crdbus-bus-watcher
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: nats
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
type: Opaque

---
# Source: crdbus/templates/nats-secrets.yaml
apiVersion: v1
kind: Secret
metadata:
  name: crdbus-bus-worker
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: nats
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
type: Opaque

---
# Source: crdbus/templates/install.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: crdbus-install
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: install
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: ["crdbus-system"]
    verbs: [get]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [get, create]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [controllers.crdbus.dev, deferreds.crdbus.dev]
    verbs: [patch]
  - apiGroups: [admissionregistration.k8s.io]
    resources:
      - validatingadmissionpolicies
      - validatingadmissionpolicybindings
      - mutatingadmissionpolicies
      - mutatingadmissionpolicybindings
    resourceNames: [deferred-submitter.crdbus.dev]
    verbs: [get, create, update, patch]
  - apiGroups: [crdbus.dev]
    resources: [deferreds]
    verbs: [list, create, patch]

---
# Source: crdbus/templates/rbac-deferred.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: crdbus-deferred
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: deferred
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [crdbus.dev]
    resources: [deferreds]
    verbs: [get, list, watch, update, patch, delete]
  - apiGroups: [crdbus.dev]
    resources: [deferreds/status, deferreds/finalizers]
    verbs: [update, patch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames: [deferred-submitter.crdbus.dev]
    verbs: [get]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [get]

---
# Source: crdbus/templates/rbac-deferred.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: crdbus-submit-deferred
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: deferred
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [crdbus.dev]
    resources: [deferreds]
    verbs: [get, list, watch, create, update, patch, delete]

---
# Source: crdbus/templates/rbac-dispatcher.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: crdbus-dispatcher
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: dispatcher
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [crdbus.dev]
    resources: [controllers]
    verbs: [get, list, watch, create, update, delete]

---
# Source: crdbus/templates/rbac-hooks.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: crdbus-hooks
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: hooks
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
aggregationRule:
  clusterRoleSelectors:
    - matchLabels:
        crdbus.dev/aggregate-to-hooks: "true"

---
# Source: crdbus/templates/rbac-hooks.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: crdbus-hooks-base
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: hooks
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
    crdbus.dev/aggregate-to-hooks: "true"
rules:
  - apiGroups: [metacontroller.k8s.io]
    resources: [compositecontrollers, decoratorcontrollers]
    verbs: [get, list, watch]
  - apiGroups: [metacontroller.k8s.io]
    resources: [controllerrevisions]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: ["", events.k8s.io]
    resources: [events]
    verbs: [create, patch]

---
# Source: crdbus/templates/rbac-watcher.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: crdbus-watcher
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: watcher
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
aggregationRule:
  clusterRoleSelectors:
    - matchLabels:
        crdbus.dev/aggregate-to-watcher: "true"

---
# Source: crdbus/templates/rbac-watcher.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: crdbus-watcher-base
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: watcher
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
    crdbus.dev/aggregate-to-watcher: "true"
rules:
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [list, watch]
  - apiGroups: [crdbus.dev]
    resources: [deferreds]
    verbs: [list, watch]
  - apiGroups: [metacontroller.k8s.io]
    resources: [compositecontrollers, decoratorcontrollers, controllerrevisions]
    verbs: [list, watch]

---
# Source: crdbus/templates/install.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: crdbus-install
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: install
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: crdbus-install}
subjects:
  - kind: ServiceAccount
    name: crdbus-install
    namespace: "crdbus-system"

---
# Source: crdbus/templates/rbac-deferred.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: crdbus-deferred
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: deferred
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: crdbus-deferred}
subjects:
  - kind: ServiceAccount
    name: crdbus-deferred
    namespace: "crdbus-system"

---
# Source: crdbus/templates/rbac-dispatcher.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: crdbus-dispatcher
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: dispatcher
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: crdbus-dispatcher}
subjects:
  - kind: ServiceAccount
    name: crdbus-dispatcher
    namespace: "crdbus-system"

---
# Source: crdbus/templates/rbac-hooks.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: crdbus-hooks
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: hooks
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: crdbus-hooks}
subjects:
  - kind: ServiceAccount
    name: crdbus-hooks
    namespace: "crdbus-system"

---
# Source: crdbus/templates/rbac-watcher.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: crdbus-watcher
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: watcher
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: crdbus-watcher}
subjects:
  - kind: ServiceAccount
    name: crdbus-watcher
    namespace: "crdbus-system"

---
# Source: crdbus/templates/nats-secrets.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: crdbus-nats
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: nats
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: ["crdbus-nats","crdbus-bus-dispatcher","crdbus-bus-reader","crdbus-bus-watcher","crdbus-bus-worker"]
    verbs: [get, update]

---
# Source: crdbus/templates/rbac-dispatcher.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: crdbus-dispatcher
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: dispatcher
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [crdbus-dispatcher]
    verbs: [get, watch, update]

---
# Source: crdbus/templates/rbac-hooks.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: crdbus-hooks
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: hooks
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, create, update, delete]

---
# Source: crdbus/templates/rbac-watcher.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: crdbus-watcher
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: watcher
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [crdbus-watcher]
    verbs: [get, watch, update]

---
# Source: crdbus/templates/nats-secrets.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: crdbus-nats
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: nats
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: crdbus-nats}
subjects:
  - kind: ServiceAccount
    name: crdbus-nats
    namespace: "crdbus-system"

---
# Source: crdbus/templates/rbac-dispatcher.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: crdbus-dispatcher
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: dispatcher
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: crdbus-dispatcher}
subjects:
  - kind: ServiceAccount
    name: crdbus-dispatcher
    namespace: "crdbus-system"

---
# Source: crdbus/templates/rbac-hooks.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: crdbus-hooks
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: hooks
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: crdbus-hooks}
subjects:
  - kind: ServiceAccount
    name: crdbus-hooks
    namespace: "crdbus-system"

---
# Source: crdbus/templates/rbac-watcher.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: crdbus-watcher
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: watcher
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: crdbus-watcher}
subjects:
  - kind: ServiceAccount
    name: crdbus-watcher
    namespace: "crdbus-system"

---
# Source: crdbus/templates/monitoring.yaml
apiVersion: v1
kind: Service
metadata:
  name: crdbus-metrics
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: metrics
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: crdbus
  ports:
    - {name: http, port: 8080, targetPort: http}

---
# Source: crdbus/templates/nats.yaml
apiVersion: v1
kind: Service
metadata:
  name: crdbus-nats
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: nats
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: nats
  ports:
    - {name: nats, port: 4222, targetPort: nats, appProtocol: tcp}

---
# Source: crdbus/templates/nats.yaml
apiVersion: v1
kind: Service
metadata:
  name: crdbus-nats-nodes
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: nats
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
spec:
  clusterIP: None
  # A node looks for the others before it becomes ready.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: nats
  ports:
    - {name: routes, port: 6222, targetPort: routes, appProtocol: tcp}

---
# Source: crdbus/templates/roles.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: crdbus-watcher
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: watcher
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: crdbus
      app.kubernetes.io/component: watcher
  template:
    metadata:
      labels:
        app.kubernetes.io/component: watcher
        app.kubernetes.io/instance: crdbus
        app.kubernetes.io/name: crdbus
        app.kubernetes.io/version: 0.1.0
    spec:
      serviceAccountName: crdbus-watcher
      enableServiceLinks: false
      securityContext:
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: crdbus
              app.kubernetes.io/component: watcher
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: crdbus
              app.kubernetes.io/component: watcher
      containers:
        - name: watcher
          image: "ghcr.io/crdbus/crdbus:0.1.0"
          imagePullPolicy: IfNotPresent
          resources:
            limits:
              memory: 2Gi
            requests:
              cpu: 100m
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - watcher
            - --http-listen=:8080
            - --stream-replicas=3
            - --max-kind-bytes=512Mi
            - --system-namespace=crdbus-system
            - --log-level=info
            - --log-format=json
          env:
            - name: NATS_URL
              value: "tls://crdbus-nats.crdbus-system.svc:4222"
            - name: NATS_CA
              value: /bus/ca.crt
            - name: NATS_CERT
              value: /bus/tls.crt
            - name: NATS_KEY
              value: /bus/tls.key
            - name: GOMEMLIMIT
              valueFrom:
                resourceFieldRef:
                  resource: limits.memory
                  divisor: "1"
          ports:
            - {name: http, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 5
          volumeMounts:
            - {name: bus, mountPath: /bus, readOnly: true}
      volumes:
        - name: bus
          secret:
            secretName: "crdbus-bus-watcher"
            items:
              - {key: ca.crt, path: ca.crt}
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}

---
# Source: crdbus/templates/roles.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: crdbus-dispatcher
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: dispatcher
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: crdbus
      app.kubernetes.io/component: dispatcher
  template:
    metadata:
      labels:
        app.kubernetes.io/component: dispatcher
        app.kubernetes.io/instance: crdbus
        app.kubernetes.io/name: crdbus
        app.kubernetes.io/version: 0.1.0
    spec:
      serviceAccountName: crdbus-dispatcher
      enableServiceLinks: false
      securityContext:
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: crdbus
              app.kubernetes.io/component: dispatcher
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: crdbus
              app.kubernetes.io/component: dispatcher
      containers:
        - name: dispatcher
          image: "ghcr.io/crdbus/crdbus:0.1.0"
          imagePullPolicy: IfNotPresent
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 100m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - dispatcher
            - --http-listen=:8080
            - --stream-replicas=3
            - --system-namespace=crdbus-system
            - --log-level=info
            - --log-format=json
          env:
            - name: NATS_URL
              value: "tls://crdbus-nats.crdbus-system.svc:4222"
            - name: NATS_CA
              value: /bus/ca.crt
            - name: NATS_CERT
              value: /bus/tls.crt
            - name: NATS_KEY
              value: /bus/tls.key
            - name: GOMEMLIMIT
              valueFrom:
                resourceFieldRef:
                  resource: limits.memory
                  divisor: "1"
          ports:
            - {name: http, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 5
          volumeMounts:
            - {name: bus, mountPath: /bus, readOnly: true}
      volumes:
        - name: bus
          secret:
            secretName: "crdbus-bus-dispatcher"
            items:
              - {key: ca.crt, path: ca.crt}
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}

---
# Source: crdbus/templates/roles.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: crdbus-hooks
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: hooks
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: crdbus
      app.kubernetes.io/component: hooks
  template:
    metadata:
      labels:
        app.kubernetes.io/component: hooks
        app.kubernetes.io/instance: crdbus
        app.kubernetes.io/name: crdbus
        app.kubernetes.io/version: 0.1.0
    spec:
      serviceAccountName: crdbus-hooks
      enableServiceLinks: false
      securityContext:
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: crdbus
              app.kubernetes.io/component: hooks
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: crdbus
              app.kubernetes.io/component: hooks
      containers:
        - name: hooks
          image: "ghcr.io/crdbus/crdbus:0.1.0"
          imagePullPolicy: IfNotPresent
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 100m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - worker
            - --http-listen=:8080
            - --deferred=false
            - --system-namespace=crdbus-system
            - --log-level=info
            - --log-format=json
          env:
            - name: NATS_URL
              value: "tls://crdbus-nats.crdbus-system.svc:4222"
            - name: NATS_CA
              value: /bus/ca.crt
            - name: NATS_CERT
              value: /bus/tls.crt
            - name: NATS_KEY
              value: /bus/tls.key
            - name: GOMEMLIMIT
              valueFrom:
                resourceFieldRef:
                  resource: limits.memory
                  divisor: "1"
          ports:
            - {name: http, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 5
          volumeMounts:
            - {name: bus, mountPath: /bus, readOnly: true}
      volumes:
        - name: bus
          secret:
            secretName: "crdbus-bus-worker"
            items:
              - {key: ca.crt, path: ca.crt}
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}

---
# Source: crdbus/templates/roles.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: crdbus-deferred
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: deferred
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: crdbus
      app.kubernetes.io/component: deferred
  template:
    metadata:
      labels:
        app.kubernetes.io/component: deferred
        app.kubernetes.io/instance: crdbus
        app.kubernetes.io/name: crdbus
        app.kubernetes.io/version: 0.1.0
    spec:
      serviceAccountName: crdbus-deferred
      enableServiceLinks: false
      securityContext:
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: crdbus
              app.kubernetes.io/component: deferred
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: crdbus
              app.kubernetes.io/component: deferred
      containers:
        - name: deferred
          image: "ghcr.io/crdbus/crdbus:0.1.0"
          imagePullPolicy: IfNotPresent
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 50m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - worker
            - --http-listen=:8080
            - --hooks=false
            - --system-namespace=crdbus-system
            - --log-level=info
            - --log-format=json
          env:
            - name: NATS_URL
              value: "tls://crdbus-nats.crdbus-system.svc:4222"
            - name: NATS_CA
              value: /bus/ca.crt
            - name: NATS_CERT
              value: /bus/tls.crt
            - name: NATS_KEY
              value: /bus/tls.key
            - name: GOMEMLIMIT
              valueFrom:
                resourceFieldRef:
                  resource: limits.memory
                  divisor: "1"
          ports:
            - {name: http, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 5
          volumeMounts:
            - {name: bus, mountPath: /bus, readOnly: true}
      volumes:
        - name: bus
          secret:
            secretName: "crdbus-bus-worker"
            items:
              - {key: ca.crt, path: ca.crt}
              - {key: tls.crt, path: tls.crt}
              - {key: tls.key, path: tls.key}

---
# Source: crdbus/templates/nats.yaml
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: crdbus-nats
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: nats
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
spec:
  replicas: 3
  serviceName: crdbus-nats-nodes
  podManagementPolicy: Parallel
  # A node is ready whatever the state of JetStream, so this gives it time to catch up in a rolling update.
  minReadySeconds: 10
  selector:
    matchLabels:
      app.kubernetes.io/name: crdbus
      app.kubernetes.io/component: nats
  template:
    metadata:
      labels:
        app.kubernetes.io/component: nats
        app.kubernetes.io/instance: crdbus
        app.kubernetes.io/name: crdbus
        app.kubernetes.io/version: 0.1.0
    spec:
      serviceAccountName: crdbus-nats
      enableServiceLinks: false
      securityContext:
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: crdbus
              app.kubernetes.io/component: nats
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: crdbus
              app.kubernetes.io/component: nats
      containers:
        - name: nats
          image: "ghcr.io/crdbus/crdbus:0.1.0"
          imagePullPolicy: IfNotPresent
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 100m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - nats
            - --store-dir=/data
            - --listen=:4222
            - --route-listen=:6222
            - --http-listen=:8080
            - --route=crdbus-nats-0.crdbus-nats-nodes.crdbus-system.svc:6222
            - --route=crdbus-nats-1.crdbus-nats-nodes.crdbus-system.svc:6222
            - --route=crdbus-nats-2.crdbus-nats-nodes.crdbus-system.svc:6222
            - --cert-secret=crdbus-nats
            - --cert-host=crdbus-nats,crdbus-nats.crdbus-system,crdbus-nats.crdbus-system.svc
            - --cert-host=*.crdbus-nats-nodes.crdbus-system.svc
            - --export=crdbus-system/crdbus-bus-dispatcher=dispatcher
            - --export=crdbus-system/crdbus-bus-reader=reader
            - --export=crdbus-system/crdbus-bus-watcher=watcher
            - --export=crdbus-system/crdbus-bus-worker=worker
            - --system-namespace=crdbus-system
            - --log-level=info
            - --log-format=json
          env:
            - name: GOMEMLIMIT
              valueFrom:
                resourceFieldRef:
                  resource: limits.memory
                  divisor: "1"
          ports:
            - {name: nats, containerPort: 4222}
            - {name: routes, containerPort: 6222}
            - {name: http, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 5
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 2Gi

---
# Source: crdbus/templates/install.yaml
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be edited, so each new pod template is a new Job.
  name: crdbus-install-708b388f
  namespace: "crdbus-system"
  labels:
    app.kubernetes.io/name: crdbus
    app.kubernetes.io/component: install
    app.kubernetes.io/instance: "crdbus"
    app.kubernetes.io/version: "0.1.0"
spec:
  backoffLimit: 20
  template:
    metadata:
      labels:
        app.kubernetes.io/component: install
        app.kubernetes.io/instance: crdbus
        app.kubernetes.io/name: crdbus
        app.kubernetes.io/version: 0.1.0
    spec:
      serviceAccountName: crdbus-install
      enableServiceLinks: false
      securityContext:
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      restartPolicy: OnFailure
      containers:
        - name: install
          image: "ghcr.io/crdbus/crdbus:0.1.0"
          imagePullPolicy: IfNotPresent
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 50m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - install
            - --system-namespace=crdbus-system
            - --log-level=info
            - --log-format=json
          env:
            - name: GOMEMLIMIT
              valueFrom:
                resourceFieldRef:
                  resource: limits.memory
                  divisor: "1"
