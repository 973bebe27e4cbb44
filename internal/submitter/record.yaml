# A convenience only: the validating policy checks whatever ends up in the spec.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata:
  name: deferred-submitter.crdbus.dev
spec:
  failurePolicy: Fail
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules:
      - apiGroups: [crdbus.dev]
        apiVersions: ["*"]
        resources: [deferreds]
        operations: [CREATE, UPDATE]
  # A match condition cannot use variables, so it repeats the two below. Without it every write would
  # need the kind's schema, which the API server takes some seconds to load.
  matchConditions:
    - name: something-to-correct
      expression: >-
        has(object.spec) && ((
        !has(object.spec.serviceAccountName) && (oldObject == null || object.?spec != oldObject.?spec) &&
        (!has(object.spec.submitter) ||
        (oldObject != null && !has(object.spec.once) && object.spec.?submitter == oldObject.spec.?submitter))
        ) || (
        object.spec.?once.?byCommand.orValue(false) && request.options.?fieldManager.orValue('') != 'crdbus-defer' &&
        (oldObject == null || object.?spec != oldObject.?spec ||
        (oldObject.metadata.?annotations[?'crdbus.dev/unverified'].hasValue() &&
        !object.metadata.?annotations[?'crdbus.dev/unverified'].hasValue()))
        ))
  variables:
    # Confirming is not editing: it must not lend the confirmer's rights to someone else's object.
    - name: submitterMissingOrLeftOver
      expression: >-
        !has(object.spec.serviceAccountName) && (oldObject == null || object.?spec != oldObject.?spec) &&
        (!has(object.spec.submitter) ||
        (oldObject != null && !has(object.spec.once) && object.spec.?submitter == oldObject.spec.?submitter))
    # A copy of what crdbus apply stored, such as a backup, becomes an ordinary wrapper.
    - name: copiedFromCommand
      expression: >-
        object.spec.?once.?byCommand.orValue(false) && request.options.?fieldManager.orValue('') != 'crdbus-defer' &&
        (oldObject == null || object.?spec != oldObject.?spec ||
        (oldObject.metadata.?annotations[?'crdbus.dev/unverified'].hasValue() &&
        !object.metadata.?annotations[?'crdbus.dev/unverified'].hasValue()))
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        # The request's own lists and maps do not convert to JSON; copies of them do.
        expression: >-
          (variables.submitterMissingOrLeftOver ? [
            JSONPatch{op: 'add', path: '/spec/submitter', value: {'username': request.userInfo.username}},
            JSONPatch{op: 'add', path: '/spec/submitter/uid', value: request.userInfo.?uid.orValue('')},
            JSONPatch{op: 'add', path: '/spec/submitter/groups', value: request.userInfo.?groups.orValue([]).map(g, g)},
            JSONPatch{op: 'add', path: '/spec/submitter/extra', value: request.userInfo.?extra.orValue({}).transformMap(k, values, values.map(v, v))}
          ] : []) +
          (variables.copiedFromCommand ? [JSONPatch{op: 'remove', path: '/spec/once/byCommand'}] : [])
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: deferred-submitter.crdbus.dev
spec:
  policyName: deferred-submitter.crdbus.dev
