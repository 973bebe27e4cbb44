package sdk

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	utilwait "k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"

	"github.com/crdbus/crdbus/integration/testbed"
)

func TestReplicasRouteOneSourceAtOnceAndKeepEachObjectsOrder(t *testing.T) {
	t.Parallel()
	// A replica whose heartbeat is late at the moment of the division gets no share, so that may take another try.
	for range 3 {
		if routeABacklog(t) {
			return
		}
	}
	t.Error("no two replicas were ever in their handlers at once")
}

// routeABacklog holds up a handler, so that changes pile up. Each replica's handler then waits until several are in theirs.
func routeABacklog(t *testing.T) (shared bool) {
	t.Helper()
	r := idleRigOn(t, testbed.Shared(t))
	r.cluster.Install(t, r.widgets, r.gadgets)
	r.Start(t)
	const replicas, objects = 3, 12
	var events, inside, keys journal
	var overlapped atomic.Bool
	piledUp, severalInside := make(chan struct{}), make(chan struct{})
	wait := func(until <-chan struct{}) {
		select {
		case <-until:
		case <-t.Context().Done():
		}
	}
	for replica := range replicas {
		var calls atomic.Int32
		w := r.worker()
		r.must(w.Controller("widgets").For(r.widgets.Empty()).Lease(steadyLease).Watches(r.gadgets.Empty(), handler.Funcs{
			CreateFunc: func(_ context.Context, e event.CreateEvent, q queue) {
				q.Add(requestFor(r.namespace, e.Object.GetName())[0])
			},
			DeleteFunc: func(context.Context, event.DeleteEvent, queue) {
				inside.note("held up")
				wait(piledUp)
			},
			UpdateFunc: func(_ context.Context, e event.UpdateEvent, q queue) {
				if calls.Add(1) > 1 {
					overlapped.Store(true)
				}
				defer calls.Add(-1)
				inside.note("replica %d", replica)
				wait(severalInside)
				name, state := e.ObjectNew.GetName(), field(e.ObjectNew, "spec.state")
				events.note("%s: %s to %s", name, field(e.ObjectOld, "spec.state"), state)
				q.Add(requestFor(r.namespace, name+"-"+state)[0])
				// The next update's old object must not show this.
				delete(e.ObjectNew.(*unstructured.Unstructured).Object, "spec")
			},
		}).Complete(&keys))
		r.run(w, "widgets")
	}
	r.awaitWorkers("widgets", replicas)
	var names []string
	for i := range objects {
		names = append(names, fmt.Sprint("g", i))
		r.put(r.gadgets, names[i], "state", "a")
	}
	blocker := r.put(r.gadgets, "blocker")
	r.await(&keys, append(names, "blocker")...)
	r.delete(blocker)
	r.await(&inside, "held up")

	// A plain source shows when the dispatcher has heard of the last change.
	var heard journal
	witness := r.worker()
	r.must(witness.Controller("witness").For(r.gadgets.Empty()).Complete(&heard))
	r.run(witness, "witness")
	for _, state := range []string{"b", "c", "d"} {
		for _, name := range names {
			r.put(r.gadgets, name, "state", state)
		}
	}
	r.put(r.gadgets, "last")
	r.await(&heard, "last")
	close(piledUp)
	shared = utilwait.PollUntilContextTimeout(t.Context(), 10*time.Millisecond, steadyLease/2, true, func(context.Context) (bool, error) {
		return len(slices.DeleteFunc(inside.distinct(), func(note string) bool { return note == "held up" })) >= 2, nil
	}) == nil
	close(severalInside)

	for _, name := range names {
		r.await(&keys, name+"-b", name+"-c", name+"-d")
		own := slices.DeleteFunc(events.all(), func(e string) bool { return !strings.HasPrefix(e, name+":") })
		r.must(same([]string{name + ": a to b", name + ": b to c", name + ": c to d"}, own))
	}
	if overlapped.Load() {
		t.Error("one replica's handler was called concurrently")
	}
	return shared
}
