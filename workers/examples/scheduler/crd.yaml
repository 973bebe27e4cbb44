apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: schedules.batch.example.com
spec:
  group: batch.example.com
  scope: Namespaced
  names: {kind: Schedule, plural: schedules}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Last run, type: date, jsonPath: .status.lastRun}
        - {name: Active, type: integer, jsonPath: .status.active}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            metadata:
              type: object
              properties:
                # A Job's name, which adds the time, may have 63 characters.
                name: {type: string, maxLength: 52}
            spec:
              type: object
              required: [everySeconds, job]
              properties:
                everySeconds: {type: integer, minimum: 1, maximum: 31536000}
                keep: {type: integer, minimum: 0, default: 3}
                pausedBy: {type: string}
                job: {type: object, x-kubernetes-preserve-unknown-fields: true}
            status:
              type: object
              properties:
                lastRun: {type: string, format: date-time}
                active: {type: integer}
                paused: {type: boolean}
