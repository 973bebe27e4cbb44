{{ include "crdbus.clusterRole" (list . "dispatcher") }}
rules:
  - apiGroups: [crdbus.dev]
    resources: [controllers]
    verbs: [get, list, watch, create, update, delete]
---
{{ include "crdbus.role" (list . "dispatcher") }}
rules: {{- include "crdbus.leaseRules" "dispatcher" | nindent 2 }}
