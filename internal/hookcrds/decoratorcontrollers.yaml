apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: decoratorcontrollers.metacontroller.k8s.io
  annotations:
    api-approved.kubernetes.io: unapproved, an existing API kept for compatibility
spec:
  group: metacontroller.k8s.io
  scope: Cluster
  names:
    kind: DecoratorController
    listKind: DecoratorControllerList
    plural: decoratorcontrollers
    singular: decoratorcontroller
    shortNames: [dec, decorators]
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    schema:
      openAPIV3Schema:
        description: Adds labels, annotations, status and attachments to existing objects, as a webhook answers.
        type: object
        required: [spec]
        properties:
          apiVersion: {type: string}
          kind: {type: string}
          metadata: {type: object}
          status: {type: object}
          spec:
            type: object
            required: [resources]
            properties:
              resources:
                type: array
                items:
                  type: object
                  required: [apiVersion, resource]
                  properties:
                    apiVersion: {type: string}
                    resource:
                      description: The lowercase plural.
                      type: string
                    labelSelector:
                      type: object
                      properties:
                        matchLabels:
                          type: object
                          additionalProperties: {type: string}
                        matchExpressions: &expressions
                          type: array
                          items:
                            type: object
                            required: [key, operator]
                            properties:
                              key: {type: string}
                              operator: {type: string}
                              values:
                                type: array
                                items: {type: string}
                    ignoreStatusChanges:
                      description: Sync on an update only if it changes the generation, labels or annotations.
                      type: boolean
                    annotationSelector:
                      type: object
                      properties:
                        matchAnnotations:
                          type: object
                          additionalProperties: {type: string}
                        matchExpressions: *expressions
              attachments:
                type: array
                items:
                  type: object
                  required: [apiVersion, resource]
                  properties:
                    apiVersion: {type: string}
                    resource:
                      description: The lowercase plural.
                      type: string
                    updateStrategy:
                      type: object
                      properties:
                        method:
                          type: string
              resyncPeriodSeconds:
                description: Sync every parent this often, even when nothing has changed.
                type: integer
                format: int32
              endpointConfigs:
                description: Credentials by host, for webhooks that have none of their own.
                type: array
                items:
                  type: object
                  required: [host]
                  properties:
                    host: {type: string}
                    caBundle: &caBundle
                      description: Replaces the system's roots. Give exactly one source.
                      type: object
                      properties:
                        inline: {type: string}
                        secretRef: &caReference
                          type: object
                          required: [name, namespace]
                          properties:
                            name: {type: string}
                            namespace: {type: string}
                            key: {type: string, default: ca.crt}
                        configMapRef: *caReference
                    clientTLS: &clientTLS
                      type: object
                      required: [secretRef]
                      properties:
                        secretRef: &secretReference
                          type: object
                          required: [name, namespace]
                          properties:
                            name: {type: string}
                            namespace: {type: string}
                        certKey: {type: string, default: tls.crt}
                        privateKeyKey: {type: string, default: tls.key}
                    authorization: &authorization
                      type: object
                      required: [secretRef]
                      properties:
                        type: {type: string, default: Bearer}
                        secretRef:
                          type: object
                          required: [name, namespace, key]
                          properties:
                            name: {type: string}
                            namespace: {type: string}
                            key: {type: string}
                    basicAuth: &basicAuth
                      type: object
                      required: [secretRef]
                      properties:
                        secretRef: *secretReference
                        usernameKey: {type: string, default: username}
                        passwordKey: {type: string, default: password}
              hooks:
                type: object
                properties:
                  sync: &hook
                    type: object
                    properties:
                      version: {type: string, enum: [v1, v2], default: v1}
                      webhook:
                        type: object
                        properties:
                          url:
                            description: Overrides service and path.
                            type: string
                          service:
                            type: object
                            required: [name, namespace]
                            properties:
                              name: {type: string}
                              namespace: {type: string}
                              port: {type: integer, format: int32}
                              protocol: {type: string}
                          path: {type: string}
                          timeout:
                            description: A duration such as 30s. The default is 10s.
                            type: string
                          etag:
                            type: object
                            properties:
                              enabled: {type: boolean}
                              cacheTimeoutSeconds: {type: integer, format: int32}
                              cacheCleanupSeconds: {type: integer, format: int32}
                          responseUnMarshallMode:
                            description: strict refuses unknown and duplicate fields. It is the default of v2.
                            type: string
                            enum: [loose, strict]
                          caBundle: *caBundle
                          clientTLS: *clientTLS
                          authorization: *authorization
                          basicAuth: *basicAuth
                  finalize: *hook
                  customize: *hook
