apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: deferred-submitter.crdbus.dev
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [crdbus.dev]
        apiVersions: ["*"]
        resources: [deferreds]
        operations: [CREATE, UPDATE]
      # crdbus install sends a dry run of this name, to see the policy in force before Deferred exists.
      - apiGroups: [apiextensions.k8s.io]
        apiVersions: [v1]
        resources: [customresourcedefinitions]
        resourceNames: [policyprobes.crdbus.dev]
        operations: [CREATE]
  matchConditions:
    - name: edited-or-confirmed
      expression: >-
        oldObject == null || dyn(object).spec != dyn(oldObject).spec ||
        (dyn(oldObject).metadata.?annotations[?'crdbus.dev/unverified'].hasValue() &&
        !dyn(object).metadata.?annotations[?'crdbus.dev/unverified'].hasValue())
  variables:
    - name: spec
      expression: dyn(object).spec
    - name: namesAccount
      expression: has(variables.spec.serviceAccountName)
    - name: namesCaller
      expression: >-
        has(variables.spec.submitter) &&
        variables.spec.submitter.username == request.userInfo.username &&
        variables.spec.submitter.?uid.orValue('') == request.userInfo.?uid.orValue('') &&
        variables.spec.submitter.?groups.orValue([]) == request.userInfo.?groups.orValue([]) &&
        variables.spec.submitter.?extra.orValue({}) == request.userInfo.?extra.orValue({})
  validations:
    - expression: request.resource.resource == 'deferreds'
      message: this name is reserved for crdbus install
    - expression: variables.namesAccount || has(variables.spec.submitter)
      message: >-
        nothing says whose rights to write the object with: set spec.serviceAccountName, or use crdbus apply
        (from Kubernetes 1.36 the API server records the submitter by itself)
    - expression: >-
        !variables.namesAccount ||
        request.userInfo.username == 'system:serviceaccount:' + request.namespace + ':' + variables.spec.serviceAccountName ||
        authorizer.group('').resource('serviceaccounts').namespace(request.namespace).name(variables.spec.serviceAccountName).check('impersonate').allowed()
      reason: Forbidden
      message: you are not allowed to impersonate the service account in spec.serviceAccountName
    # Whoever may impersonate every user and group gains nothing by naming one; a restore from backup does that.
    - expression: >-
        variables.namesAccount || variables.namesCaller ||
        (authorizer.group('').resource('users').check('impersonate').allowed() &&
        authorizer.group('').resource('groups').check('impersonate').allowed())
      reason: Forbidden
      message: spec.submitter must be you, as "kubectl auth whoami" shows you
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: deferred-submitter.crdbus.dev
spec:
  policyName: deferred-submitter.crdbus.dev
  validationActions: [Deny]
