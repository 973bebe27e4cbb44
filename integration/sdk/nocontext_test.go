package sdk

import (
	"context"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
)

// inNewGoroutine runs f on a goroutine of its own, and waits for it.
func inNewGoroutine(f func()) {
	var group sync.WaitGroup
	group.Go(f)
	group.Wait()
}

func TestAKindProbedWithoutAContextParksOnlyTheKeyThatProbed(t *testing.T) {
	r := newIdleRig(t)
	r.cluster.Install(t, r.widgets)
	r.Start(t)
	w := r.worker()
	c := w.Client()
	mapped := func() bool {
		_, err := c.RESTMapper().RESTMapping(r.gadgets.GVK().GroupKind())
		return err == nil
	}
	probes := map[string]func() bool{
		"mapper": mapped,
		"nested": func() (found bool) {
			inNewGoroutine(func() { inNewGoroutine(func() { found = mapped() }) })
			return found
		},
		"list": func() bool { return c.List(context.Background(), r.gadgets.EmptyList()) == nil },
	}

	// Keys of the same controller and of another are running while the probes are made.
	var seen journal
	probed := make(chan struct{})
	reconciler := func(controller string) reconcile.Reconciler {
		return act(func(ctx context.Context, key client.ObjectKey) error {
			if probe := probes[key.Name]; probe != nil && controller == "probing" {
				seen.note("%s found: %t", key.Name, probe())
			} else if key.Name == "bystander" {
				seen.note("%s runs the bystander", controller)
				select {
				case <-probed:
				case <-ctx.Done():
				}
			}
			return nil
		})
	}
	for _, name := range []string{"probing", "other"} {
		r.must(w.Controller(name).For(r.widgets.Empty()).Concurrency(2).Lease(steadyLease).Complete(reconciler(name)))
	}
	r.run(w, "probing", "other")
	r.put(r.widgets, "bystander")
	r.await(&seen, "probing runs the bystander", "other runs the bystander")
	for name := range probes {
		r.put(r.widgets, name)
		r.await(&seen, name+" found: false")
	}
	r.must(same(false, mapped())) // as a webhook might
	close(probed)
	r.awaitStatus("probing", "holding the probes only", func(s protocol.ControllerStatus) bool { return s.Keys == protocol.KeyCounts{Parked: len(probes)} })
	r.awaitStatus("other", "idle", func(s protocol.ControllerStatus) bool { return s.Keys == protocol.KeyCounts{} })

	r.cluster.Install(t, r.gadgets)
	for name := range probes {
		r.await(&seen, name+" found: true")
	}
}

func TestAFailedReadWithoutAContextFailsOnlyTheHandlerThatMadeIt(t *testing.T) {
	r := newRig(t)
	w := r.worker()
	failingRead := func() error { return w.Client().Get(context.Background(), r.key(""), r.widgets.Empty()) }

	var events, calmKeys, carelessKeys journal
	var carelessCalls atomic.Int64
	calmRuns, othersFailed := make(chan struct{}), make(chan struct{})
	calm := func(ctx context.Context, gadget client.Object) []reconcile.Request {
		events.note("calm maps %s", gadget.GetName())
		select {
		case <-othersFailed:
		case <-ctx.Done():
		}
		return toTarget(ctx, gadget)
	}
	careless := func(ctx context.Context, gadget client.Object) []reconcile.Request {
		select {
		case <-calmRuns:
		case <-ctx.Done():
		}
		if carelessCalls.Add(1) == 1 && failingRead() != nil {
			return nil
		}
		return toTarget(ctx, gadget)
	}
	r.must(w.Controller("calm").For(r.widgets.Empty()).Watches(r.gadgets.Empty(), handler.EnqueueRequestsFromMapFunc(calm)).Lease(steadyLease).Complete(&calmKeys))
	r.must(w.Controller("careless").For(r.widgets.Empty()).Watches(r.gadgets.Empty(), handler.EnqueueRequestsFromMapFunc(careless)).Lease(steadyLease).Complete(&carelessKeys))
	r.run(w, "calm", "careless")
	r.put(r.gadgets, "first", "target", "one")
	r.await(&events, "calm maps first")
	close(calmRuns)

	// The careless handler is run again, since its key would otherwise be lost.
	r.await(&carelessKeys, "one")
	r.mustMention(failingRead(), "name") // as a webhook might
	close(othersFailed)
	r.await(&calmKeys, "one")
	failures := slices.DeleteFunc(strings.Split(r.Log.String(), "\n"), func(line string) bool { return !strings.Contains(line, "routing failed") })
	r.must(same(1, len(failures)))
	testbed.Mentions(t, failures[0], "controller=careless")
}
