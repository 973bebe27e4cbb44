package strain_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/nats-io/nats.go/jetstream"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/protocol"
)

const crdsPath = "/customresourcedefinitions"

// proxiedWatcher is a watcher in this process, with a proxy of its own to the API server.
type proxiedWatcher struct {
	*testbed.Role
	api *testbed.APIProxy

	mu sync.Mutex
	// lists counts the lists with bodies that the watcher has begun, by resource.
	lists map[string]int
	// listsMayGo is closed unless the lists of widgets are being held.
	listsMayGo chan struct{}
}

func (f *fixture) newProxiedWatcher() *proxiedWatcher {
	w := &proxiedWatcher{api: testbed.NewAPIProxy(f.t, f.Access), lists: map[string]int{}, listsMayGo: make(chan struct{})}
	close(w.listsMayGo)
	w.api.Intercept(w.countLists)
	return w
}

func (f *fixture) startProxiedWatcher(w *proxiedWatcher) *proxiedWatcher {
	w.Role = f.As(w.api.Access).StartWatcher(f.t)
	return w
}

func (w *proxiedWatcher) countLists(response http.ResponseWriter, r *http.Request, next http.Handler) {
	resource, query := r.URL.Path[strings.LastIndexByte(r.URL.Path, '/')+1:], r.URL.Query()
	if query.Has("watch") || query.Get("continue") != "" || strings.Contains(r.Header.Get("Accept"), "PartialObjectMetadata") {
		next.ServeHTTP(response, r)
		return
	}
	w.mu.Lock()
	w.lists[resource]++
	mayGo := w.listsMayGo
	w.mu.Unlock()
	if resource == "widgets" {
		select {
		case <-mayGo:
		case <-r.Context().Done():
		}
	}
	next.ServeHTTP(response, r)
}

func (w *proxiedWatcher) widgetLists() int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.lists["widgets"]
}

func (w *proxiedWatcher) holdWidgetLists() (release func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	mayGo := make(chan struct{})
	w.listsMayGo = mayGo
	return func() { close(mayGo) }
}

func (f *fixture) awaitWarm(w *proxiedWatcher) {
	f.t.Helper()
	testbed.Eventually(f.t, func() error {
		if len(w.api.OpenWatches("/widgets")) == 0 {
			return errors.New("the watcher does not watch widgets")
		}
		return w.Ready(f.t.Context())
	})
}

// watcherCatalog asks the leading watcher for its catalog until it satisfies a condition.
func (f *fixture) watcherCatalog(condition func(protocol.Catalog) bool) (catalog protocol.Catalog) {
	f.t.Helper()
	testbed.Eventually(f.t, func() (err error) {
		if catalog, err = f.Bus.Watcher().Catalog(f.t.Context()); err == nil && !condition(catalog) {
			err = fmt.Errorf("the watcher is still at %+v", catalog.Pulse)
		}
		return err
	})
	return catalog
}

func isConfirmed(catalog protocol.Catalog) bool { return !catalog.Provisional }

func TestAStandbyWatcherTakesOverWithNoListAndNoResync(t *testing.T) {
	const count = 200
	f := newFixture(t, count)
	leader := f.SpawnWatcher(t)
	f.StartDispatcher(t)
	f.runOperator(operator{})
	f.awaitIdle(count)
	standby := f.startProxiedWatcher(f.newProxiedWatcher())
	f.awaitWarm(standby)
	lists := standby.widgetLists()

	leader.Kill()
	f.remove(numbered(0))
	f.awaitDone(f.edit(numbered(1), ""))
	f.awaitEntries(1, "saw the deletion", func(e entry) bool { return e.Name == numbered(0) && e.Gone })
	f.watcherCatalog(isConfirmed)
	f.staysQuiet()
	if again := f.starts()[count:]; slices.ContainsFunc(again, func(e entry) bool { return e.Name > numbered(1) }) {
		t.Errorf("%d reconciles followed two changes", len(again))
	}
	if more := standby.widgetLists() - lists; more != 0 {
		t.Errorf("the standby listed %d more times", more)
	}
}

func TestAStandbyWatcherFindsTheDeletionOfAnObjectThatItNeverSaw(t *testing.T) {
	for name, o := range map[string]operator{"plain": {}, "routed": {Routed: true}} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, 1)
			leader := f.SpawnWatcher(t)
			f.StartDispatcher(t)
			f.runOperator(o)
			f.awaitIdle(1)
			standby := f.startProxiedWatcher(f.newProxiedWatcher())
			f.awaitWarm(standby)

			expire := mirrored{f, standby.api}.expire()
			f.awaitDone(f.edit("brief", ""))
			leader.Kill()
			f.remove("brief")
			expire()
			f.awaitEntries(1, "saw the deletion", func(e entry) bool { return e.Name == "brief" && e.Gone })
		})
	}
}

func TestAPausedWatcherThatWakesUpDeposedDoesNoHarm(t *testing.T) {
	const count = 50
	f := newFixture(t, count)
	leader := f.SpawnWatcher(t)
	f.StartDispatcher(t)
	f.runOperator(operator{Routed: true})
	f.awaitIdle(count)
	f.awaitWarm(f.startProxiedWatcher(f.newProxiedWatcher()))
	f.awaitStarted(f.edit("long", doHold))

	leader.Pause()
	f.awaitDone(f.edit("paused", ""))
	epoch := f.watcherCatalog(isConfirmed).Catalog.Epoch
	leader.Resume()
	f.awaitDone(f.edit("woken", ""))
	f.staysQuiet()
	f.neverCancelled()
	if starts := f.starts()[count:]; len(starts) != 3 {
		t.Errorf("three edits caused %+v", starts)
	}
	if now := f.watcherCatalog(isConfirmed).Catalog.Epoch; now != epoch {
		t.Errorf("the epoch went from %d to %d", epoch, now)
	}
}

func TestALoneWatcherWhoseFirstListIsSlowCausesNoResync(t *testing.T) {
	const count = 50
	f := newFixture(t, count)
	first := f.StartWatcher(t)
	f.StartDispatcher(t)
	f.runOperator(operator{})
	f.awaitIdle(count)

	first.Stop()
	f.remove(numbered(0))
	edited := f.edit(numbered(1), "")
	second := f.newProxiedWatcher()
	release := second.holdWidgetLists()
	f.startProxiedWatcher(second)
	f.awaitStatus(func(c protocol.ControllerStatus) bool { return c.Kinds[0].Reason == protocol.ReasonListing })
	release()
	f.awaitDone(edited)
	f.awaitEntries(1, "saw the deletion", func(e entry) bool { return e.Name == numbered(0) && e.Gone })
	f.staysQuiet()
	if starts := f.starts()[count:]; len(starts) != 2 {
		t.Errorf("two changes caused %d reconciles", len(starts))
	}
}

func TestAStandbyWatcherIsNotReadyUntilItHasListed(t *testing.T) {
	f := newFixture(t, 3)
	f.Start(t)
	f.runOperator(operator{})
	f.awaitIdle(3)

	standby := f.newProxiedWatcher()
	release := standby.holdWidgetLists()
	f.startProxiedWatcher(standby)
	testbed.Eventually(t, func() error {
		err := standby.Ready(t.Context())
		if err == nil {
			t.Fatal("the standby is ready, and has no widgets")
		}
		if strings.Contains(err.Error(), "still listing "+f.widgets.Name) {
			return nil
		}
		return err
	})
	release()
	f.awaitWarm(standby)
}

func TestWatchesOutlastTheBusAndTheDispatcher(t *testing.T) {
	f := newFixture(t, 3)
	watchers := []*proxiedWatcher{f.startProxiedWatcher(f.newProxiedWatcher()), f.startProxiedWatcher(f.newProxiedWatcher())}
	dispatcher := f.StartDispatcher(t)
	route := testbed.NewTCPProxy(t, f.NATS.Address)
	f.on(f.Via(route)).runOperator(operator{})
	f.awaitIdle(3)
	var lists []int
	for _, w := range watchers {
		f.awaitWarm(w)
		lists = append(lists, w.widgetLists())
	}
	stillWatching := func() error {
		for i, w := range watchers {
			if len(w.api.OpenWatches("/widgets")) == 0 || w.widgetLists() != lists[i] {
				return fmt.Errorf("watcher %d has stopped its watch, or listed again", i)
			}
		}
		return nil
	}

	dispatcher.Stop()
	f.NATS.Stop()
	testbed.Consistently(t, 3*quietPeriod, stillWatching)
	route.Cut()
	f.NATS.Start(t)
	f.StartDispatcher(t)
	testbed.Consistently(t, quietPeriod, stillWatching)
	route.Restore(t)
	f.awaitDone(f.edit("after", ""))
	testbed.Must(t, stillWatching())
}

func TestAKindStaysEstablishedUnderANewWatcherThatLags(t *testing.T) {
	f := newFixture(t, 0)
	leader := f.StartWatcher(t)
	first := f.watcherCatalog(isConfirmed)
	standby := f.startProxiedWatcher(f.newProxiedWatcher())
	testbed.Eventually(t, func() error { return standby.Ready(t.Context()) })

	// The standby hears of the kind neither from the CRDs nor from discovery.
	releaseCRDs := standby.api.HoldWatches(crdsPath)
	stopRefusing := standby.api.Refuse(testbed.Refusal{
		Code: http.StatusInternalServerError, When: func(r testbed.Request) bool { return r.Path == "/apis" },
	})
	f.widgets = testbed.NewCRD("Widget")
	f.cluster.Install(t, f.widgets)
	f.StartDispatcher(t)
	f.runOperator(operator{})
	f.awaitDone(f.edit("before", ""))

	records, err := f.NATS.Connect(t).SubscribeSync(bus.FeedFilter(f.widgets.Spec.Group, "widgets"))
	testbed.Must(t, err)
	leader.Stop()
	f.watcherCatalog(func(c protocol.Catalog) bool { return c.Catalog.Epoch > first.Catalog.Epoch })
	f.awaitStatus(func(c protocol.ControllerStatus) bool { return c.Kinds[0].Watch == 0 })
	testbed.Consistently(t, quietPeriod, func() error {
		status, err := f.Controller(t.Context(), controllerName)
		if err == nil && status.Kinds[0].State != protocol.Established {
			err = fmt.Errorf("the kind is %+v", status.Kinds[0].Condition)
		}
		return err
	})
	if status := f.crdbus("status"); !strings.Contains(status, "yet to catch up") {
		t.Errorf("status does not say what the kind waits for:\n%s", status)
	}
	if pending, _, _ := records.Pending(); pending > 0 {
		t.Errorf("the lagging watcher put %d events about the kind on the feed", pending)
	}
	releaseCRDs()
	stopRefusing()
	f.awaitDone(f.edit("after", ""))
	f.watcherCatalog(isConfirmed)
}

func TestADeposedWatchersKindRecordIsReplaced(t *testing.T) {
	f := newFixture(t, 0)
	f.StartWatcher(t)
	epoch := f.watcherCatalog(isConfirmed).Catalog.Epoch
	kind := protocol.KindID{Group: f.widgets.Spec.Group, Version: "v1", Resource: "widgets"}
	js, err := jetstream.New(f.NATS.Connect(t))
	testbed.Must(t, err)
	isCurrent := func() error {
		stream, err := js.Stream(t.Context(), bus.StreamKinds)
		if err != nil {
			return err
		}
		last, err := stream.GetLastMsgForSubject(t.Context(), bus.KindSubject(kind))
		if err != nil {
			return err
		}
		record, err := protocol.Decode[protocol.KindEvent](last.Data)
		if err == nil && (record.Epoch != epoch || record.State != protocol.Established) {
			err = fmt.Errorf("the stream has %s", last.Data)
		}
		return err
	}
	testbed.Eventually(t, isCurrent)

	stale := protocol.KindEvent{Type: protocol.Lifecycle, Epoch: epoch - 1, Kind: protocol.Kind{KindID: kind}}
	stale.State = protocol.Absent
	_, err = js.Publish(t.Context(), bus.KindSubject(kind), protocol.Encode(stale))
	testbed.Must(t, err)
	testbed.Eventually(t, isCurrent)
}

func TestACRDEditDuringALongRelistStallsNoOtherKindAndNoPulse(t *testing.T) {
	f := newFixture(t, 2000)
	other := newFixtureOn(t, f.cluster, f.Pipeline, 0)
	other.widgets = testbed.NewCRD("Gadget")
	f.cluster.Install(t, other.widgets)
	w := f.startProxiedWatcher(f.newProxiedWatcher())
	f.StartDispatcher(t)

	// The worker cannot fall back on the API server, so each of its reads is the watcher's answer.
	workersAPI := testbed.NewAPIProxy(t, f.Access)
	workersAPI.Refuse(testbed.Refusal{Code: http.StatusForbidden, When: func(r testbed.Request) bool { return strings.Contains(r.Path, "/gadgets") }})
	worker := f.As(workersAPI.Access).NewWorker(t)
	testbed.Must(t, other.complete(operator{}).declare(worker))
	testbed.Must(t, worker.Controller("large").For(f.widgets.Empty()).Complete(emptyReconciler))
	f.RunWorker(t, worker)
	other.awaitDone(other.edit("before", ""))
	f.awaitWarm(w)

	release := w.holdWidgetLists()
	lists := w.widgetLists()
	w.api.ExpireWatches("/widgets")
	testbed.Eventually(t, func() error {
		if w.widgetLists() == lists {
			return errors.New("the relist has not begun")
		}
		return nil
	})
	pulses, err := f.NATS.Connect(t).SubscribeSync(bus.SubjectPulse)
	testbed.Must(t, err)
	othersGoOn := func(name string) {
		f.cluster.Patch(t, f.widgets.DeepCopy(), fmt.Sprintf(`{"spec":{"names":{"categories":[%q]}}}`, name))
		other.awaitDone(other.edit(name, ""))
		_, err := pulses.NextMsg(testbed.Patience)
		testbed.Must(t, err)
	}
	othersGoOn("listing")
	release()
	othersGoOn("storing")
	if failed := other.entries(func(e entry) bool { return e.Error != "" }); len(failed) > 0 {
		t.Errorf("the watcher did not answer %+v", failed[0])
	}
}

func TestAnAggregatedAPITakesTheKindOfADeletedCRD(t *testing.T) {
	f := newFixture(t, 0)
	w := f.startProxiedWatcher(f.newProxiedWatcher())
	f.StartDispatcher(t)
	f.runOperator(operator{})
	f.awaitDone(f.edit("custom", ""))
	f.cluster.Uninstall(t, f.widgets)
	f.awaitStatus(func(c protocol.ControllerStatus) bool { return c.Kinds[0].State == protocol.Absent })

	// To the watcher, an aggregated API is a kind that discovery lists and that has no CRD.
	defer w.api.HoldWatches(crdsPath)()
	f.cluster.Install(t, f.widgets)
	f.awaitDone(f.edit("aggregated", ""))
	if kind := f.awaitStatus(func(protocol.ControllerStatus) bool { return true }).Kinds[0]; kind.UID != "" {
		t.Errorf("the kind still has a CRD: %+v", kind)
	}
}

var emptyReconciler = reconcile.Func(func(context.Context, reconcile.Request) (reconcile.Result, error) { return reconcile.Result{}, nil })
