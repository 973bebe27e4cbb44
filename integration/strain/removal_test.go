package strain_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"

	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
)

// The dispatcher hears nothing of the deletions until their kind has gone, and its watch has ended.
func TestDeletionsThatGoWithTheirCRDAreNotLost(t *testing.T) {
	t.Parallel()
	outages := map[string]outage{
		"a lone dispatcher stops": outages["a lone dispatcher stops"],
		"NATS restarts":           outages["NATS restarts"],
		"the watcher pauses beside a standby": func(f *fixture) func(func()) {
			leader := f.SpawnWatcher(f.t)
			f.StartDispatcher(f.t)
			return func(meanwhile func()) {
				testbed.Eventually(f.t, isReady(f.t, f.StartWatcher(f.t)))
				leader.Pause()
				meanwhile()
			}
		},
	}
	for name, outage := range outages {
		for _, routed := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s, routed %v", name, routed), func(t *testing.T) {
				f := newFixture(t, 2)
				cause := outage(f)
				f.runOperator(operator{Routed: routed})
				f.awaitIdle(2)
				f.awaitCheckpoint(0)

				cause(func() { f.cluster.Uninstall(t, f.widgets) })

				f.awaitDeletions(numbered(0), numbered(1))
				f.awaitStatus(func(c protocol.ControllerStatus) bool { return c.Keys == protocol.KeyCounts{} })
			})
		}
	}
}

// The dispatcher has heard of the deletions and of the kind's end, but no worker has routed them yet.
func TestDeletionsThatAreStillToBeRoutedOutlastTheirCRDAndALeader(t *testing.T) {
	t.Parallel()
	for _, role := range electedRoles {
		t.Run(role, func(t *testing.T) {
			f := newFixture(t, 2)
			watcher, dispatcher := f.StartWatcher(t), f.StartDispatcher(t)
			replaced := make(chan struct{})
			var deletions atomic.Int32
			heldUp := predicate.Funcs{DeleteFunc: func(event.DeleteEvent) bool {
				deletions.Add(1)
				select {
				case <-replaced:
				case <-t.Context().Done():
				}
				return true
			}}
			o, w, witness := f.complete(operator{}), f.NewWorker(t), testbed.NewCRD("Witness")
			testbed.Must(t, w.Controller(controllerName).For(f.widgets.Empty(), heldUp).Reads(witness.Empty()).
				Complete(reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
					return reconcile.Result{}, o.reconcile(ctx, w.Client(), request.NamespacedName)
				})))
			f.RunWorker(t, w)
			f.awaitIdle(2)
			f.awaitCheckpoint(0)
			testbed.Eventually(t, isReady(t, f.StartWatcher(t)))
			// The task that is held up has only this deletion, so the other waits for a later task.
			testbed.Must(t, f.cluster.Client.Delete(t.Context(), f.widgets.Object(f.namespace, numbered(0), nil)))
			testbed.Eventually(t, func() error { return wantCount("deletions being routed", int(deletions.Load()), 1) })
			f.cluster.Uninstall(t, f.widgets)
			f.awaitStatus(func(c protocol.ControllerStatus) bool { return c.Kinds[0].State == protocol.Absent })

			if role == "watcher" {
				watcher.Stop()
			} else {
				dispatcher.Stop()
				f.StartDispatcher(t)
			}
			// Only the new leader can bring word of this kind.
			f.cluster.Install(t, witness)
			f.awaitStatus(func(c protocol.ControllerStatus) bool { return c.Kinds[1].State == protocol.Established })
			close(replaced)

			f.awaitDeletions(numbered(0), numbered(1))
			f.awaitStatus(func(c protocol.ControllerStatus) bool { return c.Keys == protocol.KeyCounts{} })
		})
	}
}
