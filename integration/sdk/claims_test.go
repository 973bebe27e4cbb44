package sdk

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"

	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/controllerstatus"
	"github.com/crdbus/crdbus/internal/install"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

// The dispatcher routes a For without predicates itself, and leaves the others to workers.
func withAndWithoutPredicates(t *testing.T, test func(t *testing.T, predicates ...predicate.Predicate)) {
	t.Parallel()
	t.Run("plain", func(t *testing.T) { test(t) })
	t.Run("with a predicate", func(t *testing.T) { test(t, predicate.GenerationChangedPredicate{}) })
}

// claim runs a worker whose controller claims the widgets of one class.
func (r *rig) claim(name, class string) (*workers.Worker, *journal, func()) {
	r.t.Helper()
	w, keys := r.worker(), &journal{}
	r.must(w.Controller(name).For(r.widgets.Empty()).Claims("spec.class", class).Complete(keys))
	return w, keys, r.run(w)
}

func TestClaimantsGetOnlyTheirOwnAndOthersGetAll(t *testing.T) {
	withAndWithoutPredicates(t, func(t *testing.T, predicates ...predicate.Predicate) {
		r := newRig(t)
		r.put(r.widgets, "old-a", "class", "a")
		keys := map[string]*journal{}
		for name, values := range map[string][]string{"a": {"a"}, "b": {"b", ""}, "all": nil, "all-too": nil} {
			w := r.worker()
			b := w.Controller(name).For(r.widgets.Empty(), predicates...).
				Owns(r.gadgets.Empty()).Watches(r.gadgets.Empty(), handler.EnqueueRequestsFromMapFunc(toTarget))
			if keys[name] = (&journal{}); values != nil {
				b.Claims("spec.class", values...)
			}
			r.must(b.Complete(keys[name]))
			r.run(w, name)
		}
		a, b := r.put(r.widgets, "new-a", "class", "a"), r.put(r.widgets, "new-b", "class", "b")
		r.put(r.widgets, "unset")
		r.put(r.widgets, "nobody", "class", "c")
		r.await(keys["a"], "new-a")
		r.await(keys["b"], "new-b")

		ranA, ranB := keys["a"].count("new-a"), keys["b"].count("new-b")
		r.cluster.Apply(t, ownedBy(a, r.gadgets.Object(r.namespace, "child", specOf("target", b.GetName()))))
		r.awaitCount(keys["a"], "new-a", ranA+1)
		r.awaitCount(keys["b"], "new-b", ranB+1)
		r.delete(b)
		r.awaitCount(keys["b"], "new-b", ranB+2)
		r.awaitOnly(keys["a"], "old-a", "new-a")
		r.awaitOnly(keys["b"], "new-b", "unset")
		r.awaitOnly(keys["all"], "old-a", "new-a", "new-b", "unset", "nobody")
		r.awaitOnly(keys["all-too"], "old-a", "new-a", "new-b", "unset", "nobody")
	})
}

// The claim is on a label, whose changes the generation predicate would hide.
func TestChangedValueWakesBothClaimantsNeverAtOnce(t *testing.T) {
	withAndWithoutPredicates(t, func(t *testing.T, predicates ...predicate.Predicate) {
		r := newRig(t)
		const label = "example.com/class"
		var running atomic.Int64
		var seen journal
		for _, name := range []string{"a", "b"} {
			w := r.worker()
			r.must(w.Controller(name).For(r.widgets.Empty(), predicates...).Claims(`metadata.labels.example\.com/class`, name).Lease(steadyLease).
				Complete(onObject(w.Client(), r.widgets, func(_ context.Context, widget *unstructured.Unstructured) error {
					if running.Add(1) > 1 {
						t.Error("both claimants reconcile the object at once")
					}
					defer running.Add(-1)
					seen.note("%s saw %s", name, widget.GetLabels()["step"])
					time.Sleep(100 * time.Millisecond) // the work
					return nil
				})))
			r.run(w, name)
		}
		for step, class := range []string{"a", "b", "a", "b", "a"} {
			widget := r.widgets.Object(r.namespace, "one", nil)
			widget.SetLabels(map[string]string{label: class, "step": fmt.Sprint(step)})
			r.cluster.Apply(t, widget)
			if r.await(&seen, fmt.Sprint("a saw ", step)); step > 0 {
				r.await(&seen, fmt.Sprint("b saw ", step))
			}
		}
	})
}

// finalizing runs a claimant that keeps a finalizer of its own on the widgets of its class.
func (r *rig) finalizing(class string, seen *journal, declares bool, predicates []predicate.Predicate) (stop func()) {
	r.t.Helper()
	w, finalizer := r.worker(), "example.com/"+class
	b := w.Controller(class).For(r.widgets.Empty(), predicates...).Claims("spec.class", class)
	if declares {
		b.Finalizers(finalizer)
	}
	r.must(b.Complete(onObject(w.Client(), r.widgets, func(ctx context.Context, widget *unstructured.Unstructured) error {
		seen.note("%s saw %s", class, widget.GetName())
		change := controllerutil.RemoveFinalizer
		if field(widget, "spec.class") == class {
			change = controllerutil.AddFinalizer
		}
		if change(widget, finalizer) {
			return w.Client().Update(ctx, widget)
		}
		return nil
	})))
	return r.run(w)
}

// changeClaimsDuringOutage moves widgets away from a claimant while nothing runs. It calls beforeStop
// once that claimant has put its finalizer on them, and lets outage do its worst to the bus.
func (r *rig) changeClaimsDuringOutage(predicates []predicate.Predicate, beforeStop func(), outage func(testbed.T)) {
	t := r.t
	r.cluster.Install(t, r.widgets)
	var seen journal
	start := func() []func() {
		return []func(){
			r.finalizing("a", &seen, false, predicates), r.finalizing("b", &seen, false, predicates),
			r.StartDispatcher(t).Stop, r.StartWatcher(t).Stop,
		}
	}
	stops := start()
	moved, orphaned := r.put(r.widgets, "moved", "class", "a"), r.put(r.widgets, "orphaned", "class", "a")
	for _, widget := range []*unstructured.Unstructured{moved, orphaned, r.put(r.widgets, "stays", "class", "a")} {
		r.awaitField(widget, "metadata.finalizers", "[example.com/a]")
	}
	beforeStop()
	for _, stop := range stops {
		stop()
	}
	r.cluster.Patch(t, moved, `{"spec":{"class":"b"}}`)
	r.cluster.Patch(t, orphaned, `{"spec":{"class":"nobody"}}`)
	outage(t)
	start()
	r.awaitField(moved, "metadata.finalizers", "[example.com/b]")
	r.awaitField(orphaned, "metadata.finalizers", "")
	r.awaitOnly(&seen, "a saw moved", "a saw orphaned", "a saw stays", "b saw moved")
}

func TestValueChangedDuringAnOutageWakesTheClaimantWithAFinalizer(t *testing.T) {
	withAndWithoutPredicates(t, func(t *testing.T, predicates ...predicate.Predicate) {
		r := newIdleRig(t)
		r.changeClaimsDuringOutage(predicates, func() {}, r.NATS.Restart)
	})
}

// The status objects keep the finalizers' names, so this test needs a cluster with crdbus installed.
func TestValueChangedWhileTheBusIsWipedWakesTheClaimantWithAFinalizer(t *testing.T) {
	t.Parallel()
	r := idleRigOn(t, testbed.NewCluster(t, devcluster.Options{}))
	_, err := install.Run(t.Context(), install.Options{Config: r.Config, Namespace: r.Namespace})
	r.must(err)
	r.changeClaimsDuringOutage(nil, func() {
		r.eventually(func() error {
			objects, err := controllerstatus.List(t.Context(), r.cluster.Dynamic)
			r.must(err)
			return same(true, slices.ContainsFunc(objects, func(o *controllerstatus.Object) bool { return len(o.Status.Finalizers) > 0 }))
		})
	}, r.NATS.Wipe)
}

func TestDeclaredFinalizerFindsObjectsFromBeforeTheMove(t *testing.T) {
	r := newRig(t)
	widget := r.widgets.Object(r.namespace, "one", specOf("class", "b"))
	widget.SetFinalizers([]string{"example.com/a"})
	r.cluster.Apply(t, widget)
	r.finalizing("a", &journal{}, true, nil)
	r.awaitField(widget, "metadata.finalizers", "")
}

func TestValueChangedWhileTheWatcherIsDownWakesBothClaimants(t *testing.T) {
	r := newIdleRig(t)
	r.cluster.Install(t, r.widgets)
	r.StartDispatcher(t)
	watcher := r.StartWatcher(t)
	var seen journal
	w := r.worker()
	for _, class := range []string{"a", "b"} {
		r.must(w.Controller(class).For(r.widgets.Empty()).Claims("spec.class", class).
			Complete(onObject(w.Client(), r.widgets, func(_ context.Context, widget *unstructured.Unstructured) error {
				seen.note("%s saw class %s", class, field(widget, "spec.class"))
				return nil
			})))
	}
	r.put(r.widgets, "one", "class", "a")
	r.run(w, "a", "b")
	r.await(&seen, "a saw class a")
	watcher.Stop()
	r.put(r.widgets, "one", "class", "b")
	r.StartWatcher(t)
	r.awaitOnly(&seen, "a saw class a", "a saw class b", "b saw class b")
}

func TestUnclaimedObjectIsReportedAndRunsWhenItsClaimantArrives(t *testing.T) {
	r := newRig(t)
	_, a, _ := r.claim("a", "a")
	r.put(r.widgets, "mine", "class", "a")
	r.put(r.widgets, "waiting", "class", "b")
	r.awaitStatus("a", "reporting the object", func(s protocol.ControllerStatus) bool {
		return s.Keys.Unclaimed == 1 && slices.Equal(s.UnclaimedValues, []string{"b"})
	})
	_, b, _ := r.claim("b", "b")
	r.awaitOnly(b, "waiting")
	r.awaitOnly(a, "mine")
	r.awaitStatus("a", "reporting none", func(s protocol.ControllerStatus) bool { return s.Keys.Unclaimed == 0 })
}

func TestOverlappingClaimIsRefusedUntilTheOlderIsForgotten(t *testing.T) {
	r := newRig(t)
	_, older, stopOlder := r.claim("older", "a")
	r.put(r.widgets, "one", "class", "a")
	r.await(older, "one")
	w, newer, _ := r.claim("newer", "a")
	r.awaitStatus("newer", "refused", func(s protocol.ControllerStatus) bool { return s.State == protocol.ControllerRefused })
	r.eventually(func() error { return mentions(w.Ready(t.Context()), "older", "newer", `spec.class="a"`) })
	r.put(r.widgets, "two", "class", "a")
	r.await(older, "two")
	r.awaitOnly(newer)

	stopOlder()
	_, err := w.Forget(t.Context(), "older")
	r.must(err)
	r.awaitOnly(newer, "one", "two")
	r.eventually(func() error { return w.Ready(t.Context()) })
	r.mustMention(w.Controller("same-worker").For(r.widgets.Empty()).Claims("spec.class", "b", "a").Complete(&journal{}), "newer", "same-worker")
}
