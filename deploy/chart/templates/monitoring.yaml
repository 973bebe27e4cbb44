{{- $monitoring := .Values.monitoring }}
{{- $labels := include "crdbus.labels" (list . "metrics") }}
{{- $selected := merge (fromYaml $labels) $monitoring.labels | toYaml }}
{{- $namespaces := include "crdbus.namespaces" . | splitList " " }}
{{- range $namespaces }}
---
apiVersion: v1
kind: Service
metadata:
  name: crdbus-metrics
  namespace: {{ quote . }}
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: crdbus
  ports:
    - {name: http, port: 8080, targetPort: http}
{{- end }}
{{- if and $monitoring.serviceMonitor (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/ServiceMonitor") }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: crdbus
  namespace: {{ quote .Release.Namespace }}
  labels: {{- $selected | nindent 4 }}
spec:
  jobLabel: app.kubernetes.io/name
  namespaceSelector:
    matchNames: {{ toJson $namespaces }}
  selector:
    matchLabels: {{- include "crdbus.selector" (list . "metrics") | nindent 6 }}
  endpoints:
    - port: http
{{- end }}
{{- if and $monitoring.alerts (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PrometheusRule") }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: crdbus
  namespace: {{ quote .Release.Namespace }}
  labels: {{- $selected | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: crdbus-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
    grafana_dashboard: "1"
data:
  crdbus.json: | {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
