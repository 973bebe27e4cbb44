package deferred

import (
	"context"
	"fmt"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/crdbus/crdbus/internal/wrapper"
	"github.com/crdbus/crdbus/workers"
)

const finalizer = "crdbus.dev/remove-object"

// finalize removes what a deleted wrapper created, and lets the wrapper go.
func (p *pass) finalize(ctx context.Context) outcome {
	if !controllerutil.ContainsFinalizer(p.stored, finalizer) {
		return outcome{}
	}
	if !controllerutil.ContainsFinalizer(p.stored, metav1.FinalizerOrphanDependents) {
		if err := p.removeRecorded(ctx); err != nil {
			o := explain(fmt.Errorf("removing the object (to leave it instead, remove the finalizer %s): %w", finalizer, err))
			if o.reason == reasonRetrying || !p.canAbandon(ctx) {
				return o
			}
		}
	}
	controllerutil.RemoveFinalizer(p.stored, finalizer)
	return outcome{retry: client.IgnoreNotFound(p.worker.Client().Update(ctx, p.stored))}
}

// canAbandon reports whether a wrapper that cannot reach its object may go all the same: it is not
// known to have created one, or the garbage collector will remove it. Uninstalling a chart or
// deleting a namespace takes the submitter's rights away first, and must not hang on that.
func (p *pass) canAbandon(ctx context.Context) bool {
	ref := *p.d.Status.Object
	kind, _ := p.kindOf(ctx, ref) // A kind that is not usable still has a scope, or reads as cluster-scoped.
	return kind.State != workers.KindUnknown && (ref.UID == "" || (kind.Namespaced && ref.Namespace == p.d.Namespace))
}

// removeRecorded deletes the object that the status names, if this wrapper created it.
func (p *pass) removeRecorded(ctx context.Context) error {
	ref := p.d.Status.Object
	if ref == nil {
		return nil
	}
	kind, err := p.kindOf(ctx, *ref)
	if kind.State == workers.KindAbsent || (err != nil && kind.State != workers.KindUnknown && ref.UID == "") {
		return nil
	} else if err != nil {
		return err
	}
	as, err := p.identities.actFor(ctx, p.d)
	if err != nil {
		return err
	}
	t := newTarget(as, kind, *ref)
	existing, err := t.get(ctx)
	if err != nil || !p.created(existing) || p.orphaned(existing) {
		return client.IgnoreNotFound(err)
	}
	return client.IgnoreNotFound(t.api.Delete(ctx, t.name, metav1.DeleteOptions{
		Preconditions:     metav1.NewUIDPreconditions(string(existing.GetUID())),
		PropagationPolicy: new(metav1.DeletePropagationBackground),
	}))
}

// orphaned reports whether the object's owner reference was removed, as --cascade=orphan does.
func (p *pass) orphaned(object *unstructured.Unstructured) bool {
	return object.GetNamespace() == p.d.Namespace && !slices.ContainsFunc(object.GetOwnerReferences(),
		func(owner metav1.OwnerReference) bool { return owner.Kind == wrapper.Kind.Kind && owner.UID == p.d.UID })
}
