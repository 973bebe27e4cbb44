{{- $autoscaling := .Values.hooks.autoscaling }}
{{- if and .Values.hooks.enabled $autoscaling.enabled }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "crdbus.metadata" (list . "hooks") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: crdbus-hooks}
  minReplicas: {{ $autoscaling.minReplicas }}
  maxReplicas: {{ $autoscaling.maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: {{ quote $autoscaling.metric }}
        target:
          type: AverageValue
          averageValue: {{ int64 $autoscaling.queuedKeysPerReplica | quote }}
{{- end }}
