{{- if .Values.deferred.enabled }}
{{ include "crdbus.clusterRole" (list . "deferred") }}
rules:
  - apiGroups: [crdbus.dev]
    resources: [deferreds]
    verbs: [get, list, watch, update, patch, delete]
  - apiGroups: [crdbus.dev]
    resources: [deferreds/status, deferreds/finalizers]
    verbs: [update, patch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    resourceNames: [deferred-submitter.crdbus.dev]
    verbs: [get]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [get]
  {{- if .Values.deferred.impersonate }}
  - apiGroups: [""]
    resources: [users, groups, serviceaccounts]
    verbs: [impersonate]
  - apiGroups: [authentication.k8s.io]
    resources: ["*"]
    verbs: [impersonate]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: crdbus-submit-deferred
  labels: {{- include "crdbus.labels" (list . "deferred") | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [crdbus.dev]
    resources: [deferreds]
    verbs: [get, list, watch, create, update, patch, delete]
{{- end }}
