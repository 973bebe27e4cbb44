{{- if not .Values.externalNATS.url }}
{{- $this := list . "nats" }}
{{- $nats := .Values.nats }}
{{- $nodes := printf "crdbus-nats-nodes.%s.svc" .Release.Namespace }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "crdbus.metadata" $this | nindent 2 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "crdbus.metadata" $this | nindent 2 }}
spec:
  selector: {{- include "crdbus.selector" $this | nindent 4 }}
  ports:
    - {name: nats, port: 4222, targetPort: nats, appProtocol: tcp}
---
apiVersion: v1
kind: Service
metadata:
  name: crdbus-nats-nodes
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "crdbus.labels" $this | nindent 4 }}
spec:
  clusterIP: None
  # A node looks for the others before it becomes ready.
  publishNotReadyAddresses: true
  selector: {{- include "crdbus.selector" $this | nindent 4 }}
  ports:
    - {name: routes, port: 6222, targetPort: routes, appProtocol: tcp}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "crdbus.metadata" $this | nindent 2 }}
spec:
  replicas: {{ $nats.replicas }}
  serviceName: crdbus-nats-nodes
  podManagementPolicy: Parallel
  # A node is ready whatever the state of JetStream, so this gives it time to catch up in a rolling update.
  minReadySeconds: 10
  selector:
    matchLabels: {{- include "crdbus.selector" $this | nindent 6 }}
  template:
    metadata: {{- include "crdbus.podMetadata" $this | nindent 6 }}
    spec:
      {{- include "crdbus.podSettings" $this | nindent 6 }}
      {{- include "crdbus.spread" $this | nindent 6 }}
      containers:
        - {{ include "crdbus.container" $this | indent 10 | trim }}
          args:
            - nats
            - --store-dir=/data
            - --listen=:4222
            - --route-listen=:6222
            - --http-listen=:8080
            {{- if gt (int $nats.replicas) 1 }}
            {{- range until (int $nats.replicas) }}
            - --route=crdbus-nats-{{ . }}.{{ $nodes }}:6222
            {{- end }}
            {{- end }}
            - --cert-secret=crdbus-nats
            - --cert-host=crdbus-nats,crdbus-nats.{{ .Release.Namespace }},crdbus-nats.{{ .Release.Namespace }}.svc
            - --cert-host=*.{{ $nodes }}
            {{- range $target, $role := include "crdbus.exports" . | fromJson }}
            - --export={{ $target }}={{ $role }}
            {{- end }}
            {{- include "crdbus.args" $this | nindent 12 }}
          env: {{- include "crdbus.env" $this | nindent 12 }}
          ports:
            - {name: nats, containerPort: 4222}
            - {name: routes, containerPort: 6222}
            - {name: http, containerPort: 8080}
          {{- include "crdbus.probes" $this | nindent 10 }}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $nats.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ $nats.storage.size }}
---
{{ include "crdbus.disruptionBudget" $this }}
{{- end }}
