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
        operations: [CREATE, UPDATE, DELETE]
      # crdbus install sends a dry run of this name, to see the policy in force before Deferred exists.
      - apiGroups: [apiextensions.k8s.io]
        apiVersions: [v1]
        resources: [customresourcedefinitions]
        resourceNames: [policyprobes.crdbus.dev]
        operations: [CREATE]
  variables:
    # Removing the mark counts as an edit.
    - name: edited
      expression: >-
        request.operation != 'DELETE' && (
        oldObject == null || dyn(object).spec != dyn(oldObject).spec ||
        (dyn(oldObject).metadata.?annotations[?'crdbus.dev/unverified'].hasValue() &&
        !dyn(object).metadata.?annotations[?'crdbus.dev/unverified'].hasValue()))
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
    - name: oldFinalizers
      expression: dyn(oldObject).metadata.?finalizers.orValue([])
    - name: newFinalizers
      expression: dyn(object).metadata.?finalizers.orValue([])
  validations:
    - expression: request.resource.resource == 'deferreds'
      message: this name is reserved for crdbus install
    - expression: '!variables.edited || variables.namesAccount || has(variables.spec.submitter)'
      message: >-
        nothing says whose rights to write the object with: set spec.serviceAccountName, or use crdbus apply
        (from Kubernetes 1.36 the API server records the submitter by itself)
    - expression: >-
        !variables.edited || !variables.namesAccount ||
        request.userInfo.username == 'system:serviceaccount:' + request.namespace + ':' + variables.spec.serviceAccountName ||
        authorizer.group('').resource('serviceaccounts').namespace(request.namespace).name(variables.spec.serviceAccountName).check('impersonate').allowed()
      reason: Forbidden
      message: you are not allowed to impersonate the service account in spec.serviceAccountName
    # Whoever may impersonate every user and group gains nothing by naming one; a restore from backup does that.
    - expression: >-
        !variables.edited || variables.namesAccount || variables.namesCaller ||
        (authorizer.group('').resource('users').check('impersonate').allowed() &&
        authorizer.group('').resource('groups').check('impersonate').allowed())
      reason: Forbidden
      message: spec.submitter must be you, as "kubectl auth whoami" shows you
    - expression: >-
        !variables.edited || !variables.spec.?once.?byCommand.orValue(false) ||
        request.options.?fieldManager.orValue('') == 'crdbus-defer'
      reason: Forbidden
      message: only crdbus apply can set spec.once.byCommand; run it on the wrapped object, or remove the field
    # The garbage collector would drop this finalizer at once, and the worker would then delete the object.
    - expression: >-
        request.operation != 'UPDATE' || !has(dyn(oldObject).metadata.deletionTimestamp) ||
        !('orphan' in variables.oldFinalizers) || 'orphan' in variables.newFinalizers ||
        !('crdbus.dev/remove-object' in variables.newFinalizers)
      reason: Forbidden
      message: the finalizer orphan stays until crdbus has seen it and removed its own
    # The garbage collector would delete the object before the worker could remove its owner reference.
    - expression: >-
        request.operation != 'DELETE' || !('crdbus.dev/remove-object' in variables.oldFinalizers) ||
        dyn(oldObject).metadata.?annotations[?'crdbus.dev/keep-object'].orValue('false') == 'false' ||
        request.options.?propagationPolicy.orValue('foregroundDeletion' in variables.oldFinalizers ? 'Foreground' : '') != 'Foreground' ||
        !dyn(oldObject).?status.?object.hasValue() || dyn(oldObject).status.object.?released.orValue(false)
      reason: Forbidden
      message: >-
        crdbus has not yet released the object that this wrapper is to keep, so a foreground deletion would delete it;
        try again in a moment, or delete with --cascade=background
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: deferred-submitter.crdbus.dev
spec:
  policyName: deferred-submitter.crdbus.dev
  validationActions: [Deny]
