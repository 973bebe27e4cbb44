{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- range include "crdbus.namespaces" . | splitList " " }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: crdbus
  namespace: {{ quote . }}
  labels: {{- include "crdbus.labels" (list $ "network") | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: crdbus
  policyTypes: [Ingress]
  {{- with $policy.metricsFrom }}
  ingress:
    - ports: [{port: 8080}]
      from: {{- toYaml . | nindent 8 }}
  {{- end }}
{{- end }}
{{- if not .Values.externalNATS.url }}
{{- $this := list . "nats" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "crdbus.metadata" $this | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "crdbus.selector" $this | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6222}]
      from:
        - podSelector:
            matchLabels: {{- include "crdbus.selector" $this | nindent 14 }}
    - ports: [{port: 4222}]
      from:
        {{- range include "crdbus.namespaces" . | splitList " " }}
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ quote . }}
          podSelector:
            matchLabels:
              app.kubernetes.io/name: crdbus
        {{- end }}
        {{- range .Values.nats.clients }}
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ quote .namespace }}
        {{- end }}
        {{- with $policy.busFrom }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
{{- end }}
