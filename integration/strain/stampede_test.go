package strain_test

import (
	"context"
	"net/http"
	"strings"
	"testing"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
)

// pollingWidgets is more keys than the worker that polls has slots.
const pollingWidgets = 12

// newPollingFixture has all that pollGadgets needs but a watcher, which each test starts in its own way.
func newPollingFixture(t *testing.T) (_ *fixture, gadgets testbed.CRD) {
	t.Helper()
	f := newFixture(t, pollingWidgets)
	gadgets = f.loadGadgets(gadgetCount)
	f.StartDispatcher(t)
	return f, gadgets
}

// holdLists keeps the lists of a resource from being answered, until release is called.
func holdLists(proxy *testbed.APIProxy, resource string) (release func()) {
	released := make(chan struct{})
	proxy.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if strings.HasSuffix(r.URL.Path, "/"+resource) && !r.URL.Query().Has("watch") {
			select {
			case <-released:
			case <-r.Context().Done():
			}
		}
		next.ServeHTTP(w, r)
	})
	return func() { close(released) }
}

func TestListsWaitForAWatcherThatRestarts(t *testing.T) {
	f, gadgets := newPollingFixture(t)
	first := f.StartWatcher(t)
	r := f.pollGadgets(gadgets)

	first.Stop()
	f.awaitDelay(protocol.DelayNoWatcher)
	f.awaitStatus(func(c protocol.ControllerStatus) bool {
		return c.Keys.Running <= 4 && c.Keys.Queued >= pollingWidgets-4
	})
	proxy := testbed.NewAPIProxy(t, f.cluster.Access)
	release := holdLists(proxy, "gadgets")
	f.As(proxy.Access).StartWatcher(t)
	f.awaitDelay(protocol.DelayListing)
	release()

	r.awaitMoreRuns(numbered(0), 2)
	f.awaitStatus(func(c protocol.ControllerStatus) bool { return len(c.Problems) == 0 })
	r.wantLists("gadgets", 0)
	r.neverFailed()
}

func TestOnePagedListStandsInForAWatcherThatStaysAway(t *testing.T) {
	f, gadgets := newPollingFixture(t)
	watcher := f.StartWatcher(t)
	r := f.pollGadgets(gadgets)

	watcher.Stop()
	r.awaitMoreRuns(numbered(0), 4)
	r.wantLists("gadgets", 1)
	r.neverFailed()
}

func TestListsOutlastAPausedWatcher(t *testing.T) {
	f, gadgets := newPollingFixture(t)
	watcher := f.SpawnWatcher(t)
	r := f.pollGadgets(gadgets)

	watcher.Pause()
	time.Sleep(8 * time.Second)
	watcher.Resume()
	r.awaitMoreRuns(numbered(0), 2)
	r.wantLists("gadgets", 0)
	r.neverFailed()
}

func TestListsOutlastAnOutageOfNATS(t *testing.T) {
	f := newFixture(t, 1)
	gadgets := f.loadGadgets(gadgetCount)
	f.Start(t)
	started, stopped := make(chan struct{}, 1), make(chan struct{})
	r := f.newReader(1, func(ctx context.Context, c client.Client, _ string) (reconcile.Result, error) {
		select {
		case started <- struct{}{}:
		default:
		}
		<-stopped
		return reconcile.Result{}, listGroup(ctx, c, gadgets, gadgetCount)
	}, gadgets.Empty())
	r.indexGadgets(gadgets)
	r.run()

	testbed.Eventually(t, func() error { return wantCount("started reconciles", len(started), 1) })
	// At this age the reconcile has time to reach its List. One that did not wait would still be cancelled in the outage.
	time.Sleep(5 * time.Second)
	f.NATS.Stop()
	close(stopped)
	time.Sleep(10 * time.Second)
	f.NATS.Start(t)
	r.awaitRuns(numbered(0), 1)
	r.wantLists("gadgets", 0)
	r.neverFailed()
}

func TestListsWaitForAKindThatIsListedAgain(t *testing.T) {
	f, gadgets := newPollingFixture(t)
	proxy := f.startWatcherBehindProxy()
	r := f.pollGadgets(gadgets)

	// After a 410 the store still has all that the reconciles need.
	release, before := holdLists(proxy, "gadgets"), len(listPages(proxy, "gadgets"))
	proxy.ExpireWatches("/gadgets")
	testbed.Eventually(t, func() error { return wantCount("new lists", min(1, len(listPages(proxy, "gadgets"))-before), 1) })
	r.awaitMoreRuns(numbered(0), 2)
	release()

	// After an edit of the CRD it may have been pruned by the old schema.
	release = holdLists(proxy, "gadgets")
	f.cluster.Patch(t, gadgets.DeepCopy(), `{"spec":{"names":{"categories":["edited"]}}}`)
	f.awaitDelay(protocol.DelayListing)
	release()

	r.awaitMoreRuns(numbered(0), 2)
	r.wantLists("gadgets", 0)
	r.neverFailed()
}

func TestListsOfAKindThatNobodyWatchesArePagedAndShared(t *testing.T) {
	const keys = 8
	f := newFixture(t, keys)
	gadgets := f.loadGadgets(gadgetCount)
	f.Start(t)
	r := f.newReader(keys, listsGroup(gadgets, gadgetCount))
	r.indexGadgets(gadgets)
	release := holdLists(r.proxy, "gadgets")
	r.run()
	f.awaitStatus(func(c protocol.ControllerStatus) bool { return c.Keys.Running == keys })
	testbed.Eventually(t, func() error { return wantCount("lists", r.pagedLists("gadgets"), 1) })
	testbed.Consistently(t, quietPeriod, func() error { return wantCount("lists", r.pagedLists("gadgets"), 1) })
	release()

	for i := range keys {
		r.awaitRuns(numbered(i), 1)
	}
	// Those who asked after the first list had begun share a second.
	if lists := r.pagedLists("gadgets"); lists > 2 {
		t.Errorf("%d reconciles made %d lists", keys, lists)
	}
	r.neverFailed()
}
