package tracked

import (
	"context"
	"slices"

	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/dynamic"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/crdbus/crdbus/internal/crdchange"
)

// checkCRD refuses a change to a child CRD that would lose data from objects other than the parent's.
func (c Children) checkCRD(ctx context.Context, parent client.Object, child, existing *unstructured.Unstructured) error {
	change, err := crdchange.Between(existing, child)
	if err != nil {
		return err
	}
	crdchange.KeepCA(change.Live, change.Proposed)
	if equality.Semantic.DeepEqual(change.Live.Spec, change.Proposed.Spec) {
		return nil
	}
	// An apply leaves the fields that others have set, so only the API server knows the result.
	result := child.DeepCopy()
	if err := c.write(ctx, result, client.DryRunAll); err != nil {
		return err
	}
	if change, err = crdchange.Between(existing, result); err != nil {
		return err
	}
	change.Force = c.DeleteCRDsInUse
	change.Rewritten = func(stored *unstructured.Unstructured) *unstructured.Unstructured {
		if c.belongsTo(parent, stored) {
			return nil
		}
		return stored
	}
	objects, err := dynamic.NewForConfig(c.Worker.Config())
	if err != nil {
		return err
	}
	warnings, err := crdchange.Judge(ctx, objects, change)
	for _, warning := range warnings {
		log.FromContext(ctx).Info("Changing a child CRD", "crd", child.GetName(), "warning", warning)
	}
	return err
}

// belongsTo reports whether the parent tracks or owns the object.
func (c Children) belongsTo(parent, object client.Object) bool {
	ownedByParent := func(owner metav1.OwnerReference) bool { return owner.UID == parent.GetUID() }
	return c.tracks(parent, object) || slices.ContainsFunc(object.GetOwnerReferences(), ownedByParent)
}
