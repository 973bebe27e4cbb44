{{- define "crdbus.installPod" -}}
metadata: {{- include "crdbus.podMetadata" . | nindent 2 }}
spec:
  {{- include "crdbus.podSettings" . | nindent 2 }}
  restartPolicy: OnFailure
  containers:
    - {{ include "crdbus.container" . | indent 6 | trim }}
      args:
        - install
        {{- include "crdbus.args" . | nindent 8 }}
      env: {{- include "crdbus.env" . | nindent 8 }}
{{- end }}

{{- if .Values.install.enabled }}
{{- $this := list . "install" }}
{{- $pod := include "crdbus.installPod" $this }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "crdbus.metadata" $this | nindent 2 }}
---
{{ include "crdbus.clusterRole" $this }}
rules:
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [{{ quote .Release.Namespace }}]
    verbs: [get]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [get, create]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [controllers.crdbus.dev, deferreds.crdbus.dev]
    verbs: [patch]
  - apiGroups: [admissionregistration.k8s.io]
    resources:
      - validatingadmissionpolicies
      - validatingadmissionpolicybindings
      - mutatingadmissionpolicies
      - mutatingadmissionpolicybindings
    resourceNames: [deferred-submitter.crdbus.dev]
    verbs: [get, create, update, patch]
  - apiGroups: [crdbus.dev]
    resources: [deferreds]
    verbs: [list, create, patch]
---
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be edited, so each new pod template is a new Job.
  name: crdbus-install-{{ sha256sum $pod | trunc 8 }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "crdbus.labels" $this | nindent 4 }}
spec:
  backoffLimit: 20
  template: {{- $pod | nindent 4 }}
{{- end }}
