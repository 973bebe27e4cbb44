package sdk

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/dynamicinformer"
	"k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/predicate"

	"github.com/crdbus/crdbus/integration/testbed"
)

// The watcher's watches lag, and no event wakes a key, so a stale read would stay the last one.
func TestAReconcileSeesWhatWasWrittenBeforeWake(t *testing.T) {
	r := newIdleRig(t)
	r.cluster.Install(t, r.widgets, r.gadgets)
	r.behindProxy().DelayWatches(r.group, 150*time.Millisecond)
	r.StartDispatcher(t)

	var seen journal
	names := []string{"a", "b", "c"} // Keys that are granted together are read ahead in one request.
	w := r.worker()
	c := w.Client()
	never := predicate.NewPredicateFuncs(func(client.Object) bool { return false })
	r.must(w.Controller("widgets").For(r.widgets.Empty(), never).Reads(r.gadgets.Empty()).Concurrency(len(names)).Lease(steadyLease).
		Complete(act(func(ctx context.Context, key client.ObjectKey) error {
			widget, gadget, gadgets := r.widgets.Empty(), r.gadgets.Empty(), r.gadgets.EmptyList()
			err := errors.Join(client.IgnoreNotFound(c.Get(ctx, key, widget)), client.IgnoreNotFound(c.Get(ctx, key, gadget)),
				c.List(ctx, gadgets, client.MatchingFields{"metadata.name": key.Name}))
			listed := ""
			if len(gadgets.Items) > 0 {
				listed = field(&gadgets.Items[0], "spec.step")
			}
			seen.note("%s: widget %q, gadget %q, listed %q", key.Name, field(widget, "spec.step"), field(gadget, "spec.step"), listed)
			return err
		})))
	r.run(w, "widgets")

	informers := dynamicinformer.NewDynamicSharedInformerFactory(dynamic.NewForConfigOrDie(r.cluster.Config), 0)
	wake := func(object any) {
		key, _ := cache.DeletionHandlingObjectToName(object)
		if err := w.Wake(t.Context(), "widgets", key.AsNamespacedName()); err != nil && t.Context().Err() == nil {
			t.Error(err)
		}
	}
	for _, kind := range []testbed.CRD{r.widgets, r.gadgets} {
		_, err := informers.ForResource(kind.GVR()).Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{
			AddFunc: wake, DeleteFunc: wake, UpdateFunc: func(_, object any) { wake(object) },
		})
		r.must(err)
	}
	informers.Start(t.Context().Done())
	t.Cleanup(informers.Shutdown)
	informers.WaitForCacheSync(t.Context().Done())

	step := func(write func(name string), widget, gadget string) {
		t.Helper()
		for _, name := range names {
			write(name)
		}
		for _, name := range names {
			r.await(&seen, fmt.Sprintf("%s: widget %q, gadget %q, listed %q", name, widget, gadget, gadget))
		}
	}
	step(func(name string) { r.put(r.widgets, name, "step", "1") }, "1", "")
	step(func(name string) { r.put(r.gadgets, name, "step", "1") }, "1", "1")
	step(func(name string) { r.put(r.widgets, name, "step", "2") }, "2", "1")
	// The second and third edits wake keys that are still running for the first.
	step(func(name string) {
		for _, value := range []string{"2", "3", "4"} {
			r.put(r.gadgets, name, "step", value)
		}
	}, "2", "4")
	step(func(name string) { r.delete(r.gadgets.Object(r.namespace, name, nil)) }, "2", "")
	step(func(name string) { r.delete(r.widgets.Object(r.namespace, name, nil)) }, "", "")
}
