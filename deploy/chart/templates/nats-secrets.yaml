{{- /*
The Secrets are rendered empty, and the first NATS node to start fills them. So no key passes through
Helm, a manifest or a Git repository, and an upgrade has nothing to overwrite.
*/}}
{{- if not .Values.externalNATS.url }}
{{- $this := list . "nats" }}
{{- $byNamespace := dict .Release.Namespace (list "crdbus-nats") }}
{{- range $target, $_ := include "crdbus.exports" . | fromJson }}
{{- $_ := set $byNamespace (dir $target) (append (dig (dir $target) list $byNamespace) (base $target)) }}
{{- end }}
{{- range $namespace, $names := $byNamespace }}
{{- range $names }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ . }}
  namespace: {{ quote $namespace }}
  labels: {{- include "crdbus.labels" $this | nindent 4 }}
type: Opaque
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: crdbus-nats
  namespace: {{ quote $namespace }}
  labels: {{- include "crdbus.labels" $this | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: {{ toJson $names }}
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: crdbus-nats
  namespace: {{ quote $namespace }}
  labels: {{- include "crdbus.labels" $this | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: crdbus-nats}
subjects: {{- include "crdbus.subject" $this | nindent 2 }}
{{- end }}
{{- end }}
