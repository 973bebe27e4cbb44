package run_test

import (
	"context"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/predicate"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/run"
	"github.com/crdbus/crdbus/workers/internal/scope"
)

// A routing task is given changes that are later than its grant. A map function that listed an older
// state would miss a key whose reconcile has already read what the change replaces.
func TestAHandlerReadsNothingOlderThanItsEvent(t *testing.T) {
	for _, scan := range []bool{false, true} {
		inWorld(t, scope.Scope{}, func(w *world) {
			listNames := func(ctx context.Context) (names []string) {
				var list corev1.ConfigMapList
				if err := w.client.Kubernetes().List(ctx, &list); err != nil {
					t.Error(err)
				}
				for _, item := range list.Items {
					names = append(names, item.Name)
				}
				return names
			}
			w.addHandler(func(ctx context.Context, _ event.CreateEvent, q queue) {
				for _, name := range listNames(ctx) {
					q.Add(requestFor(name))
				}
			})
			w.with(func(s *script) {
				s.listed, s.page, s.changes = []string{object("early")}, []string{object("x")}, []string{"", object("x")}
				s.eventsTake = 10 * time.Millisecond
			})
			w.send(protocol.Task{Route: &protocol.RoutingTask{Digest: "build", Source: 1, Kind: pods, Scan: scan}})

			// While the task waits for its events, other readers fill the cache and confirm it.
			time.Sleep(time.Millisecond)
			for range 3 {
				listNames(w.ctx)
			}
			w.with(func(s *script) { s.listed = append(s.listed, object("late")) })
			time.Sleep(time.Second)
			w.equal("the keys", "early late", woken(w.takeReports()[0]))
		})
	}
}

// The worker keeps an update's new object, to be the next one's old.
func TestChangingAnEventsObjectChangesNoLaterEvent(t *testing.T) {
	inWorld(t, scope.Scope{}, func(w *world) {
		var seen []string
		source := sourceOf(protocol.For, configMaps)
		source.Predicates = []predicate.Predicate{predicate.Funcs{UpdateFunc: func(e event.UpdateEvent) bool {
			was, is := e.ObjectOld.GetLabels(), e.ObjectNew.GetLabels()
			seen = append(seen, was["step"]+">"+is["step"])
			was["step"], is["step"] = "spoiled", "spoiled"
			return false
		}}}
		w.add(run.Definition{Sources: []run.Source{source}})
		w.route(configMaps, "x step=1 > x step=2", "x step=2 > x step=3")
		w.route(configMaps, "x step=3 > x step=4")
		w.route(configMaps, "x step=5 > x step=6") // Another replica has routed the change before this one.
		w.equal("the updates", []string{"1>2", "2>3", "3>4", "5>6"}, seen)
	})
}
