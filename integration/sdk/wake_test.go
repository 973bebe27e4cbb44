package sdk

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

func TestWakeQueuesAKeyFromAnyProcess(t *testing.T) {
	r := newIdleRig(t)
	r.cluster.Install(t, r.widgets)
	var keys journal
	w, outsider := r.worker(), r.worker()
	r.must(w.Controller("widgets").For(r.widgets.Empty(), noCreates).Complete(&keys))
	r.put(r.widgets, "idle")
	r.put(r.widgets, "own")
	r.run(w)
	r.run(outsider)

	woken := make(chan error)
	go func() { woken <- w.Wake(t.Context(), "widgets", r.key("own")) }()
	r.Start(t)
	r.must(<-woken)
	r.must(outsider.Wake(t.Context(), "widgets", r.key("no-such-object")))
	r.awaitOnly(&keys, "own", "no-such-object")
	r.mustMention(w.Wake(t.Context(), "typo", r.key("own")), `"typo"`, "no such controller")
	r.mustMention(w.Wake(t.Context(), "widgets", client.ObjectKey{Name: strings.Repeat("x", 2000)}), "at most 1024 bytes")
}

func TestWokenKeySurvivesAChangeOfDispatcher(t *testing.T) {
	r := newIdleRig(t)
	r.cluster.Install(t, r.widgets)
	r.StartWatcher(t)
	dispatcher := r.StartDispatcher(t)
	var keys journal
	start := func() (stop func()) {
		w := r.worker()
		r.must(w.Controller("widgets").For(r.widgets.Empty()).Complete(&keys))
		return r.run(w, "widgets")
	}
	start()()
	outsider := r.worker()
	r.run(outsider)
	r.must(outsider.Wake(t.Context(), "widgets", r.key("no-such-object")))
	r.eventually(func() error {
		held, err := r.Bus.LoadHeld(t.Context())
		return errors.Join(err, same(true, slices.ContainsFunc(held.Keys, func(k protocol.KeyRecord) bool { return k.Key.Name == "no-such-object" })))
	})
	dispatcher.Stop()
	r.StartDispatcher(t)
	start()
	r.awaitOnly(&keys, "no-such-object")
}

func TestWakeOnFollowsWhatTheLastReconcileAskedFor(t *testing.T) {
	r := newIdleRig(t)
	r.cluster.Install(t, r.widgets)
	r.Start(t)
	var seen journal
	w := r.worker()
	r.must(w.Controller("widgets").For(r.widgets.Empty()).Lease(steadyLease).
		Complete(onObject(w.Client(), r.widgets, func(ctx context.Context, widget *unstructured.Unstructured) error {
			match := workers.Match{Namespace: r.namespace, Names: []string{field(widget, "spec.follows")}}
			if widget.GetName() == "by-label" {
				match = workers.Match{Labels: labels.SelectorFromSet(labels.Set{"team": "a"})}
			}
			if err := workers.WakeOn(ctx, r.gadgets.Empty(), match); err != nil {
				return err
			}
			gadgets := r.gadgets.EmptyList()
			err := w.Client().List(ctx, gadgets)
			seen.note("%s %v", widget.GetName(), namesIn(gadgets))
			seen.note("%s follows %v", widget.GetName(), match.Names)
			return err
		})))
	r.put(r.widgets, "by-name", "follows", "a")
	r.put(r.widgets, "by-label")
	r.run(w)
	r.await(&seen, "by-name []", "by-label []")
	r.cluster.Install(t, r.gadgets)
	r.put(r.gadgets, "a")
	r.await(&seen, "by-name [a]")
	r.cluster.Apply(t, labelled(r.gadgets.Object(r.namespace, "b", nil), "team", "a"))
	r.await(&seen, "by-label [a b]")

	r.put(r.widgets, "by-name", "follows", "c")
	r.await(&seen, "by-name [a b]", "by-name follows [c]")
	r.awaitStatus("widgets", "idle", func(s protocol.ControllerStatus) bool { return s.Keys == protocol.KeyCounts{} })
	r.delete(r.gadgets.Object(r.namespace, "a", nil))
	r.put(r.gadgets, "b") // loses its label
	r.await(&seen, "by-label [b]")
	r.put(r.gadgets, "c")
	r.await(&seen, "by-name [b c]")
	r.must(same([]int{0, 0}, []int{seen.count("by-name [b]"), seen.count("by-label [b c]")}))
	r.mustMention(workers.WakeOn(t.Context(), r.gadgets.Empty(), workers.Match{}), "context of a reconcile")
}
