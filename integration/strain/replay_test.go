package strain_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

// awaitCheckpoint waits until the controller's checkpoint has its positions, and lists this many keys.
// A kind that keys follow has a position only once it is watched, and its followers have run again.
func (f *fixture) awaitCheckpoint(owed int, followed ...testbed.CRD) {
	f.t.Helper()
	testbed.Eventually(f.t, func() error {
		stored, err := f.Bus.LoadCheckpoints(f.t.Context())
		if err != nil || len(stored.Checkpoints) != 1 {
			return fmt.Errorf("there are %d checkpoints: %w", len(stored.Checkpoints), err)
		}
		checkpoint := stored.Checkpoints[0]
		unsettled := slices.ContainsFunc(checkpoint.Sources, func(p protocol.SourcePosition) bool { return p.Version == 0 || p.Resync }) ||
			slices.ContainsFunc(checkpoint.Followed, func(p protocol.KindPosition) bool { return p.Version == 0 })
		if unsettled || len(checkpoint.Sources) == 0 || len(checkpoint.Followed) != len(followed) || len(checkpoint.Owed) != owed {
			return fmt.Errorf("the checkpoint has %d keys, and %s", len(checkpoint.Owed), protocol.Encode(checkpoint))
		}
		return nil
	})
}

func (f *fixture) awaitDeletions(names ...string) {
	f.t.Helper()
	testbed.Eventually(f.t, func() error {
		ran := f.entries(func(e entry) bool { return e.Gone && e.Ended })
		for _, name := range names {
			if !slices.ContainsFunc(ran, func(e entry) bool { return e.Name == name }) {
				return fmt.Errorf("the deletion of %s has not been reconciled", name)
			}
		}
		return nil
	})
}

// onlyRan fails the test if any other key has started since the journal had this many starts.
func (f *fixture) onlyRan(since int, names ...string) {
	f.t.Helper()
	others := slices.DeleteFunc(f.starts()[since:], func(e entry) bool { return slices.Contains(names, e.Name) })
	if len(others) > 0 {
		f.t.Fatalf("%d reconciles were needless, such as %+v", len(others), others[0])
	}
}

// outage starts a watcher and a dispatcher. The function that it gives causes the outage, and calls
// meanwhile in the midst of it.
type outage func(f *fixture) func(meanwhile func())

var outages = map[string]outage{
	"the dispatcher is killed beside a standby": func(f *fixture) func(func()) {
		f.StartWatcher(f.t)
		leader := f.SpawnDispatcher(f.t)
		return func(meanwhile func()) {
			testbed.Eventually(f.t, isReady(f.t, f.StartDispatcher(f.t)))
			leader.Kill()
			meanwhile()
		}
	},
	"a lone dispatcher stops": func(f *fixture) func(func()) {
		f.StartWatcher(f.t)
		leader := f.StartDispatcher(f.t)
		return func(meanwhile func()) {
			leader.Stop()
			meanwhile()
			f.StartDispatcher(f.t)
		}
	},
	"the watcher is killed beside a standby": func(f *fixture) func(func()) {
		leader := f.SpawnWatcher(f.t)
		f.StartDispatcher(f.t)
		return func(meanwhile func()) {
			testbed.Eventually(f.t, isReady(f.t, f.StartWatcher(f.t)))
			leader.Kill()
			meanwhile()
		}
	},
	"a lone watcher is killed": func(f *fixture) func(func()) {
		leader := f.SpawnWatcher(f.t)
		f.StartDispatcher(f.t)
		return func(meanwhile func()) {
			leader.Kill()
			meanwhile()
			f.StartWatcher(f.t)
		}
	},
	"both stop": func(f *fixture) func(func()) {
		watcher, dispatcher := f.StartWatcher(f.t), f.StartDispatcher(f.t)
		return func(meanwhile func()) {
			dispatcher.Stop()
			watcher.Stop()
			meanwhile()
			f.Start(f.t)
		}
	},
	"NATS restarts": func(f *fixture) func(func()) {
		f.Start(f.t)
		return func(meanwhile func()) {
			f.NATS.Stop()
			meanwhile()
			f.NATS.Start(f.t)
		}
	},
	"the watch gets 410": func(f *fixture) func(func()) {
		proxy := testbed.NewAPIProxy(f.t, f.Access)
		f.As(proxy.Access).StartWatcher(f.t)
		f.StartDispatcher(f.t)
		return func(meanwhile func()) {
			watches := "/" + f.widgets.Spec.Group + "/"
			defer proxy.HoldWatches(watches)()
			meanwhile()
			if proxy.ExpireWatches(watches) == 0 {
				f.t.Fatal("no watch was open")
			}
		}
	},
}

func isReady(t *testing.T, role *testbed.Role) func() error {
	return func() error { return role.Ready(t.Context()) }
}

// The two thousand unchanged widgets do not run, and neither an edit nor a deletion is lost.
func TestARestartRunsOnlyWhatChanged(t *testing.T) {
	t.Parallel()
	const count = 2000
	for name, outage := range outages {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, count)
			cause := outage(f)
			f.runOperator(operator{})
			f.awaitIdle(count)
			f.awaitCheckpoint(0)
			before := len(f.starts())

			var edited *unstructured.Unstructured
			cause(func() {
				edited = f.edit(numbered(1), "")
				f.remove(numbered(2))
				f.remove(numbered(count - 1))
			})
			f.awaitDone(edited)
			f.awaitDeletions(numbered(2), numbered(count-1))
			f.awaitIdle(0)
			f.staysQuiet()
			f.onlyRan(before, numbered(1), numbered(2), numbered(count-1))
		})
	}
}

// runRelated runs a controller that claims the widgets with no spec.class. Each is woken by a change of
// generation, by the parts that it owns, and by the note of its name. Those named bad… fail for good.
func (f *fixture) runRelated(parts, notes testbed.CRD) *testbed.Role {
	o := f.complete(operator{})
	w := f.NewWorker(f.t)
	testbed.Must(f.t, w.Controller(controllerName).For(f.widgets.Empty(), predicate.GenerationChangedPredicate{}).Owns(parts.Empty()).
		Claims("spec.class", "").Concurrency(4).
		Complete(reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
			err := o.reconcile(ctx, w.Client(), request.NamespacedName)
			if err == nil && strings.HasPrefix(request.Name, "follower") {
				err = workers.WakeOn(ctx, notes.Empty(), workers.Match{Namespace: request.Namespace, Names: []string{request.Name}})
			}
			if err == nil && strings.HasPrefix(request.Name, "bad") && !f.startsOf(request.Name)[len(f.startsOf(request.Name))-1].Gone {
				err = reconcile.TerminalError(fmt.Errorf("%s is bad", request.Name))
			}
			return reconcile.Result{}, err
		})))
	return f.RunWorker(f.t, w)
}

func TestARestartReplaysEveryKindOfSource(t *testing.T) {
	t.Parallel()
	for name, outage := range outages {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, 20)
			parts, notes := testbed.NewCRDIn(f.widgets.Spec.Group, "Part"), testbed.NewCRDIn(f.widgets.Spec.Group, "Note")
			f.cluster.Install(t, parts, notes)
			for _, name := range []string{"bad-stays", "bad-goes", "follower", "follower-of-nothing", "relabelled"} {
				f.edit(name, "")
			}
			part := func(owner string) *unstructured.Unstructured {
				part, widget := parts.Object(f.namespace, owner, nil), f.edit(owner, "")
				part.SetOwnerReferences([]metav1.OwnerReference{*metav1.NewControllerRef(widget, f.widgets.GVK())})
				f.cluster.Apply(t, part)
				return part
			}
			deletedPart, orphanedPart := part("loses-part"), part("orphans-part")
			note := notes.Object(f.namespace, "follower", nil)
			f.cluster.Apply(t, note)
			cause := outage(f)
			f.runRelated(parts, notes)
			f.awaitEntries(27, "ended", func(e entry) bool { return e.Ended })
			f.awaitStatus(func(c protocol.ControllerStatus) bool { return c.Keys == protocol.KeyCounts{Failed: 2} })
			f.awaitCheckpoint(0, notes)
			before := len(f.starts())

			cause(func() {
				f.edit(numbered(1), "")
				f.remove("bad-goes")
				f.cluster.Apply(t, f.widgets.Object(f.namespace, numbered(2), map[string]any{"class": "other"}))
				testbed.Must(t, f.cluster.Client.Patch(t.Context(), f.widget("relabelled"), mergePatch(`{"metadata":{"labels":{"a":"b"}}}`)))
				testbed.Must(t, f.cluster.Client.Patch(t.Context(), orphanedPart, mergePatch(`{"metadata":{"ownerReferences":null}}`)))
				testbed.Must(t, f.cluster.Client.Delete(t.Context(), deletedPart))
				testbed.Must(t, f.cluster.Client.Delete(t.Context(), note))
			})
			woken := []string{numbered(1), numbered(2), "bad-goes", "loses-part", "orphans-part", "follower"}
			testbed.Eventually(t, func() error {
				for _, name := range woken {
					if !slices.ContainsFunc(f.starts()[before:], func(e entry) bool { return e.Name == name }) {
						return fmt.Errorf("%s has not run", name)
					}
				}
				return nil
			})
			f.awaitStatus(func(c protocol.ControllerStatus) bool { return c.Keys == protocol.KeyCounts{Failed: 1, Unclaimed: 1} })
			f.staysQuiet()
			f.onlyRan(before, woken...)
		})
	}
}

func mergePatch(patch string) client.Patch {
	return client.RawPatch("application/merge-patch+json", []byte(patch))
}

func TestQueuedDeletionsSurviveTheDispatcher(t *testing.T) {
	t.Parallel()
	const count = 100
	for name, kill := range map[string]bool{"SIGTERM": false, "SIGKILL": true} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, count)
			f.StartWatcher(t)
			dispatcher := f.SpawnDispatcher(t)
			worker := f.runOperator(operator{Name: "first"})
			f.awaitIdle(count)
			worker.Stop()
			var names []string
			for i := range count {
				names = append(names, numbered(i))
				f.remove(numbered(i))
			}
			f.awaitStatus(func(c protocol.ControllerStatus) bool { return c.Keys.Queued == count })

			if kill {
				f.awaitCheckpoint(count)
				dispatcher.Kill()
			} else {
				testbed.Must(t, dispatcher.Terminate(t.Context()))
			}
			f.StartDispatcher(t)
			f.runOperator(operator{Name: "second"})
			f.awaitDeletions(names...)
			f.awaitIdle(2 * count)
		})
	}
}

func TestAWorkerThatRestartsRunsOnlyWhatChanged(t *testing.T) {
	const count = 2000
	f := newFixture(t, count)
	f.Start(t)
	worker := f.spawnOperator(operator{Build: "v1", Routed: true})
	f.awaitIdle(count)
	before := len(f.starts())

	worker.Kill()
	edited := f.edit(numbered(1), "")
	f.remove(numbered(2))
	f.spawnOperator(operator{Build: "v1", Routed: true})
	f.awaitDone(edited)
	f.awaitDeletions(numbered(2))
	f.awaitIdle(0)
	f.staysQuiet()
	f.onlyRan(before, numbered(1), numbered(2))
}

// With nothing stored a resync is all that is left. The second leader then has a checkpoint again.
func TestALostCheckpointCostsOneResync(t *testing.T) {
	const count = 50
	f := newFixture(t, count)
	f.StartWatcher(t)
	dispatcher := f.StartDispatcher(t)
	f.runOperator(operator{})
	f.awaitIdle(count)

	dispatcher.Stop()
	f.NATS.Wipe(t)
	dispatcher = f.StartDispatcher(t)
	f.awaitIdle(2 * count)
	f.awaitCheckpoint(0)
	before := len(f.starts())

	dispatcher.Stop()
	f.StartDispatcher(t)
	f.awaitDone(f.edit("new", ""))
	f.staysQuiet()
	f.onlyRan(before, "new")
}

func TestACheckpointOfAnySizeIsStoredWhole(t *testing.T) {
	f := newFixture(t, 0)
	_, err := f.Bus.EnsureStream(t.Context(), "CRDBUS_HELD", 1)
	testbed.Must(t, err)
	for _, count := range []int{100_000, 90_000, 1} {
		checkpoint := protocol.Checkpoint{Controller: controllerName}
		for i := range uint64(count) {
			checkpoint.Owed = append(checkpoint.Owed, protocol.OwedKey{Key: protocol.Key{Name: fmt.Sprintf("%x", i*0x9e3779b97f4a7c15)}, Gone: i%2 == 0})
		}
		testbed.Must(t, f.Bus.WriteHeld(t.Context(), protocol.Stored{Checkpoints: []protocol.Checkpoint{checkpoint}}))
		stored, err := f.Bus.LoadCheckpoints(t.Context())
		testbed.Must(t, err)
		if len(stored.Checkpoints) != 1 || !slices.Equal(stored.Checkpoints[0].Owed, checkpoint.Owed) {
			t.Fatalf("a checkpoint of %d keys did not come back as it was written", count)
		}
	}
}

func TestAPeriodicResyncLeavesUnrelatedObjectsAlone(t *testing.T) {
	const unrelated = 100
	f := newFixture(t, 1)
	parts := testbed.NewCRD("Part")
	f.cluster.Install(t, parts)
	for i := range unrelated {
		f.cluster.Apply(t, parts.Object(f.namespace, numbered(i), nil))
	}
	f.Start(t)
	var presented atomic.Int64
	counts := predicate.NewPredicateFuncs(func(client.Object) bool { return presented.Add(1) > 0 })
	noKeys := handler.EnqueueRequestsFromMapFunc(func(context.Context, client.Object) []reconcile.Request { return nil })
	o, w := f.complete(operator{}), f.NewWorker(t)
	testbed.Must(t, w.Controller(controllerName).For(f.widgets.Empty()).Owns(parts.Empty(), counts).Watches(parts.Empty(), noKeys, counts).
		ResyncEvery(time.Second).Complete(reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
		return reconcile.Result{}, o.reconcile(ctx, w.Client(), request.NamespacedName)
	})))
	f.RunWorker(t, w)
	f.awaitIdle(1)
	testbed.Eventually(t, func() error {
		return wantCount("parts presented", min(int(presented.Load()), 2*unrelated), 2*unrelated)
	})
	f.awaitCheckpoint(0)
	before, runs := presented.Load(), len(f.starts())

	f.awaitIdle(runs + 3)
	if presented.Load() != before {
		t.Errorf("the parts were presented %d times at the start, and %d times in three periods", before, presented.Load()-before)
	}
}
