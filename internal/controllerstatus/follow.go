package controllerstatus

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v4"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/crdbus/crdbus/internal/retry"
)

// sighting is what the informer has learned of one object.
type sighting struct {
	object  *unstructured.Unstructured
	deleted bool
}

// newInformer follows the bus's objects, and hands each change to sightings.
func (w *Writer) newInformer(ctx context.Context, sightings chan<- sighting) cache.Controller {
	ours := busLabel + "=" + hash(w.lease)
	hand := func(object any, deleted bool) {
		if tombstone, ok := object.(cache.DeletedFinalStateUnknown); ok {
			// Its version is not that of the deletion, and must not be compared with a later write's.
			last := tombstone.Obj.(*unstructured.Unstructured).DeepCopy()
			last.SetResourceVersion("")
			object = last
		}
		select {
		case sightings <- sighting{object.(*unstructured.Unstructured), deleted}:
		case <-ctx.Done():
		}
	}
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ObjectType: &unstructured.Unstructured{},
		ListerWatcher: &cache.ListWatch{
			ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
				options.LabelSelector, options.ResourceVersion = ours, "" // an old copy could lack a finalizer's name
				list, err := onceAllowed(ctx, w, func() (runtime.Object, error) {
					ctx, cancel := context.WithTimeout(ctx, requestTimeout)
					defer cancel()
					return w.client.List(ctx, options)
				})
				if err != nil && ctx.Err() == nil {
					w.fail(err)
				}
				return list, err
			},
			WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
				options.LabelSelector = ours
				return onceAllowed(ctx, w, func() (watch.Interface, error) { return w.client.Watch(ctx, options) })
			},
		},
		Handler: cache.ResourceEventHandlerFuncs{
			AddFunc:    func(object any) { hand(object, false) },
			UpdateFunc: func(_, object any) { hand(object, false) },
			DeleteFunc: func(object any) { hand(object, true) },
		},
	})
	return informer
}

// onceAllowed repeats a request while the CRD or a right is missing, and has the Lease say so. The
// informer would only log that, and would take up to a minute to notice the remedy.
func onceAllowed[T any](ctx context.Context, w *Writer, request func() (T, error)) (T, error) {
	defer w.refused.Store(false)
	return backoff.RetryWithData(func() (T, error) {
		answer, err := request()
		if !apierrors.IsNotFound(err) && !apierrors.IsForbidden(err) {
			return answer, backoff.Permanent(err)
		}
		w.refused.Store(true)
		w.fail(err)
		return answer, err
	}, retry.Until(ctx, passInterval, 5*time.Second))
}
