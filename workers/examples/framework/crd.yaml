apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: frameworks.examples.crdbus.dev
spec:
  group: examples.crdbus.dev
  scope: Namespaced
  names: {kind: Framework, plural: frameworks}
  versions:
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].message'}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              properties:
                kinds:
                  description: The kinds to offer, in the API group NAME.NAMESPACE.examples.crdbus.dev.
                  type: array
                  x-kubernetes-list-type: set
                  items: {type: string, pattern: '^[A-Z][A-Za-z0-9]*$', maxLength: 50}
            status:
              type: object
              x-kubernetes-preserve-unknown-fields: true
