{{- $external := .Values.externalNATS }}
{{- $streamReplicas := empty $external.url | ternary .Values.nats.replicas $external.streamReplicas }}
{{- $auth := empty $external.url | ternary "certificate" $external.auth }}
{{- $files := dict }}
{{- if or (empty $external.url) $external.privateCA }}{{ $_ := set $files "NATS_CA" "ca.crt" }}{{ end }}
{{- if eq $auth "certificate" }}{{ $files = merge $files (dict "NATS_CERT" "tls.crt" "NATS_KEY" "tls.key") }}{{ end }}
{{- if eq $auth "creds" }}{{ $_ := set $files "NATS_CREDS" "nats.creds" }}{{ end }}

{{- range $component := include "crdbus.deployments" . | splitList " " }}
{{- $this := list $ $component }}
{{- $values := get $.Values $component }}
{{- $role := has $component (list "hooks" "deferred") | ternary "worker" $component }}
{{- $secret := empty $external.url | ternary (print "crdbus-bus-" $role) (get $external.secrets $role) }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "crdbus.metadata" $this | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "crdbus.metadata" $this | nindent 2 }}
spec:
  {{- if not (dig "autoscaling" "enabled" false $values) }}
  replicas: {{ $values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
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
            - {{ $role }}
            - --http-listen=:8080
            {{- if eq $component "hooks" }}
            - --deferred=false
            {{- else if eq $component "deferred" }}
            - --hooks=false
            {{- else }}
            - --stream-replicas={{ $streamReplicas }}
            {{- end }}
            {{- with $values.maxKindBytes }}
            - --max-kind-bytes={{ . }}
            {{- end }}
            {{- include "crdbus.args" $this | nindent 12 }}
          env:
            - name: NATS_URL
              value: {{ include "crdbus.natsURL" $ | quote }}
            {{- range $variable, $file := $files }}
            - name: {{ $variable }}
              value: /bus/{{ $file }}
            {{- end }}
            {{- if eq $auth "password" }}
            {{- range $variable, $key := dict "NATS_USER" "username" "NATS_PASSWORD" "password" }}
            - name: {{ $variable }}
              valueFrom:
                secretKeyRef: {name: {{ quote $secret }}, key: {{ $key }}}
            {{- end }}
            {{- end }}
            {{- include "crdbus.env" $this | nindent 12 }}
          ports:
            - {name: http, containerPort: 8080}
          {{- include "crdbus.probes" $this | nindent 10 }}
          {{- if $files }}
          volumeMounts:
            - {name: bus, mountPath: /bus, readOnly: true}
      volumes:
        - name: bus
          secret:
            secretName: {{ quote $secret }}
            {{- /* Naming the keys holds the pod back until the Secret has been filled. */}}
            items:
              {{- range values $files | sortAlpha }}
              - {key: {{ . }}, path: {{ . }}}
              {{- end }}
          {{- end }}
---
{{ include "crdbus.disruptionBudget" $this }}
{{- end }}
