package deferred

import (
	"context"
	"encoding/json"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/wrapper"
	"github.com/crdbus/crdbus/workers"
)

// shouldOwn reports whether an object that the wrapper creates gets an owner reference, which lets
// the garbage collector remove it after the submitter has lost the right to.
func (p *pass) shouldOwn(t target) bool { return t.namespace == p.d.Namespace }

func (p *pass) ownerReference() metav1.OwnerReference {
	return metav1.OwnerReference{APIVersion: wrapper.GroupVersion.String(), Kind: wrapper.Kind.Kind, Name: p.d.Name, UID: p.d.UID}
}

func (p *pass) isOwner(owner metav1.OwnerReference) bool { return owner.UID == p.d.UID }

func (p *pass) owns(object *unstructured.Unstructured) bool {
	return slices.ContainsFunc(object.GetOwnerReferences(), p.isOwner)
}

// mayOwn reports whether the recorded object can have an owner reference to the wrapper. It needs
// none of the submitter's rights.
func (p *pass) mayOwn(ctx context.Context) bool {
	ref := p.d.Status.Object
	if ref == nil || ref.Released || ref.Namespace != p.d.Namespace {
		return false
	}
	kind, err := p.kindOf(ctx, *ref)
	if kind.State == workers.KindAbsent {
		return false
	}
	// The scope of a kind that is not usable may not be known.
	return kind.Namespaced || err != nil
}

// release takes the recorded object out of the garbage collector's reach. Until the status says so,
// the admission policy refuses a foreground deletion of a wrapper that is to keep its object.
func (p *pass) release(ctx context.Context) error {
	if p.mayOwn(ctx) {
		t, existing, err := p.findRecorded(ctx)
		if err == nil && existing != nil && p.owns(existing) {
			err = p.setOwners(ctx, t, existing, slices.DeleteFunc(existing.GetOwnerReferences(), p.isOwner))
		}
		if err != nil {
			return err
		}
	}
	if ref := p.d.Status.Object; ref != nil {
		ref.Released = true
	}
	return nil
}

// reclaim undoes release. The status goes first, so that it never calls an owned object released.
func (p *pass) reclaim(ctx context.Context, t target) error {
	p.d.Status.Object.Released = false
	if err := p.saveStatus(ctx); err != nil || !p.shouldOwn(t) {
		return err
	}
	existing, err := t.get(ctx)
	if err != nil || !p.created(existing) || p.owns(existing) {
		return client.IgnoreNotFound(err)
	}
	return p.setOwners(ctx, t, existing, append(existing.GetOwnerReferences(), p.ownerReference()))
}

// setOwners changes nothing else, so it undoes no edit that someone made to the object.
func (p *pass) setOwners(ctx context.Context, t target, read *unstructured.Unstructured, owners []metav1.OwnerReference) error {
	patch, err := json.Marshal(map[string]any{"metadata": map[string]any{"resourceVersion": read.GetResourceVersion(), "ownerReferences": owners}})
	if err != nil {
		return err
	}
	_, err = t.api.Patch(ctx, t.name, types.MergePatchType, patch, metav1.PatchOptions{FieldManager: p.fieldManager()})
	return client.IgnoreNotFound(err)
}
