apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: deferreds.crdbus.dev
spec:
  group: crdbus.dev
  scope: Namespaced
  names:
    kind: Deferred
    listKind: DeferredList
    plural: deferreds
    singular: deferred
    categories: [crdbus]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Kind, type: string, jsonPath: .spec.object.kind}
        - {name: Object, type: string, jsonPath: .spec.object.metadata.name}
        - {name: State, type: string, jsonPath: '.status.conditions[?(@.status=="True")].type'}
        - {name: Reason, type: string, jsonPath: '.status.conditions[?(@.status=="True")].reason'}
        - {name: Message, type: string, priority: 1, jsonPath: '.status.conditions[?(@.status=="True")].message'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Deferred wraps one object whose kind may not exist yet, and applies it once the kind is established.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [object]
              x-kubernetes-validations:
                - rule: has(self.once) == has(oldSelf.once)
                  message: spec.once cannot be added or removed
              properties:
                object:
                  description: The object to apply. Unless an administrator grants more, it must be of a custom kind and in the wrapper's namespace, which is the default.
                  type: object
                  x-kubernetes-embedded-resource: true
                  x-kubernetes-preserve-unknown-fields: true
                  x-kubernetes-map-type: atomic
                  x-kubernetes-validations:
                    - rule: "!(self.kind in ['Secret', 'SecretList'] && self.apiVersion in ['v1', '/v1'])"
                      message: a Deferred cannot wrap a Secret, because whoever reads the wrapper would read its data
                    - rule: "!(self.kind == 'List' && self.apiVersion in ['v1', '/v1']) && !(self.kind == 'Deferred' && self.apiVersion.startsWith('crdbus.dev/'))"
                      message: a Deferred wraps one object, not a List or another Deferred
                    - rule: has(self.metadata) && has(self.metadata.name) && self.metadata.name != ''
                      message: the wrapped object needs metadata.name
                serviceAccountName:
                  description: Write the object as this service account of the wrapper's namespace. Whoever edits the wrapper must be allowed to impersonate it.
                  type: string
                  maxLength: 253
                  pattern: '^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$'
                submitter:
                  description: Who last edited the spec. The object is written with this user's rights unless serviceAccountName is set. From Kubernetes 1.36 the API server fills it in.
                  type: object
                  x-kubernetes-map-type: atomic
                  required: [username]
                  properties:
                    username: {type: string, minLength: 1}
                    uid: {type: string}
                    groups:
                      type: array
                      items: {type: string}
                    extra:
                      type: object
                      additionalProperties:
                        type: array
                        items: {type: string}
                once:
                  description: Set by crdbus apply. The wrapper yields to any later write of the object, removes itself when done, and leaves the object.
                  type: object
                  required: [submittedAt]
                  properties:
                    submittedAt: {type: string, format: date-time}
                    byCommand:
                      description: Only crdbus apply can set this. It lets the object be cluster-scoped.
                      type: boolean
                    replaces:
                      description: The object as the submitter saw it, if it existed but could not be written.
                      type: object
                      required: [uid, generation]
                      properties:
                        uid: {type: string}
                        generation: {type: integer, format: int64}
                        digest:
                          description: The SHA-256 of the object without its apiVersion, metadata and status.
                          type: string
            status:
              type: object
              properties:
                observedGeneration: {type: integer, format: int64}
                object:
                  description: The object that the wrapper writes. It has a uid only if the wrapper created it.
                  type: object
                  properties:
                    apiVersion: {type: string}
                    kind: {type: string}
                    namespace: {type: string}
                    name: {type: string}
                    uid: {type: string}
                    released:
                      description: The object has no owner reference to the wrapper.
                      type: boolean
                conditions:
                  description: Waiting, Applied and Rejected, of which one is true.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, lastTransitionTime]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer, format: int64}
                      lastTransitionTime: {type: string, format: date-time}
