package sdk

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/integration/testbed/bulk"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

func TestResyncEveryRepeatsUnchangedObjects(t *testing.T) {
	r := newRig(t)
	var periodic, plain journal
	w := r.worker()
	r.must(w.Controller("periodic").For(r.widgets.Empty()).ResyncEvery(300 * time.Millisecond).Complete(&periodic))
	r.must(w.Controller("plain").For(r.widgets.Empty()).Lease(steadyLease).Complete(&plain))
	r.put(r.widgets, "one")
	r.run(w)
	r.await(&plain, "one")
	r.awaitCount(&periodic, "one", 5)
	r.must(same([]string{"one"}, plain.all()))
}

func TestTimeoutCancelsAReconcileWhichIsThenRetried(t *testing.T) {
	r := newRig(t)
	var endings journal
	w := r.worker()
	r.must(w.Controller("widgets").For(r.widgets.Empty()).Timeout(100 * time.Millisecond).
		Complete(act(func(ctx context.Context, _ client.ObjectKey) error {
			<-ctx.Done()
			endings.note("%v", ctx.Err())
			return ctx.Err()
		})))
	r.put(r.widgets, "one")
	r.run(w)
	r.awaitCount(&endings, context.DeadlineExceeded.Error(), 2)
}

func TestEachOutcomeIsRetriedInItsOwnTime(t *testing.T) {
	r := newRig(t)
	const least, most, asked = 100 * time.Millisecond, 400 * time.Millisecond, 700 * time.Millisecond
	failure := errors.New("not yet")
	var mu sync.Mutex
	var runs journal
	times := map[string][]time.Time{}
	w := r.worker()
	r.must(w.Controller("widgets").For(r.widgets.Empty()).Backoff(least, most).Lease(steadyLease).
		Complete(reconcile.Func(func(_ context.Context, request reconcile.Request) (reconcile.Result, error) {
			mu.Lock()
			defer mu.Unlock()
			times[request.Name] = append(times[request.Name], time.Now())
			switch runs.note("%s", request.Name); request.Name {
			case "timed":
				return reconcile.Result{RequeueAfter: asked}, nil
			case "throttled":
				return reconcile.Result{}, workers.RetryAfter(failure, asked)
			case "terminal":
				return reconcile.Result{}, reconcile.TerminalError(failure)
			}
			return reconcile.Result{}, failure
		})))
	waits := map[string][]time.Duration{"failing": {least, 2 * least, most, most}, "timed": {asked, asked}, "throttled": {asked, asked}, "terminal": nil}
	for name := range waits {
		r.put(r.widgets, name)
	}
	r.run(w)
	// Without the upper bound, the twelfth run would come after 200 s.
	r.awaitCount(&runs, "failing", 12)
	r.awaitCount(&runs, "timed", 3)
	r.awaitCount(&runs, "throttled", 3)
	r.must(same(1, runs.count("terminal")))
	mu.Lock()
	defer mu.Unlock()
	for name, waits := range waits {
		for i, wait := range waits {
			if waited := times[name][i+1].Sub(times[name][i]); waited < wait {
				t.Errorf("%s: run %d came after %s, not %s", name, i+2, waited, wait)
			}
		}
	}
}

func TestLimitCapsReconcilesAcrossReplicas(t *testing.T) {
	r := newRig(t)
	const keys = 12
	for i := range keys {
		r.put(r.widgets, fmt.Sprint("w", i))
	}
	var limited, unlimited journal
	release := make(chan struct{})
	hold := func(started *journal) reconcile.Reconciler {
		return act(func(ctx context.Context, key client.ObjectKey) error {
			started.note("%s", key.Name)
			select {
			case <-release:
			case <-t.Context().Done():
			}
			return ctx.Err()
		})
	}
	for range 3 {
		w := r.worker()
		r.must(w.Controller("limited").For(r.widgets.Empty()).Concurrency(3).Limit(4).Lease(steadyLease).Complete(hold(&limited)))
		r.must(w.Controller("unlimited").For(r.widgets.Empty()).Concurrency(3).Lease(steadyLease).Complete(hold(&unlimited)))
		r.run(w)
	}
	counts := func() []int { return []int{len(limited.distinct()), len(unlimited.distinct())} }
	r.eventually(func() error { return same([]int{4, 9}, counts()) })
	testbed.Consistently(t, 500*time.Millisecond, func() error { return same([]int{4, 9}, counts()) })
	close(release)
	r.eventually(func() error { return same([]int{keys, keys}, counts()) })
}

func TestLongLeaseRidesOutALostBus(t *testing.T) {
	r := newRig(t)
	proxy := testbed.NewTCPProxy(t, r.NATS.Address)
	w := r.Via(proxy).NewWorker(t)
	var events journal
	for name, lease := range map[string]time.Duration{"short": time.Second, "long": time.Minute} {
		r.must(w.Controller(name).For(r.widgets.Empty()).Lease(lease).Complete(act(func(ctx context.Context, _ client.ObjectKey) error {
			events.note("%s started", name)
			select {
			case <-ctx.Done():
				events.note("%s cancelled", name)
			case <-t.Context().Done():
			}
			return nil
		})))
	}
	r.put(r.widgets, "one")
	r.run(w)
	r.await(&events, "short started", "long started")
	proxy.Cut()
	r.await(&events, "short cancelled")
	restarts := events.count("short started")
	proxy.Restore(t)
	r.awaitCount(&events, "short started", restarts+1)
	r.must(same([]int{1, 0}, []int{events.count("long started"), events.count("long cancelled")}))
}

func TestEditOvertakesTheResyncOfFiftyThousandObjects(t *testing.T) {
	r := newIdleRig(t)
	const count = 50_000
	name := func(i int) string { return fmt.Sprintf("w%05d", i) }
	bulk.Load(t, r.cluster, r.widgets, count, func(i int) *unstructured.Unstructured { return r.widgets.Object(r.namespace, name(i), nil) })
	r.cluster.Install(t, r.widgets)
	r.Start(t)
	var runs journal
	start := func() (stop func()) {
		w := r.worker()
		r.must(w.Controller("widgets").For(r.widgets.Empty()).Lease(steadyLease).Complete(act(func(_ context.Context, key client.ObjectKey) error {
			runs.note("%s", key.Name)
			time.Sleep(50 * time.Millisecond) // the work
			return nil
		})))
		return r.run(w)
	}
	stop := start()
	// The first list is slow under the race detector.
	testbed.EventuallyWithin(t, 5*testbed.Patience, func() error { return same(true, len(runs.all()) > 0) })
	stop()
	start()
	r.awaitStatus("widgets", "resyncing", func(s protocol.ControllerStatus) bool { return s.Keys.Queued > count*9/10 })

	// In its turn, this key would run after half an hour.
	r.put(r.widgets, name(count*4/5), "edited", "yes")
	r.await(&runs, name(count*4/5))
	before := len(runs.all())
	r.eventually(func() error { return same(true, len(runs.all()) > before+5) })
	r.awaitStatus("widgets", "still resyncing", func(s protocol.ControllerStatus) bool { return s.Keys.Queued > count*9/10 })
}
