{{/*
These take (list $ COMPONENT), and end where the role's rules begin. A Role is always in the
release's namespace.
*/}}

{{- define "crdbus.clusterRole" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: crdbus-{{ index . 1 }}
  labels: {{- include "crdbus.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: crdbus-{{ index . 1 }}}
subjects: {{- include "crdbus.subject" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: crdbus-{{ index . 1 }}
  labels: {{- include "crdbus.labels" . | nindent 4 }}
{{- end }}

{{/* The component gets every ClusterRole with its label, of which crdbus-COMPONENT-base is one. */}}
{{- define "crdbus.aggregatedRole" -}}
{{ include "crdbus.clusterRole" . }}
aggregationRule:
  clusterRoleSelectors:
    - matchLabels:
        crdbus.dev/aggregate-to-{{ index . 1 }}: "true"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: crdbus-{{ index . 1 }}-base
  labels: {{- include "crdbus.labels" . | nindent 4 }}
    crdbus.dev/aggregate-to-{{ index . 1 }}: "true"
{{- end }}

{{- define "crdbus.role" -}}
{{- $namespace := (index . 0).Release.Namespace -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: crdbus-{{ index . 1 }}
  namespace: {{ quote $namespace }}
  labels: {{- include "crdbus.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: crdbus-{{ index . 1 }}}
subjects: {{- include "crdbus.subject" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: crdbus-{{ index . 1 }}
  namespace: {{ quote $namespace }}
  labels: {{- include "crdbus.labels" . | nindent 4 }}
{{- end }}

{{/* Takes the component's name. RBAC cannot limit a create by name. */}}
{{- define "crdbus.leaseRules" -}}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [crdbus-{{ . }}]
  verbs: [get, watch, update]
{{- end }}

{{/* Takes (list $ KINDS VERBS). */}}
{{- define "crdbus.kindRules" -}}
{{- $all := list (dict "apiGroups" (list "*") "resources" (list "*")) -}}
{{- range (index . 0).Values.rbac.allKinds | ternary $all (index . 1) }}
- apiGroups: {{ toJson .apiGroups }}
  resources: {{ toJson .resources }}
  verbs: [{{ index $ 2 }}]
{{- end }}
{{- end }}
