# A convenience only: the validating policy checks whatever ends up in spec.submitter.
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
  matchConditions:
    - name: no-service-account
      expression: has(object.spec) && !has(object.spec.serviceAccountName)
    # Confirming is not editing: it must not lend the confirmer's rights to someone else's object.
    - name: edited
      expression: oldObject == null || object.?spec != oldObject.?spec
    - name: submitter-missing-or-left-over
      expression: >-
        !object.?spec.submitter.hasValue() ||
        (oldObject != null && !has(object.spec.once) && object.spec.?submitter == oldObject.spec.?submitter)
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        # The request's own lists and maps do not convert to JSON; copies of them do.
        expression: >-
          [
            JSONPatch{op: 'add', path: '/spec/submitter', value: {'username': request.userInfo.username}},
            JSONPatch{op: 'add', path: '/spec/submitter/uid', value: request.userInfo.?uid.orValue('')},
            JSONPatch{op: 'add', path: '/spec/submitter/groups', value: request.userInfo.?groups.orValue([]).map(g, g)},
            JSONPatch{op: 'add', path: '/spec/submitter/extra', value: request.userInfo.?extra.orValue({}).transformMap(k, values, values.map(v, v))}
          ]
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: deferred-submitter.crdbus.dev
spec:
  policyName: deferred-submitter.crdbus.dev
