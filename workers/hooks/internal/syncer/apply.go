package syncer

import (
	"context"
	"reflect"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/rand"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/workers/hooks/internal/api"
	"github.com/crdbus/crdbus/workers/hooks/internal/merge"
)

var dryRunAll = []string{metav1.DryRunAll}

// create writes a new child by the process's apply strategy.
func (p *pass) create(ctx context.Context, desired map[string]any, dryRun []string) (*unstructured.Unstructured, error) {
	if p.ServerSideApply {
		return p.apply(ctx, p.owned(merge.Intent(desired)), dryRun)
	}
	return p.send(ctx, p.owned(merge.Object(nil, desired)), func(o client.Object) error {
		return p.client.Create(ctx, o, &client.CreateOptions{DryRun: dryRun})
	})
}

// change updates a child in place by the process's apply strategy.
func (p *pass) change(ctx context.Context, c *child, live *unstructured.Unstructured, dryRun []string) (*unstructured.Unstructured, error) {
	if !p.ServerSideApply {
		return p.send(ctx, p.owned(merge.Object(live.Object, c.desired.Object)), func(o client.Object) error {
			return p.client.Update(ctx, o, &client.UpdateOptions{DryRun: dryRun})
		})
	}
	if dryRun == nil && hasLastApplied(live) {
		removal := merge.Encode(map[string]any{"metadata": map[string]any{"annotations": map[string]any{api.LastAppliedAnnotation: nil}}})
		_, err := p.send(ctx, live.DeepCopy(), func(o client.Object) error {
			return p.client.Patch(ctx, o, client.RawPatch(types.MergePatchType, removal))
		})
		if err != nil {
			return nil, err
		}
	}
	return p.apply(ctx, p.owned(merge.Intent(c.desired.Object)), dryRun)
}

func (p *pass) apply(ctx context.Context, object *unstructured.Unstructured, dryRun []string) (*unstructured.Unstructured, error) {
	return p.send(ctx, object, func(o client.Object) error {
		options := &client.PatchOptions{DryRun: dryRun, FieldManager: p.FieldManager}
		return p.client.Patch(ctx, o, client.RawPatch(types.ApplyPatchType, merge.Encode(object.Object)), client.ForceOwnership, options)
	})
}

func hasLastApplied(object *unstructured.Unstructured) bool {
	_, has := object.GetAnnotations()[api.LastAppliedAnnotation]
	return has
}

// stored notes that written, which may be nil, is what the server makes of the desired child.
func (p *pass) stored(c *child, written *unstructured.Unstructured) {
	c.written = written != nil
	if method := c.kind.strategy.Method; written == nil || !method.Updates() && !method.Recreates() {
		return
	}
	if state, identical := p.stateOf(c, written); !identical {
		p.settled.Put(topic{written.GetUID(), "child"}, state, 0)
	}
}

// stateOf digests how an object departs from the desired child, unless it plainly does not.
func (p *pass) stateOf(c *child, object *unstructured.Unstructured) (state digest, identical bool) {
	differences := merge.Differences(object.Object, c.desired.Object)
	if !p.ServerSideApply && len(differences) == 0 {
		return state, true
	}
	// With no last-applied annotation, only the fields we manage show what is no longer desired.
	var managed *metav1.FieldsV1
	for _, entry := range object.GetManagedFields() {
		if entry.Manager == p.FieldManager && entry.Operation == metav1.ManagedFieldsOperationApply {
			managed = entry.FieldsV1
		}
	}
	return digestOf(c.kind.Generation, merge.Intent(c.desired.Object), differences, managed), false
}

// isOutdated reports whether writing or recreating the child would change what is stored.
func (p *pass) isOutdated(ctx context.Context, c *child, live *unstructured.Unstructured) (bool, error) {
	if c.outdated == nil {
		outdated, err := p.compare(ctx, c, live)
		if err != nil {
			return false, err
		}
		c.outdated = &outdated
	}
	return *c.outdated, nil
}

func (p *pass) compare(ctx context.Context, c *child, live *unstructured.Unstructured) (outdated bool, err error) {
	method := c.kind.strategy.Method
	if p.ServerSideApply && method.Updates() && hasLastApplied(live) || !p.ServerSideApply && !merge.Recorded(live.Object, c.desired.Object) {
		return true, nil
	}
	state, identical := p.stateOf(c, live)
	if identical {
		return false, nil
	}
	about := topic{live.GetUID(), "child"}
	known, seen := p.settled.Get(about)
	if known == state {
		return false, nil
	}
	if seen && method == api.InPlace {
		return true, nil // at worst the write changes nothing, and costs what a dry run would
	}
	// A rollout may hold an outdated child back for long.
	held := topic{live.GetUID(), "outdated"}
	if p.isSettled(held, state) {
		return true, nil
	}
	if outdated, err = p.probe(ctx, c, live, state); outdated {
		about = held
	}
	if err == nil {
		p.settled.Put(about, state, 0)
	}
	return outdated, err
}

// probe asks the server, by dry runs, whether the differences between a child and what is desired
// are real, or only the server's own way of storing it.
func (p *pass) probe(ctx context.Context, c *child, live *unstructured.Unstructured, state digest) (outdated bool, err error) {
	recreates := c.kind.strategy.Method.Recreates()
	updated, updateErr := p.change(ctx, c, live, dryRunAll)
	switch {
	case updateErr == nil && reflect.DeepEqual(merge.Intent(updated.Object), merge.Intent(live.Object)):
		return false, nil
	case updateErr == nil && !recreates:
		return true, nil
	case updateErr != nil && !apierrors.IsInvalid(updateErr) && !apierrors.IsForbidden(updateErr) && !apierrors.IsBadRequest(updateErr):
		return false, updateErr
	}
	// Admission adds things at creation that no update may remove, such as a Pod's tolerations,
	// so see what a new object would look like.
	twin := c.desired.DeepCopy()
	twin.SetName("dry-run-" + rand.String(10))
	created, createErr := p.create(ctx, twin.Object, dryRunAll)
	switch {
	case createErr == nil:
		created.SetName(c.id.Name)
		fresh, _ := p.stateOf(c, created)
		return fresh != state, nil
	case updateErr == nil || !recreates:
		return true, nil
	case !apierrors.IsInvalid(updateErr):
		return false, updateErr
	default:
		// The differences are in immutable fields, which nobody can have edited. So they are real
		// only if the desire has changed, and dynamic-apply has found that it has not.
		return p.ServerSideApply, nil
	}
}
