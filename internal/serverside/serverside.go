// Package serverside writes one manifest by server-side apply, for `crdbus apply` and for wrappers.
//
// The manifest takes over fields that other managers hold. On an object that kubectl applied, the
// result is the one that kubectl would give: fields that it applied and the manifest drops go. That
// costs no further request for any other object, unless it is a workload or a field has to be taken over.
//
// A CRD is written only after package crdchange has judged the very change that is then made.
package serverside

import (
	"context"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/dynamic"
)

// neverCurrent is a resourceVersion that no object has: etcd's first write is revision 2. An apply
// that carries it can only create, because the precondition binds only an existing object.
const neverCurrent = "1"

// Writer writes objects of one kind in one namespace.
type Writer struct {
	API     dynamic.ResourceInterface
	Manager string
	DryRun  bool
	// Stance is how Update treats other managers.
	Stance Stance
}

// Stance is how a write treats the fields that other managers hold.
type Stance int

const (
	// SucceedKubectl is Override that also drops what kubectl applied and the manifest lacks.
	SucceedKubectl Stance = iota
	// Override takes over the fields that the manifest sets.
	Override
	// Yield fails if another manager holds one of those with another value.
	Yield
)

// Apply creates or updates the object, and returns it as stored.
func (w Writer) Apply(ctx context.Context, object *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	if isWorkload(object) {
		// The try below could store the manifest beside what kubectl left, such as a container under its
		// former name, and a controller would start Pods from that.
		if live, err := w.API.Get(ctx, object.GetName(), metav1.GetOptions{}); err == nil && appliedByKubectl(live) {
			return w.Update(ctx, object, live)
		}
	}
	// This try is not forced, so that a change to one of kubectl's fields and the removal of another
	// reach the object in one write.
	applied, err := w.apply(ctx, object)
	switch {
	case err == nil && !appliedByKubectl(applied):
		return applied, nil
	case err == nil && !w.DryRun:
		return w.Update(ctx, object, applied)
	case err != nil && !IsFieldConflict(err) && !IsInvalid(err) && !apierrors.IsForbidden(err):
		return nil, err
	}
	// What was refused may be a mix of the manifest and of fields that kubectl left.
	live, readErr := w.API.Get(ctx, object.GetName(), metav1.GetOptions{})
	switch {
	case readErr == nil && appliedByKubectl(live):
		return w.Update(ctx, object, live)
	case IsFieldConflict(err):
		applied, err = w.force(ctx, object, w.Manager)
		if err == nil && !w.DryRun && appliedByKubectl(applied) {
			return w.Update(ctx, object, applied)
		}
	}
	return applied, err
}

// Update is Apply for an object that has been read as live. If the manifest has a resourceVersion,
// it fails with a conflict rather than write over a change that the caller has not seen.
func (w Writer) Update(ctx context.Context, object, live *unstructured.Unstructured) (_ *unstructured.Unstructured, err error) {
	switch w.Stance {
	case Yield:
		return w.apply(ctx, object)
	case Override:
		return w.force(ctx, object, w.Manager)
	case SucceedKubectl:
	}
	patched := lastApplied(live) != ""
	if patched {
		live, err = w.patchAsKubectl(ctx, object, live)
		if err != nil || w.DryRun {
			return live, err
		}
		// To kubectl a null removes the field, which the apply below must not bring back.
		object = withoutNulls(object)
	}
	if holdsKubectlFields(live) {
		if w.DryRun {
			// A dry run cannot inherit the fields first, but kubectl's own apply drops the same ones.
			return w.force(ctx, object, kubectlServerSide)
		}
		if live, err = w.inheritKubectlFields(ctx, live); err != nil {
			return nil, err
		}
	}
	if !patched {
		return w.force(ctx, following(object, live), w.Manager)
	}
	// The patch has stored the manifest, so this apply only records our fields. If forced, it would
	// replace an atomic map, such as a selector, in which the patch kept another writer's key.
	applied, err := w.apply(ctx, following(object, live))
	if IsFieldConflict(err) || isUnfitForApply(err) {
		// Only an apply refuses a repeated key in a list, as in env.
		return live, nil
	}
	return applied, err
}

func isWorkload(object *unstructured.Unstructured) bool {
	group := object.GroupVersionKind().Group
	return group == appsv1.GroupName || group == batchv1.GroupName
}

// following moves a manifest's precondition, if it has one, past a write of our own.
func following(object, written *unstructured.Unstructured) *unstructured.Unstructured {
	if object.GetResourceVersion() == "" {
		return object
	}
	object = object.DeepCopy()
	object.SetResourceVersion(written.GetResourceVersion())
	return object
}

// Create fails with a conflict if the object exists. It is an apply, because a POST sleeps for two
// seconds on a kind that has just arrived.
func (w Writer) Create(ctx context.Context, object *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	object = object.DeepCopy()
	object.SetResourceVersion(neverCurrent)
	return w.apply(ctx, object)
}

func (w Writer) apply(ctx context.Context, object *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	return w.send(ctx, object, metav1.ApplyOptions{FieldManager: w.Manager})
}

func (w Writer) force(ctx context.Context, object *unstructured.Unstructured, manager string) (*unstructured.Unstructured, error) {
	return w.send(ctx, object, metav1.ApplyOptions{FieldManager: manager, Force: true})
}

func (w Writer) send(ctx context.Context, object *unstructured.Unstructured, options metav1.ApplyOptions) (*unstructured.Unstructured, error) {
	options.DryRun = w.dryRun()
	applied, err := w.API.Apply(ctx, object.GetName(), object, options)
	if mended := withoutRefusedNulls(object, err); mended != nil {
		return w.API.Apply(ctx, object.GetName(), mended, options)
	}
	return applied, err
}

func (w Writer) dryRun() []string {
	if w.DryRun {
		return []string{metav1.DryRunAll}
	}
	return nil
}
