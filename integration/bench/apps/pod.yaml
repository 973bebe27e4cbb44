metadata:
  labels:
    app.kubernetes.io/name: shop
    app.kubernetes.io/instance: shop
    app.kubernetes.io/component: web
    app.kubernetes.io/version: 4.12.1
    pod-template-hash: 7c9d8f6b54
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "9090"
spec:
  containers:
    - name: web
      image: registry.example.com/shop/web:4.12.1
      args: [--listen=:8080, --metrics=:9090, --config=/etc/shop/config.yaml]
      ports:
        - {name: http, containerPort: 8080}
        - {name: metrics, containerPort: 9090}
      env:
        - {name: LOG_LEVEL, value: info}
        - {name: DATABASE_HOST, value: postgres.databases.svc.cluster.local}
        - {name: CACHE_URL, value: "redis://cache.default.svc.cluster.local:6379"}
        - {name: OTEL_SERVICE_NAME, value: shop-web}
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: DATABASE_PASSWORD, valueFrom: {secretKeyRef: {name: shop, key: password}}}
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {memory: 512Mi}
      readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 5}
      livenessProbe: {httpGet: {path: /healthz, port: http}, initialDelaySeconds: 10}
      securityContext: {allowPrivilegeEscalation: false, runAsNonRoot: true, capabilities: {drop: [ALL]}}
      volumeMounts:
        - {name: config, mountPath: /etc/shop, readOnly: true}
  volumes:
    - {name: config, configMap: {name: shop}}
status:
  phase: Running
  hostIP: 10.0.3.17
  podIP: 10.244.3.58
  startTime: "2026-03-01T09:00:00Z"
  conditions:
    - {type: PodReadyToStartContainers, status: "True", lastTransitionTime: "2026-03-01T09:00:02Z"}
    - {type: Initialized, status: "True", lastTransitionTime: "2026-03-01T09:00:00Z"}
    - {type: Ready, status: "True", lastTransitionTime: "2026-03-01T09:00:09Z"}
    - {type: ContainersReady, status: "True", lastTransitionTime: "2026-03-01T09:00:09Z"}
    - {type: PodScheduled, status: "True", lastTransitionTime: "2026-03-01T09:00:00Z"}
  containerStatuses:
    - name: web
      image: registry.example.com/shop/web:4.12.1
      imageID: registry.example.com/shop/web@sha256:5b0bcabd1ed22e9fb1310cf6c2dec7cdef19f0ad69efa1f392e94a4333501270
      containerID: containerd://9f2c1e7a4b6d8035c1f4e9a7b2d6c8e0f1a3b5c7d9e2f4a6b8c0d1e3f5a7b9c2
      ready: true
      started: true
      restartCount: 0
      state: {running: {startedAt: "2026-03-01T09:00:02Z"}}
