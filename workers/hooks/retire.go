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
	"k8s.io/client-go/tools/pager"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/crdbus/crdbus/workers/hooks/internal/api"
	"github.com/crdbus/crdbus/workers/hooks/internal/syncer"
)

// retire releases the finalizers on every kind that the controller no longer has as a parent. It
// goes by the live object, since this replica's copy may be behind.
func (r *runner) retire(ctx context.Context) error {
	var definition *api.Definition
	object, err := r.dynamic.Resource(api.ResourceOf(r.id.Kind).GroupVersionResource()).Get(ctx, r.id.Name, metav1.GetOptions{})
	if err == nil {
		if definition, err = api.Parse(object); err != nil || r.controller == nil {
			return nil // the informer brings the object, and its fault is reported then
		}
	} else if !apierrors.IsNotFound(err) {
		return err
	}
	loadErr := r.records.edit(ctx, r.id, func(stored *controllerRecord) {
		if r.selector.Matches(labels.Set(stored.Labels)) {
			parents := maps.Clone(stored.Parents)
			maps.Copy(parents, r.record.Parents)
			r.record.Parents = parents
		}
	})
	errs := []error{loadErr}
	for _, parent := range r.record.leftBehind(definition) {
		// Forget fails while any replica still runs the controller, and could put a finalizer back.
		_, err := r.cluster.Worker.Forget(ctx, syncer.Name(r.id, parent))
		if err == nil {
			err = r.release(ctx, parent)
		}
		if err == nil {
			delete(r.record.Parents, parent.String())
			err = r.records.edit(ctx, r.id, func(stored *controllerRecord) { delete(stored.Parents, parent.String()) })
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("releasing the finalizers on %s: %w", parent, err))
		}
	}
	return errors.Join(errs...)
}

// release removes the controller's finalizer from every object of a kind.
func (r *runner) release(ctx context.Context, parent api.Resource) error {
	resource, finalizer := parent.GroupVersionResource(), r.id.Finalizer()
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return r.metadata.Resource(resource).List(ctx, options)
	})
	var failure error
	err := pages.EachListItem(ctx, metav1.ListOptions{}, func(item runtime.Object) error {
		listed := item.(*metav1.PartialObjectMetadata)
		if !slices.Contains(listed.Finalizers, finalizer) {
			return nil
		}
		objects := r.dynamic.Resource(resource).Namespace(listed.Namespace)
		object, err := objects.Get(ctx, listed.Name, metav1.GetOptions{})
		if err == nil && controllerutil.RemoveFinalizer(object, finalizer) {
			_, err = objects.Update(ctx, object, metav1.UpdateOptions{})
		}
		if client.IgnoreNotFound(err) != nil {
			failure = err // the others are released all the same
		}
		return nil
	})
	return errors.Join(client.IgnoreNotFound(err), failure)
}
