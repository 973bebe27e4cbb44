package deferred

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"strconv"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/crdbus/crdbus/internal/serverside"
	"github.com/crdbus/crdbus/internal/wrapper"
	"github.com/crdbus/crdbus/workers"
)

// These annotations go on an object in the request that creates it, so no crash can separate them.
const (
	creatorAnnotation    = "crdbus.dev/deferred-uid"
	generationAnnotation = "crdbus.dev/deferred-generation"
)

var applying = waiting("Applying", "the object is being written")

// converge brings the object into line with a wrapper that is not being deleted.
func (p *pass) converge(ctx context.Context) outcome {
	if p.d.Spec.Once == nil && controllerutil.AddFinalizer(p.stored, finalizer) {
		if err := p.worker.Client().Update(ctx, p.stored); err != nil {
			return outcome{retry: err}
		}
	}
	keep := p.d.Spec.Once == nil && keepsObject(p.stored)
	if keep {
		if err := p.release(ctx); err != nil {
			return explain(fmt.Errorf("releasing the object: %w", err))
		}
	}
	as, err := p.identities.actFor(ctx, p.d)
	if err != nil {
		return explain(err)
	}
	object := p.d.Wrapped()
	ref := wrapper.Reference{APIVersion: object.GetAPIVersion(), Kind: object.GetKind(), Namespace: object.GetNamespace(), Name: object.GetName(), Released: keep}
	kind, unusable := p.kindOf(ctx, ref)
	p.crdGeneration = kind.Generation
	if unusable == nil && kind.State == workers.KindTerminating {
		unusable = kindError{kind}
	}
	if unusable == nil {
		unusable = p.checkReach(ctx, kind, ref)
	}
	t := newTarget(as, kind, ref)

	former := p.d.Status.Object
	recorded := former != nil && sameObject(*former, ref, kind)
	if recorded {
		ref.UID, ref.Released = former.UID, former.Released
	} else if former != nil && p.d.Spec.Once == nil {
		if err := p.retireFormer(ctx, t, object, unusable); err != nil {
			return explain(err)
		}
	}
	p.d.Status.Object = &ref
	if errors.Is(unusable, errOutOfBounds) && ref.UID != "" {
		// The wrapper may no longer delete its object, so the garbage collector must not do that for it.
		unusable = errors.Join(unusable, p.release(ctx))
	}
	if unusable != nil {
		return explain(unusable)
	}

	if p.d.Spec.Once != nil {
		return p.applyOnce(ctx, t, object)
	}
	if !recorded {
		if err := p.report(ctx, applying); err != nil {
			return outcome{retry: err}
		}
	}
	if ref.Released && !keep {
		if err := p.reclaim(ctx, t); err != nil {
			return explain(err)
		}
	}
	if err := errors.Join(t.followDefinition(ctx), p.write(ctx, t, object)); err != nil {
		return explain(err)
	}
	if ref.UID == "" {
		return outcome{condition: wrapper.Applied, reason: "Updated", message: "the object existed already, and will outlive this wrapper"}
	}
	return outcome{condition: wrapper.Applied, reason: "Created", message: "this wrapper created the object"}
}

// retireFormer deals with the object that the wrapper named before an edit. One that the wrapper
// created stays until its successor can be written, so that a slip in the edit deletes nothing.
func (p *pass) retireFormer(ctx context.Context, t target, successor *unstructured.Unstructured, unusable error) error {
	if keepsObject(p.stored) {
		return nil
	}
	if p.d.Status.Object.UID != "" {
		if unusable != nil {
			return unusable
		}
		if err := t.rehearse(ctx, successor, p.fieldManager()); err != nil {
			return errors.Join(err, t.followDefinition(ctx))
		}
	}
	if err := p.removeRecorded(ctx); err != nil {
		return fmt.Errorf("removing the object that the wrapper named before: %w", err)
	}
	return nil
}

func sameObject(recorded, wanted wrapper.Reference, kind workers.Kind) bool {
	if kind.State != workers.KindAbsent && kind.State != workers.KindUnknown && !kind.Namespaced {
		recorded.Namespace = wanted.Namespace
	}
	return recorded.Same(wanted)
}

// write creates or updates the object, and records whether this wrapper is its creator. It writes
// each generation of the wrapper once, so it never undoes what someone applied afterwards.
func (p *pass) write(ctx context.Context, t target, object *unstructured.Unstructured) error {
	ref, current := p.d.Status.Object, p.d.Current()
	applied := current != nil && current.Type == wrapper.Applied
	create := func() error {
		created, err := t.create(ctx, p.asCreator(t, object), p.fieldManager())
		if err == nil {
			ref.UID = created.GetUID()
		}
		return err
	}
	if ref.UID == "" && !applied {
		if err := create(); !apierrors.IsConflict(err) {
			return err
		}
	}

	existing, err := t.get(ctx)
	switch {
	case apierrors.IsNotFound(err):
		// Were the old UID to outlast a crash, the new object would pass for someone's copy.
		ref.UID = ""
		if err := p.report(ctx, applying); err != nil {
			return err
		}
		return create()
	case err != nil:
		return err
	case existing.GetDeletionTimestamp() != nil:
		return serverside.ErrBeingDeleted
	case p.created(existing):
		ref.UID = existing.GetUID()
		if existing.GetAnnotations()[generationAnnotation] == strconv.FormatInt(p.d.Generation, 10) {
			return nil
		}
		return t.update(ctx, p.asCreator(t, object), existing, p.fieldManager(), serverside.Override)
	}
	ref.UID = ""
	if applied {
		return nil
	}
	return t.update(ctx, object, existing, p.fieldManager(), serverside.Yield)
}

// created asks the object, because anyone who may write the wrapper's status could name any object
// there. The recorded UID tells the original from a copy that kept the annotation.
func (p *pass) created(object *unstructured.Unstructured) bool {
	recorded := p.d.Status.Object.UID
	return object.GetAnnotations()[creatorAnnotation] == string(p.d.UID) && (recorded == "" || recorded == object.GetUID())
}

// asCreator marks a copy of the object as this wrapper's.
func (p *pass) asCreator(t target, object *unstructured.Unstructured) *unstructured.Unstructured {
	object = object.DeepCopy()
	annotate(object, creatorAnnotation, string(p.d.UID))
	annotate(object, generationAnnotation, strconv.FormatInt(p.d.Generation, 10))
	if p.shouldOwn(t) && !p.d.Status.Object.Released {
		object.SetOwnerReferences(append(object.GetOwnerReferences(), p.ownerReference()))
	}
	return object
}

// fieldManager differs between wrappers, so that two of them cannot remove each other's fields.
func (p *pass) fieldManager() string {
	sum := sha256.Sum256([]byte(p.d.Namespace + "/" + p.d.Name))
	return fmt.Sprintf("crdbus-deferred-%x", sum[:6])
}
