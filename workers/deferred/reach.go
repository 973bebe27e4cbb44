package deferred

import (
	"context"
	"errors"
	"fmt"

	authorizationv1 "k8s.io/api/authorization/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	authorizationclient "k8s.io/client-go/kubernetes/typed/authorization/v1"
	"k8s.io/client-go/transport"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/builtin"
	"github.com/crdbus/crdbus/internal/serverside"
	"github.com/crdbus/crdbus/internal/wrapper"
	"github.com/crdbus/crdbus/workers"
)

// A namespace's wrappers may reach further for each resource on which the user reachUserPrefix +
// NAMESPACE has reachVerb in the whole cluster. Only a ClusterRoleBinding can grant that, so nothing
// that a tenant writes in a namespace, or on one, does. The verb means nothing to the API server.
const (
	reachUserPrefix = "crdbus:deferred:"
	reachVerb       = "defer"
)

var errOutOfBounds = errors.New("a wrapper writes only custom kinds, in its own namespace")

// checkReach returns errOutOfBounds unless the wrapper may write or delete the object. The
// submitter's rights cannot decide this: a GitOps controller submits what its tenants wrote.
func (p *pass) checkReach(ctx context.Context, kind workers.Kind, ref wrapper.Reference) error {
	elsewhere := kind.Namespaced && ref.Namespace != p.d.Namespace
	if once := p.d.Spec.Once; once != nil && once.ByCommand && !builtin.IsGroup(kind.Group) && !elsewhere {
		return nil
	}
	custom, err := p.isCustom(ctx, kind)
	if err != nil {
		return err
	}
	var why string
	switch {
	case !custom:
		why = ref.Kind + " is not a custom kind"
	case !kind.Namespaced:
		why = ref.Kind + " is cluster-scoped"
	case elsewhere:
		why = "the object is in namespace " + ref.Namespace
	default:
		return nil
	}

	user := reachUserPrefix + p.d.Namespace
	if granted, err := p.identities.mayReach(ctx, user, kind); err != nil || granted {
		return err
	}
	return fmt.Errorf("%w, and %s; run `crdbus apply` on the object itself, or have a ClusterRoleBinding grant the user %s the verb %s on %s",
		errOutOfBounds, why, user, reachVerb, kind.GroupVersion().WithResource(kind.Resource).GroupResource())
}

// isCustom tells a kind that a CRD defines from a built-in or aggregated one.
func (p *pass) isCustom(ctx context.Context, kind workers.Kind) (bool, error) {
	if builtin.IsGroup(kind.Group) {
		return false, nil
	} else if kind.Generation != 0 {
		return true, nil
	}
	// The watcher may have found a new kind in discovery a moment before it saw the CRD.
	crd := &unstructured.Unstructured{}
	crd.SetGroupVersionKind(serverside.CRDKind.WithVersion(serverside.CRDResource.Version))
	err := p.worker.APIReader().Get(ctx, client.ObjectKey{Name: kind.Resource + "." + kind.Group}, crd)
	if apierrors.IsNotFound(err) || apierrors.IsForbidden(err) {
		return false, nil
	}
	return err == nil, err
}

// mayReach asks as the user, which takes no right beyond impersonation.
func (i *identities) mayReach(ctx context.Context, user string, kind workers.Kind) (bool, error) {
	api, err := authorizationclient.NewForConfigAndClient(i.config, i.impersonate(transport.ImpersonationConfig{UserName: user}))
	if err != nil {
		return false, err
	}
	review, err := api.SelfSubjectAccessReviews().Create(ctx, &authorizationv1.SelfSubjectAccessReview{
		Spec: authorizationv1.SelfSubjectAccessReviewSpec{
			ResourceAttributes: &authorizationv1.ResourceAttributes{Verb: reachVerb, Group: kind.Group, Resource: kind.Resource},
		},
	}, metav1.CreateOptions{})
	if err != nil {
		return false, fmt.Errorf("asking how far the wrapper may reach: %w", err)
	}
	return review.Status.Allowed, nil
}
