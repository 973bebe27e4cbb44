{{- if .Values.hooks.enabled }}
{{- $managed := list }}
{{- range .Values.rbac.manage }}
{{- $resources := list }}
{{- range .resources }}
{{- $resources = concat $resources (list . (print . "/status") (print . "/finalizers")) }}
{{- end }}
{{- $managed = append $managed (dict "apiGroups" .apiGroups "resources" $resources) }}
{{- end }}
{{ include "crdbus.aggregatedRole" (list . "hooks") }}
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
  {{- /* Never "*", which would include impersonate, escalate and bind. */}}
  {{- include "crdbus.kindRules" (list . $managed "get, list, watch, create, update, patch, delete") | replace "\n" "\n  " }}
---
{{ include "crdbus.role" (list . "hooks") }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, create, update, delete]
{{- end }}
