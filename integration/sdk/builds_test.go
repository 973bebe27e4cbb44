package sdk

import (
	"context"
	"slices"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/predicate"

	"github.com/crdbus/crdbus/workers"
)

// build runs one build of the controller "widgets". It notes every key that it gets, keeps a finalizer on
// the widgets of its classes, and takes it off any other, as the manual tells a claimant to.
func (r *rig) build(predicates []predicate.Predicate, classes ...string) (_ *workers.Worker, keys *journal, stop func()) {
	r.t.Helper()
	const finalizer = "example.com/widgets"
	w, keys := r.worker(), &journal{}
	finalize := onObject(w.Client(), r.widgets, func(ctx context.Context, widget *unstructured.Unstructured) error {
		change := controllerutil.RemoveFinalizer
		for _, class := range classes {
			if field(widget, "spec.class") == class && widget.GetDeletionTimestamp() == nil {
				change = controllerutil.AddFinalizer
			}
		}
		if change(widget, finalizer) {
			return w.Client().Update(ctx, widget)
		}
		return nil
	})
	r.must(w.Controller("widgets").For(r.widgets.Empty(), predicates...).Owns(r.gadgets.Empty()).
		Claims("spec.class", classes...).Finalizers(finalizer).Lease(steadyLease).
		Complete(act(func(ctx context.Context, key client.ObjectKey) error {
			keys.note("%s", key.Name)
			_, err := finalize.Reconcile(ctx, requestFor(key.Namespace, key.Name)[0])
			return err
		})))
	return w, keys, r.run(w, "widgets")
}

func TestAKeyGoesOnlyToABuildThatClaimsIt(t *testing.T) {
	withAndWithoutPredicates(t, func(t *testing.T, predicates ...predicate.Predicate) {
		r := newRig(t)
		const finalized = "[example.com/widgets]"
		oldWorker, oldKeys, _ := r.build(predicates, "a")
		r.put(r.widgets, "shared", "class", "a")
		r.await(oldKeys, "shared")
		_, newKeys, stopNew := r.build(predicates, "a", "b")
		r.awaitWorkers("widgets", 2)

		widgets := map[string]*unstructured.Unstructured{}
		for _, name := range []string{"edited", "owner", "woken", "deleted"} {
			widgets[name] = r.put(r.widgets, name, "class", "b")
		}
		for _, widget := range widgets {
			r.awaitField(widget, "metadata.finalizers", finalized)
		}
		for name, wake := range map[string]func(){
			"edited":  func() { r.cluster.Patch(t, widgets["edited"], `{"spec":{"colour":"red"}}`) },
			"owner":   func() { r.cluster.Apply(t, ownedBy(widgets["owner"], r.gadgets.Object(r.namespace, "child", nil))) },
			"woken":   func() { r.must(oldWorker.Wake(t.Context(), "widgets", r.key("woken"))) },
			"deleted": func() { r.delete(widgets["deleted"]) },
		} {
			ran := newKeys.count(name)
			wake()
			r.awaitCount(newKeys, name, ran+1)
		}
		r.eventually(func() error {
			err := r.cluster.Client.Get(t.Context(), r.key("deleted"), r.widgets.Empty())
			return mentions(err, "not found")
		})
		r.awaitOnly(oldKeys, "shared")

		// After a rollback nobody claims them, so the old build takes the controller's finalizer off.
		stopNew()
		for _, name := range []string{"edited", "owner", "woken"} {
			r.awaitField(widgets[name], "metadata.finalizers", "")
		}
		// The last event of the deleted widget may be routed only now, and then goes to the old build too.
		r.await(oldKeys, "edited", "owner", "woken")
		r.must(same([]string{"edited", "owner", "shared", "woken"}, slices.DeleteFunc(oldKeys.distinct(), func(key string) bool { return key == "deleted" })))
	})
}
