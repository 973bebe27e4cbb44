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

const (
	finalizer = "crdbus.dev/remove-object"
	// keepAnnotation on a wrapper leaves its object behind. --cascade=orphan cannot be relied on for
	// that: the garbage collector may drop its finalizer before any worker has seen it.
	keepAnnotation = "crdbus.dev/keep-object"
)

// finalize removes what a deleted wrapper created, and lets the wrapper go.
func (p *pass) finalize(ctx context.Context) outcome {
	if !controllerutil.ContainsFinalizer(p.stored, finalizer) {
		return outcome{}
	}
	switch {
	case controllerutil.ContainsFinalizer(p.stored, metav1.FinalizerOrphanDependents):
	case p.stored.GetAnnotations()[keepAnnotation] == "true":
		if err := p.orphanDependents(ctx); err != nil {
			return outcome{retry: client.IgnoreNotFound(err)}
		}
	default:
		if err := p.removeRecorded(ctx); err != nil {
			o := explain(fmt.Errorf("removing the object (to leave it instead, annotate the wrapper with %s=true): %w", keepAnnotation, err))
			if o.reason == reasonRetrying || !p.canAbandon(ctx) {
				return o
			}
		}
	}
	controllerutil.RemoveFinalizer(p.stored, finalizer)
	return outcome{retry: client.IgnoreNotFound(p.worker.Client().Update(ctx, p.stored))}
}

// orphanDependents has the garbage collector remove the object's owner reference instead of the
// object. That needs none of the submitter's rights, which may have gone already.
func (p *pass) orphanDependents(ctx context.Context) error {
	err := p.worker.Client().Delete(ctx, p.stored, client.Preconditions{UID: &p.d.UID}, client.PropagationPolicy(metav1.DeletePropagationOrphan))
	if err != nil {
		return err
	}
	return p.worker.APIReader().Get(ctx, client.ObjectKeyFromObject(p.stored), p.stored)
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
