apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: controllerrevisions.metacontroller.k8s.io
  annotations:
    api-approved.kubernetes.io: unapproved, an existing API kept for compatibility
spec:
  group: metacontroller.k8s.io
  scope: Namespaced
  names:
    kind: ControllerRevision
    listKind: ControllerRevisionList
    plural: controllerrevisions
    singular: controllerrevision
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    schema:
      openAPIV3Schema:
        description: One version of a parent during a rolling update, and the children that are on it.
        type: object
        required: [parentPatch]
        properties:
          apiVersion: {type: string}
          kind: {type: string}
          metadata: {type: object}
          parentPatch:
            type: object
            x-kubernetes-preserve-unknown-fields: true
          children:
            type: array
            items:
              type: object
              required: [apiGroup, kind, names]
              properties:
                apiGroup: {type: string}
                kind: {type: string}
                names:
                  type: array
                  items: {type: string}
