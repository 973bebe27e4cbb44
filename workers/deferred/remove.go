package deferred

import (
	"context"
	"errors"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/serverside"
	"github.com/crdbus/crdbus/workers"
)

const (
	finalizer = "crdbus.dev/remove-object"
	// keepAnnotation on a wrapper leaves its object behind.
	keepAnnotation = "crdbus.dev/keep-object"
	// collectorLag is how long the garbage collector may take to learn of a kind. It looks every 30 s.
	collectorLag = 40 * time.Second
)

// keepsObject reports whether the wrapper was told to leave its object. Any value but "false" says
// so, because a misread "yes" could not be undone. The admission policy holds the orphan finalizer
// in place until this controller has removed its own.
func keepsObject(d client.Object) bool {
	value, annotated := d.GetAnnotations()[keepAnnotation]
	orphaning := d.GetDeletionTimestamp() != nil && controllerutil.ContainsFinalizer(d, metav1.FinalizerOrphanDependents)
	return orphaning || (annotated && value != "false")
}

// finalize removes or releases what a deleted wrapper created, and lets the wrapper go.
func (p *pass) finalize(ctx context.Context) outcome {
	if !controllerutil.ContainsFinalizer(p.stored, finalizer) {
		return outcome{}
	}
	if keepsObject(p.stored) {
		if err := p.release(ctx); err != nil {
			return p.releaseByCollector(ctx, err)
		}
	} else if err := p.removeRecorded(ctx); err != nil {
		o := explain(fmt.Errorf("removing the object (to leave it instead, annotate the wrapper with %s=true): %w", keepAnnotation, err))
		if o.reason == reasonRetrying || !p.canAbandon(ctx) {
			return o
		}
	}
	return p.removeFinalizer(ctx)
}

func (p *pass) removeFinalizer(ctx context.Context) outcome {
	controllerutil.RemoveFinalizer(p.stored, finalizer)
	return outcome{retry: client.IgnoreNotFound(p.worker.Client().Update(ctx, p.stored))}
}

// releaseByCollector has the garbage collector remove an owner reference that the submitter could
// not. The collector passes over a kind that it cannot list or has yet to learn of, and would
// delete the object later, so the wrapper stays until that is ruled out.
func (p *pass) releaseByCollector(ctx context.Context, cause error) outcome {
	o := explain(fmt.Errorf("releasing the object: %w", cause))
	kind, unusable := errors.AsType[kindError](cause)
	if o.reason == reasonRetrying || (unusable && kind.Reason != string(protocol.ReasonVersionNotServed)) {
		return o
	}
	if left := collectorLag - time.Since(p.d.DeletionTimestamp.Time); left > 0 {
		o = waiting("Releasing", "the garbage collector will release the object within a minute, since the wrapper could not: "+cause.Error())
		o.again = left
		return o
	}
	err := p.worker.Client().Delete(ctx, p.stored, client.Preconditions{UID: &p.d.UID}, client.PropagationPolicy(metav1.DeletePropagationOrphan))
	if err == nil {
		err = p.worker.APIReader().Get(ctx, client.ObjectKeyFromObject(p.stored), p.stored)
	}
	if err != nil {
		return outcome{retry: client.IgnoreNotFound(err)}
	}
	return p.removeFinalizer(ctx)
}

// canAbandon reports whether a wrapper that cannot reach its object may go all the same: it is not
// known to have created one, or the garbage collector will remove it. Uninstalling a chart or
// deleting a namespace takes the submitter's rights away first, and must not hang on that.
func (p *pass) canAbandon(ctx context.Context) bool {
	ref := *p.d.Status.Object
	kind, _ := p.kindOf(ctx, ref) // A kind that is not usable still has a scope, or reads as cluster-scoped.
	return kind.State != workers.KindUnknown && (ref.UID == "" || (kind.Namespaced && ref.Namespace == p.d.Namespace))
}

// findRecorded reads the object that the status names. It returns none if there is none.
func (p *pass) findRecorded(ctx context.Context) (target, *unstructured.Unstructured, error) {
	ref := *p.d.Status.Object
	kind, err := p.kindOf(ctx, ref)
	if kind.State == workers.KindAbsent || (err != nil && kind.State != workers.KindUnknown && ref.UID == "") {
		return target{}, nil, nil
	} else if err != nil {
		return target{}, nil, err
	}
	as, err := p.identities.actFor(ctx, p.d)
	if err != nil {
		return target{}, nil, err
	}
	t := newTarget(as, kind, ref)
	existing, err := t.get(ctx)
	if err != nil {
		return target{}, nil, client.IgnoreNotFound(err)
	}
	return t, existing, nil
}

// removeRecorded deletes the object that the status names, if this wrapper created it and may
// still reach it. It never deletes a CRD, which would take everyone's objects of that kind along.
func (p *pass) removeRecorded(ctx context.Context) error {
	ref := p.d.Status.Object
	if ref == nil || ref.GroupVersionKind().GroupKind() == serverside.CRDKind {
		return nil
	}
	if kind, err := p.kindOf(ctx, *ref); err == nil {
		if err := p.checkReach(ctx, kind, *ref); errors.Is(err, errOutOfBounds) {
			return p.release(ctx)
		} else if err != nil {
			return err
		}
	}
	t, existing, err := p.findRecorded(ctx)
	if err != nil || existing == nil || !p.created(existing) {
		return err
	}
	if takenOver := p.shouldOwn(t) && !ref.Released && !p.owns(existing); takenOver {
		return nil
	}
	return client.IgnoreNotFound(t.api.Delete(ctx, t.name, metav1.DeleteOptions{
		Preconditions:     metav1.NewUIDPreconditions(string(existing.GetUID())),
		PropagationPolicy: new(metav1.DeletePropagationBackground),
	}))
}
