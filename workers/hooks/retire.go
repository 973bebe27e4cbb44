package hooks

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/pager"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/hooks/internal/api"
	"github.com/crdbus/crdbus/workers/hooks/internal/syncer"
)

// carrier is an object that has the finalizer of a controller which no longer serves its kind.
type carrier struct {
	kind api.Resource // in a version that is served
	types.NamespacedName
	// controllerDeleted is what status gives as the cause. Otherwise the controller has lost the kind.
	controllerDeleted bool
}

// retire forgets each kind that the controller no longer has as a parent, once no object of it has
// the controller's finalizer. Until then status shows what is left. It never removes a finalizer:
// the controller may be about to return, and only its hook or a person can say that clean-up is done.
// definition is nil if the controller has been deleted.
func (r *runner) retire(ctx context.Context, definition *api.Definition) error {
	left := r.record.leftBehind(definition)
	if len(left) > 0 && !slices.ContainsFunc(left, func(parent api.Resource) bool { return !r.stillCarried(ctx, parent, definition == nil) }) {
		return nil
	}
	live, err := r.dynamic.Resource(api.ResourceOf(r.id.Kind).GroupVersionResource()).Get(ctx, r.id.Name, metav1.GetOptions{})
	if client.IgnoreNotFound(err) != nil {
		return err
	}
	if err == nil && (definition == nil || live.GetResourceVersion() != definition.Object.GetResourceVersion()) {
		return nil // this replica's copy is behind, and the informer brings the object
	}
	errs := []error{r.records.edit(ctx, r.id, func(stored *controllerRecord) {
		if r.selector.Matches(labels.Set(stored.Labels)) {
			parents := maps.Clone(stored.Parents)
			maps.Copy(parents, r.record.Parents)
			r.record.Parents = parents
			r.record.Finalizes = r.record.Finalizes || stored.Finalizes
		}
	})}
	for _, parent := range r.record.leftBehind(definition) {
		if err := r.retireKind(ctx, parent, definition == nil); err != nil {
			errs = append(errs, fmt.Errorf("retiring from %s: %w", parent, err))
		}
	}
	return errors.Join(errs...)
}

func (r *runner) retireKind(ctx context.Context, parent api.Resource, deleted bool) error {
	delete(r.carriers, parent.String())
	found, listErr := r.findCarrier(ctx, parent)
	if found == nil {
		if err := r.standIns.remove(ctx, parent); err != nil {
			return err
		}
		if listErr != nil && r.record.Finalizes {
			return listErr // it stays in status, where a person who may list the kind can forget it
		}
		if _, err := r.cluster.Worker.Forget(ctx, syncer.Name(r.id, parent)); err != nil {
			return err // it fails while any replica still runs the controller
		}
		// One of them may have added a finalizer since the first look.
		found, listErr = r.findCarrier(ctx, parent)
	}
	if listErr != nil {
		return listErr
	}
	if found == nil {
		delete(r.record.Parents, parent.String())
		return r.records.edit(ctx, r.id, func(stored *controllerRecord) { delete(stored.Parents, parent.String()) })
	}
	if err := r.standIns.declare(ctx, found.kind, finalizersLeftProblem(r.id, parent, deleted)); err != nil {
		return err
	}
	found.controllerDeleted = deleted
	r.carriers[parent.String()] = *found
	return nil
}

func finalizersLeftProblem(id api.ID, parent api.Resource, deleted bool) workers.Problem {
	cause, undo := "has been deleted", "create it again"
	if !deleted {
		cause, undo = "no longer serves "+parent.String(), "give it that kind again"
	}
	return workers.Problem{
		Effect: workers.ProblemStops, Reason: "FinalizersLeft", Finalizer: id.Finalizer(),
		Message: fmt.Sprintf("the %s %s %s, and objects that carry its finalizer cannot be deleted", id.Kind, id.Name, cause),
		Remedy: fmt.Sprintf("%s, so that its finalize hook runs; or skip their clean-up with `crdbus forget %s --release-finalizers`",
			undo, syncer.Name(id, parent)),
	}
}

// stillCarried spares the list of a whole kind while the object that was found last time is unchanged.
func (r *runner) stillCarried(ctx context.Context, parent api.Resource, deleted bool) bool {
	known, ok := r.carriers[parent.String()]
	if !ok || known.controllerDeleted != deleted {
		return false
	}
	object, err := r.metadata.Resource(known.kind.GroupVersionResource()).Namespace(known.Namespace).Get(ctx, known.Name, metav1.GetOptions{})
	if err != nil {
		return !apierrors.IsNotFound(err) && !apierrors.IsForbidden(err)
	}
	return slices.Contains(object.Finalizers, r.id.Finalizer())
}

// findCarrier returns nil if no object of the kind has the controller's finalizer.
func (r *runner) findCarrier(ctx context.Context, parent api.Resource) (*carrier, error) {
	found, err := r.firstCarrier(ctx, parent)
	if apierrors.IsForbidden(err) && r.kind(ctx, parent).State == workers.KindAbsent {
		return nil, nil // the API server checks rights before it looks for the kind
	}
	if !apierrors.IsNotFound(err) {
		return found, err
	}
	// The kind has gone, or only the recorded version of it has.
	resource := parent.GroupVersionResource()
	groups, err := r.discovery.ServerGroupsWithContext(ctx)
	if err != nil {
		return nil, err
	}
	i := slices.IndexFunc(groups.Groups, func(group metav1.APIGroup) bool { return group.Name == resource.Group })
	if i < 0 {
		return nil, nil
	}
	for _, version := range groups.Groups[i].Versions {
		parent.APIVersion = schema.GroupVersion{Group: resource.Group, Version: version.Version}.String()
		if found, err := r.firstCarrier(ctx, parent); !apierrors.IsNotFound(err) {
			return found, err
		}
	}
	return nil, nil
}

var errFound = errors.New("found")

func (r *runner) firstCarrier(ctx context.Context, kind api.Resource) (found *carrier, err error) {
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return r.metadata.Resource(kind.GroupVersionResource()).List(ctx, options)
	})
	err = pages.EachListItem(ctx, metav1.ListOptions{}, func(item runtime.Object) error {
		object := item.(*metav1.PartialObjectMetadata)
		if !slices.Contains(object.Finalizers, r.id.Finalizer()) {
			return nil
		}
		found = &carrier{kind: kind, NamespacedName: client.ObjectKeyFromObject(object)}
		return errFound
	})
	if found != nil {
		return found, nil
	}
	return nil, err
}
