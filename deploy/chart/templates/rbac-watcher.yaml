{{ include "crdbus.aggregatedRole" (list . "watcher") }}
rules:
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [list, watch]
  - apiGroups: [crdbus.dev]
    resources: [deferreds]
    verbs: [list, watch]
  - apiGroups: [metacontroller.k8s.io]
    resources: [compositecontrollers, decoratorcontrollers, controllerrevisions]
    verbs: [list, watch]
  {{- include "crdbus.kindRules" (list . (concat .Values.rbac.watch .Values.rbac.manage) "list, watch") | replace "\n" "\n  " }}
---
{{ include "crdbus.role" (list . "watcher") }}
rules: {{- include "crdbus.leaseRules" "watcher" | nindent 2 }}
