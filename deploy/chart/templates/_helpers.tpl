{{/* Most helpers take (list $ COMPONENT). Names are fixed: a cluster has one crdbus. */}}

{{- define "crdbus.selector" -}}
app.kubernetes.io/name: crdbus
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- define "crdbus.labels" -}}
{{- $root := index . 0 -}}
{{ include "crdbus.selector" . }}
app.kubernetes.io/instance: {{ $root.Release.Name | quote }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
{{- end }}

{{- define "crdbus.namespace" -}}
{{- $root := index . 0 -}}
{{ eq (index . 1) "hooks" | ternary $root.Values.hooks.namespace "" | default $root.Release.Namespace }}
{{- end }}

{{/* The metadata of a component's main objects. */}}
{{- define "crdbus.metadata" -}}
name: crdbus-{{ index . 1 }}
namespace: {{ include "crdbus.namespace" . | quote }}
labels: {{- include "crdbus.labels" . | nindent 2 }}
{{- end }}

{{/* The components that are Deployments, separated by spaces. */}}
{{- define "crdbus.deployments" -}}
watcher dispatcher{{ if .Values.hooks.enabled }} hooks{{ end }}{{ if .Values.deferred.enabled }} deferred{{ end }}
{{- end }}

{{/* The namespaces that have pods of the chart, separated by spaces. */}}
{{- define "crdbus.namespaces" -}}
{{ list .Release.Namespace (.Values.hooks.enabled | ternary .Values.hooks.namespace "") | compact | uniq | join " " }}
{{- end }}

{{/* A JSON map from NAMESPACE/SECRET to the role whose certificate NATS writes there. */}}
{{- define "crdbus.exports" -}}
{{- $exports := dict -}}
{{- range list "watcher" "dispatcher" "reader" -}}
{{- $_ := set $exports (printf "%s/crdbus-bus-%s" $.Release.Namespace .) . -}}
{{- end -}}
{{- range include "crdbus.namespaces" . | splitList " " -}}
{{- $_ := set $exports (printf "%s/crdbus-bus-worker" .) "worker" -}}
{{- end -}}
{{- range .Values.nats.clients -}}
{{- $_ := set $exports (printf "%s/crdbus-bus-%s" .namespace .role) .role -}}
{{- end -}}
{{ toJson $exports }}
{{- end }}

{{- define "crdbus.natsURL" -}}
{{ .Values.externalNATS.url | default (printf "tls://crdbus-nats.%s.svc:4222" .Release.Namespace) }}
{{- end }}

{{- define "crdbus.subject" -}}
- kind: ServiceAccount
  name: crdbus-{{ index . 1 }}
  namespace: {{ include "crdbus.namespace" . | quote }}
{{- end }}
