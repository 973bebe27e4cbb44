apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: controllers.crdbus.dev
spec:
  group: crdbus.dev
  scope: Cluster
  names:
    kind: Controller
    listKind: ControllerList
    plural: controllers
    singular: controller
    categories: [crdbus]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: State, type: string, jsonPath: .status.state}
        - {name: Workers, type: integer, jsonPath: .status.workers}
        - {name: Held, type: integer, jsonPath: .status.held}
        - {name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
        - {name: Waiting for, type: string, jsonPath: .status.waitingFor}
        - {name: Controller, type: string, priority: 1, jsonPath: .spec.name}
        - {name: Lease, type: string, priority: 1, jsonPath: .spec.lease}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: >-
            Controller is the leading dispatcher's report on one controller. It is as old as that dispatcher's
            last write; `crdbus status` also checks that the dispatcher is alive.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [name, lease]
              properties:
                name: {type: string, description: The controller's name on its bus.}
                lease: {type: string, description: "The Lease of the bus's dispatcher, as NAMESPACE/NAME."}
            status:
              type: object
              properties:
                state: {type: string, description: "Running, Waiting, Stopped, NoWorker or Refused."}
                message: {type: string, description: "Why the controller is refused, or why its handlers fail."}
                workers: {type: integer, description: Worker processes that run the controller.}
                held: {type: integer, description: Keys that wait for a kind or for a claimant.}
                waitingFor:
                  description: The kinds that hold keys back, as plural.group.
                  type: array
                  items: {type: string}
                keys:
                  description: The number of keys in each state.
                  type: object
                  additionalProperties: {type: integer}
                kinds:
                  description: The kinds that the controller uses.
                  type: array
                  items:
                    type: object
                    properties:
                      role: {type: string, description: "For, Owns, Watches, Requires, Reads, Follows or Touched."}
                      group: {type: string}
                      version: {type: string}
                      resource: {type: string}
                      kind: {type: string}
                      state: {type: string, description: "Unknown, Absent, Pending, Established, Terminating or Unavailable."}
                      reason: {type: string}
                      message: {type: string}
                      since: {type: string, format: date-time}
                claim:
                  description: The controller's share of its kind.
                  type: object
                  properties:
                    path: {type: string}
                    values:
                      type: array
                      items: {type: string}
                unclaimedValues:
                  description: Some of the values that no controller claims.
                  type: array
                  items: {type: string}
                failures:
                  description: Some of the keys whose last reconcile failed.
                  type: array
                  items:
                    type: object
                    properties:
                      key: {type: string}
                      attempts: {type: integer}
                      error: {type: string}
                problems:
                  description: What the controller's workers say is wrong with it.
                  type: array
                  items:
                    type: object
                    properties:
                      effect: {type: string, description: "Stops, if no keys go out because of it. Informs, if it may be no fault."}
                      reason: {type: string}
                      message: {type: string}
                      remedy: {type: string}
                      resource: {type: string, description: "The kind concerned, as plural.group."}
                      finalizer: {type: string, description: A finalizer that nothing will remove.}
                finalizers:
                  description: The finalizers that the controller is known to put on its objects.
                  type: array
                  items: {type: string}
                conditions:
                  description: Ready and Degraded.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, lastTransitionTime]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", "Unknown"]}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
