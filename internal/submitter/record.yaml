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
    - name: submitter-missing-or-left-over
      expression: >-
        !has(object.spec.submitter) ||
        (oldObject != null && !has(object.spec.once) && object.spec.?submitter == oldObject.spec.?submitter &&
        (object.spec != oldObject.spec ||
        (oldObject.metadata.?annotations[?'crdbus.dev/unverified'].hasValue() &&
        !object.metadata.?annotations[?'crdbus.dev/unverified'].hasValue())))
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          [
            JSONPatch{op: 'add', path: '/spec/submitter', value: {'username': request.userInfo.username}},
            JSONPatch{op: 'add', path: '/spec/submitter/uid', value: request.userInfo.?uid.orValue('')},
            JSONPatch{op: 'add', path: '/spec/submitter/groups', value: request.userInfo.?groups.orValue([])},
            JSONPatch{op: 'add', path: '/spec/submitter/extra', value: request.userInfo.?extra.orValue({})}
          ]
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: deferred-submitter.crdbus.dev
spec:
  policyName: deferred-submitter.crdbus.dev
