package catalog

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

var (
	widgetRef   = protocol.Ref{Group: "example.com", Version: "v1", Kind: "Widget"}
	established = protocol.Condition{State: protocol.Established}
	pods        = protocol.Kind{KindID: protocol.KindID{Version: "v1", Resource: "pods"}, Kind: "Pod", Condition: established}
	widgets     = protocol.Kind{KindID: protocol.KindID{Group: "example.com", Version: "v1", Resource: "widgets"}, Kind: "Widget", UID: "w1", Condition: established}
)

// scriptedWatcher answers with whatever catalog the test last gave it, or fails if that is empty.
type scriptedWatcher struct {
	protocol.Watcher
	mu      sync.Mutex
	catalog protocol.Catalog
	fetches int
}

func (w *scriptedWatcher) Catalog(context.Context) (protocol.Catalog, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.fetches++
	if len(w.catalog.Kinds) == 0 {
		return protocol.Catalog{}, errors.New("no watcher")
	}
	return w.catalog, nil
}

func (w *scriptedWatcher) set(revision protocol.CatalogRevision, kinds ...protocol.Kind) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.catalog = protocol.Catalog{Pulse: protocol.Pulse{Catalog: revision}, Kinds: kinds}
}

func (w *scriptedWatcher) fetched() int {
	synctest.Wait()
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.fetches
}

func at(epoch, count uint64) protocol.CatalogRevision {
	return protocol.CatalogRevision{Epoch: epoch, Count: count}
}

// start runs a copy of a catalog that has the given kinds at revision 1.1.
func start(t *testing.T, kinds ...protocol.Kind) (*Copy, *scriptedWatcher) {
	watcher := &scriptedWatcher{}
	watcher.set(at(1, 1), kinds...)
	c := New(watcher)
	go c.Run(t.Context())
	synctest.Wait()
	return c, watcher
}

// keepPulsing stands for a watcher that stays up.
func keepPulsing(t *testing.T, c *Copy) {
	go func() {
		for {
			select {
			case <-time.After(protocol.PulseInterval):
				c.HearPulse(protocol.Pulse{})
			case <-t.Context().Done():
				return
			}
		}
	}()
}

func expect(t *testing.T, c *Copy, state protocol.State, current bool) {
	t.Helper()
	synctest.Wait()
	if kind, isCurrent := c.Lookup(widgetRef); kind.State != state || isCurrent != current {
		t.Fatalf("widgets are %s and current is %t; want %s and %t", kind.State, isCurrent, state, current)
	}
}

func takes(t *testing.T, want time.Duration, f func()) {
	t.Helper()
	began := time.Now()
	f()
	if took := time.Since(began); took != want {
		t.Fatalf("it took %s, not %s", took, want)
	}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func TestChangesInOrderNeedNoFetchAndAGapNeedsOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, watcher := start(t, pods)
		expect(t, c, protocol.Absent, true)

		changed := c.Changed()
		c.HearKind(protocol.KindEvent{Kind: widgets, Epoch: 1, Revision: 2})
		expect(t, c, protocol.Established, true)
		if !isClosed(changed) || watcher.fetched() != 1 {
			t.Fatalf("changed: %t, fetches: %d", isClosed(changed), watcher.fetched())
		}

		watcher.set(at(1, 4), pods)
		c.HearKind(protocol.KindEvent{Kind: pods, Epoch: 1, Revision: 4})
		expect(t, c, protocol.Absent, true)

		c.HearKind(protocol.KindEvent{Kind: widgets, Epoch: 1, Revision: 2})
		expect(t, c, protocol.Absent, true)
		if watcher.fetched() != 2 {
			t.Fatalf("%d fetches", watcher.fetched())
		}
	})
}

func TestAFailedFetchIsRepeatedAtTheNextPulse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, watcher := start(t)
		expect(t, c, protocol.Unknown, false)
		c.HearPulse(protocol.Pulse{Catalog: at(2, 7)})
		expect(t, c, protocol.Unknown, true)
		if _, current := c.Revision(); current {
			t.Fatal("a copy with no records counts as current")
		}

		watcher.set(at(2, 7), widgets)
		c.HearPulse(protocol.Pulse{Catalog: at(2, 7)})
		expect(t, c, protocol.Established, true)
	})
}

func TestASilentWatchersRecordsAreKeptButNotCurrent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, _ := start(t, widgets)
		changed := c.Changed()
		c.HearPulse(protocol.Pulse{Catalog: at(1, 1)})
		time.Sleep(protocol.PulseSilence)
		expect(t, c, protocol.Established, false)
		if isClosed(changed) || c.WatcherUp() {
			t.Fatalf("changed: %t, up: %t", isClosed(changed), c.WatcherUp())
		}
		c.HearPulse(protocol.Pulse{Catalog: at(1, 1)})
		expect(t, c, protocol.Established, true)
		if !isClosed(changed) {
			t.Fatal("nobody was told that the watcher is back")
		}
	})
}

func TestReachWaitsOnlyWhileThatCanHelp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, _ := start(t, pods)
		reach := func(revision uint64) func() { return func() { c.Reach(t.Context(), at(1, revision)) } }
		takes(t, 0, reach(1))
		time.AfterFunc(time.Millisecond, func() { c.HearKind(protocol.KindEvent{Kind: widgets, Epoch: 1, Revision: 2}) })
		takes(t, time.Millisecond, reach(2))
		takes(t, reachPatience, reach(3))
		time.Sleep(protocol.PulseSilence)
		takes(t, 0, reach(3))
	})
}

func TestALookupWaitsForTheCRDThatThisWorkerWrote(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, _ := start(t, pods)
		keepPulsing(t, c)
		lookup := func(ref protocol.Ref) func() { return func() { c.LookupExpected(t.Context(), ref) } }
		takes(t, 0, lookup(widgetRef))

		c.Expect(widgets.GroupResource(), widgets.UID)
		takes(t, 0, lookup(protocol.Ref{Group: "other.example.com", Version: "v1", Kind: "Widget"}))
		pending := widgets
		pending.Condition = protocol.Condition{State: protocol.Pending, Reason: protocol.ReasonNotEstablished}
		time.AfterFunc(time.Second, func() { c.HearKind(protocol.KindEvent{Kind: pending, Epoch: 1, Revision: 2}) })
		time.AfterFunc(2*time.Second, func() { c.HearKind(protocol.KindEvent{Kind: widgets, Epoch: 1, Revision: 3}) })
		takes(t, 2*time.Second, lookup(widgetRef))
		expect(t, c, protocol.Established, true)

		// A CRD that is never established costs one wait, not one for each request.
		c.HearKind(protocol.KindEvent{Kind: widgets, Epoch: 1, Revision: 4, Removed: true})
		c.Expect(widgets.GroupResource(), "w2")
		takes(t, establishPatience, lookup(widgetRef))
		takes(t, 0, lookup(widgetRef))
	})
}

func TestAGroupIsIncompleteWhileTheWatcherCannotTell(t *testing.T) {
	unknown := protocol.Condition{State: protocol.Unknown, Reason: protocol.ReasonUnreachable}
	for name, test := range map[string]struct {
		record   protocol.Kind
		complete bool
	}{
		"it has kinds":                 {widgets, true},
		"it has none":                  {pods, true},
		"a version was not discovered": {protocol.Kind{KindID: protocol.KindID{Group: "example.com", Version: "v1"}, Condition: unknown}, false},
		"CRDs cannot be watched":       {protocol.Kind{Condition: unknown}, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			c, _ := start(t, test.record)
			if _, complete := c.Group("example.com"); complete != test.complete {
				t.Errorf("%s: complete is %t", name, complete)
			}
		})
	}
}
