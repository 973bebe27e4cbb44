package apply

import (
	"context"
	"fmt"

	authorizationv1 "k8s.io/api/authorization/v1"
	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/crdchange"
	"github.com/crdbus/crdbus/internal/manifest"
	"github.com/crdbus/crdbus/internal/serverside"
)

// podNeeds are the objects that must exist before a Pod that names them.
var podNeeds = []struct {
	kind        schema.GroupKind
	field, what string
}{
	{serviceAccountKind, "serviceAccountName", "service account"},
	{serviceAccountKind, "serviceAccount", "service account"},
	{priorityClassKind, "priorityClassName", "priority class"},
	{runtimeClassKind, "runtimeClassName", "runtime class"},
}

// excuse takes a dry run's failure. If the cause may be an object that the dry run has only
// pretended to create, it validates a stand-in that needs none, and returns a note instead.
func (a *Applier) excuse(ctx context.Context, object manifest.Object, kind kind, failure error) (note string, err error) {
	if !apierrors.IsNotFound(failure) && !apierrors.IsForbidden(failure) {
		return "", failure
	}
	namespace := a.idOf(object, kind).namespace
	standIn, needed := bodyOf(object, namespace), ""
	creates := func(kind schema.GroupKind, name string) bool {
		return a.plan.created[objectID{kind, namespace, name}] || a.plan.created[objectID{kind, "", name}]
	}
	if role, _, _ := unstructured.NestedStringMap(object.Object, "roleRef"); kind.Group == roleKind.Group && apierrors.IsNotFound(failure) &&
		creates(schema.GroupKind{Group: roleKind.Group, Kind: role["kind"]}, role["name"]) {
		needed = "role"
	}
	for _, need := range podNeeds {
		if name, _, _ := unstructured.NestedString(object.Object, "spec", need.field); kind.GroupKind() == podKind && creates(need.kind, name) {
			unstructured.RemoveNestedField(standIn.Object, "spec", need.field)
			needed = need.what
		}
	}
	elsewhere := a.plan.createsNamespace(namespace)
	if elsewhere {
		standIn.SetNamespace(metav1.NamespaceDefault)
		needed = "namespace"
	}
	if needed == "" {
		return "", failure
	}

	api := a.dynamic.Resource(kind.GroupVersion().WithResource(kind.resource)).Namespace(standIn.GetNamespace())
	_, err = api.Create(ctx, standIn, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	// Another namespace's policies say nothing about the object, and a binding still lacks its role.
	if serverside.BreaksSchema(err) || (err != nil && !elsewhere && needed != "role" && !apierrors.IsAlreadyExists(err)) {
		return "", err
	}
	return "checked in part, because its " + needed + " is part of this dry run", nil
}

// planCRD notes a CRD that the dry run would create or change.
func (a *Applier) planCRD(crd *apiextensionsv1.CustomResourceDefinition) error {
	defined := schema.GroupKind{Group: crd.Spec.Group, Kind: crd.Spec.Names.Kind}
	versions, err := a.kinds.versionsOf(defined.Group)
	if err != nil {
		return err
	}
	holder := ""
	if other := a.plan.crds[defined]; other != nil {
		holder = other.Spec.Names.Plural
	}
	for _, version := range versions {
		if served, err := a.kinds.at(defined.WithVersion(version)); err == nil && served.served {
			holder = served.resource
		}
	}
	if holder != "" && holder != crd.Spec.Names.Plural {
		return fmt.Errorf("%w: %q is already in use", errNamesTaken, defined.Kind)
	}
	validator, err := crdchange.NewValidator(crd)
	if err == nil {
		a.plan.crds[defined] = &plannedCRD{crd, validator, map[string]bool{}}
	}
	return err
}

// rehearseUnder is attempt for an object whose CRD the dry run would create or change. The API
// server does not have that schema, so its own validation code is run here.
func (a *Applier) rehearseUnder(ctx context.Context, crd *plannedCRD, object manifest.Object, kind kind) (Result, error) {
	if !apihelpers.HasServedCRDVersion(crd.CustomResourceDefinition, kind.Version) {
		kind.served = false
		return a.deferUntilServed(ctx, object, kind)
	}
	result := Result{Object: object, Action: Applied}
	if a.options.DryRun == DryRunClient {
		return result, nil
	}
	kind.resource, kind.namespaced = crd.Spec.Names.Plural, crd.Spec.Scope == apiextensionsv1.NamespaceScoped
	namespace := a.idOf(object, kind).namespace

	var (
		existing *unstructured.Unstructured
		refusal  error
	)
	if kind.served {
		// The API server still has a say on rights and admission.
		_, refusal = a.write(ctx, object, kind)
		existing, _ = a.client(object, kind).Get(ctx, object.GetName(), metav1.GetOptions{}) // One that cannot be read counts as new.
	} else {
		refusal = a.checkCreatable(ctx, crd, namespace)
	}
	if err := crd.validator.Validate(ctx, bodyOf(object, namespace), existing); err != nil {
		return Result{}, err
	}
	switch {
	case isWebhookDown(refusal):
		return a.deferUntilWebhookIsUp(ctx, object, kind, refusal)
	case refusal != nil && !serverside.BreaksSchema(refusal) && (!serverside.IsNamespaceMissing(refusal) || !a.plan.createsNamespace(namespace)):
		return Result{}, refusal
	}
	result.Detail = "checked in part, because its CRD is part of this dry run"
	return result, nil
}

// checkCreatable asks what the API server would, were the kind served.
func (a *Applier) checkCreatable(ctx context.Context, crd *plannedCRD, namespace string) error {
	if namespace != "" && !a.plan.createsNamespace(namespace) {
		if state, err := a.containers.namespace(ctx, namespace); err != nil {
			return err
		} else if state == missing {
			return apierrors.NewNotFound(namespaceResource.GroupResource(), namespace)
		} else if state == terminating {
			return errNamespaceTerminating
		}
	}
	if a.plan.grants || crd.allowed[namespace] {
		return nil
	}
	for _, verb := range []string{"patch", "create"} {
		review, err := a.kube.AuthorizationV1().SelfSubjectAccessReviews().Create(ctx, &authorizationv1.SelfSubjectAccessReview{
			Spec: authorizationv1.SelfSubjectAccessReviewSpec{
				ResourceAttributes: &authorizationv1.ResourceAttributes{Verb: verb, Group: crd.Spec.Group, Resource: crd.Spec.Names.Plural, Namespace: namespace},
			},
		}, metav1.CreateOptions{})
		if err != nil {
			return err
		} else if !review.Status.Allowed {
			return fmt.Errorf("forbidden: you may not %s %s", verb, crd.Name)
		}
	}
	crd.allowed[namespace] = true
	return nil
}
