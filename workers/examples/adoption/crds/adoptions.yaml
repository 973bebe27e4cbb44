apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: adoptions.services.example.com
spec:
  group: services.example.com
  scope: Namespaced
  names: {kind: Adoption, plural: adoptions}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                target:
                  type: object
                  required: [group, kind, id]
                  properties:
                    group: {type: string}
                    kind: {type: string}
                    id: {type: string}
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
