{{/* What every pod and container shares. These take (list $ COMPONENT). */}}

{{- define "crdbus.podMetadata" -}}
{{- $values := (index . 0).Values -}}
labels: {{- merge (include "crdbus.labels" . | fromYaml) $values.podLabels | toYaml | nindent 2 }}
{{- with $values.podAnnotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "crdbus.podSettings" -}}
{{- $values := (index . 0).Values -}}
serviceAccountName: crdbus-{{ index . 1 }}
enableServiceLinks: false
securityContext: {{- toYaml $values.podSecurityContext | nindent 2 }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $field := list "nodeSelector" "tolerations" "priorityClassName" }}
{{- with get $values $field }}
{{ dict $field . | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{- define "crdbus.spread" -}}
topologySpreadConstraints:
  {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
  - topologyKey: {{ . }}
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "crdbus.selector" $ | nindent 8 }}
  {{- end }}
{{- end }}

{{- define "crdbus.container" -}}
{{- $root := index . 0 -}}
{{- $image := $root.Values.image -}}
name: {{ index . 1 }}
{{- if $image.digest }}
image: {{ printf "%s@%s" $image.repository $image.digest | quote }}
{{- else }}
image: {{ printf "%s:%s" $image.repository ($image.tag | default $root.Chart.AppVersion) | quote }}
{{- end }}
imagePullPolicy: {{ $image.pullPolicy }}
resources: {{- (get $root.Values (index . 1)).resources | toYaml | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "crdbus.args" -}}
{{- $root := index . 0 -}}
- --system-namespace={{ $root.Release.Namespace }}
- --log-level={{ $root.Values.logLevel }}
- --log-format={{ $root.Values.logFormat }}
{{- range (get $root.Values (index . 1)).extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}

{{- define "crdbus.env" -}}
- name: GOMEMLIMIT
  valueFrom:
    resourceFieldRef:
      resource: limits.memory
      divisor: "1"
{{- with (index . 0).Values.env }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "crdbus.probes" -}}
livenessProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 3
  timeoutSeconds: 5
{{- end }}

{{- define "crdbus.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "crdbus.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "crdbus.selector" . | nindent 6 }}
{{- end }}
