package watcher

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/watcher/internal/catalog"
	"github.com/crdbus/crdbus/watcher/internal/mirror"
	"github.com/crdbus/crdbus/watcher/internal/mirror/mirrortest"
	"github.com/crdbus/crdbus/watcher/internal/watches"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	thingCRD = &apiextensionsv1.CustomResourceDefinition{
		ObjectMeta: metav1.ObjectMeta{Name: "things.example.com", UID: "crd"},
		Spec: apiextensionsv1.CustomResourceDefinitionSpec{
			Group: "example.com", Names: apiextensionsv1.CustomResourceDefinitionNames{Plural: "things", Kind: "Thing"},
			Versions: []apiextensionsv1.CustomResourceDefinitionVersion{{Name: "v1", Served: true}},
		},
		Status: apiextensionsv1.CustomResourceDefinitionStatus{
			Conditions: []apiextensionsv1.CustomResourceDefinitionCondition{{Type: apiextensionsv1.Established, Status: apiextensionsv1.ConditionTrue}},
		},
	}
	thingsWanted = protocol.Demand{
		ID:    protocol.DemandID{Epoch: 1, Count: 1},
		Wants: []protocol.Want{{Ref: protocol.Ref{Group: "example.com", Version: "v1", Kind: "Thing"}}},
	}
)

func install(c *catalog.Catalog, now time.Time) catalog.Actions   { return c.SetCRD(thingCRD, now) }
func uninstall(c *catalog.Catalog, now time.Time) catalog.Actions { return c.DeleteCRD(thingCRD, now) }

// notingFeed writes down what is published.
type notingFeed struct {
	// afterEvent, if it is set, runs under the lock of the store that published.
	afterEvent func()

	mu    sync.Mutex
	lines []string
}

func (f *notingFeed) note(format string, args ...any) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.lines = append(f.lines, fmt.Sprintf(format, args...))
}

func (f *notingFeed) ObjectPublisher(protocol.KindID) func(protocol.Event) string {
	return func(event protocol.Event) string {
		f.note("%s %s", event.Type, event.Object.Name)
		if f.afterEvent != nil {
			f.afterEvent()
		}
		return ""
	}
}

func (f *notingFeed) PublishKind(e protocol.KindEvent) { f.note("kind %s", e.State) }
func (f *notingFeed) RepeatKind(e protocol.KindEvent)  { f.note("repeat %s", e.State) }
func (f *notingFeed) StoreKind(e protocol.KindEvent)   { f.note("store %s", e.State) }

func (f *notingFeed) PublishPulse(p protocol.Pulse) {
	f.note("pulse: revision %d, demand %d, %v", p.Catalog.Count, p.Demand.Count, p.Sequences)
}

// want compares what was published since the last call.
func (f *notingFeed) want(t *testing.T, want ...string) {
	t.Helper()
	synctest.Wait()
	f.mu.Lock()
	defer f.mu.Unlock()
	if !slices.Equal(f.lines, want) {
		t.Errorf("published %q, want %q", f.lines, want)
	}
	f.lines = nil
}

// inBubble runs a test on the fake clock. Once things are installed, there is one, named "a".
func inBubble(t *testing.T, test func(*testing.T, *lifecycle, *notingFeed)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		feed, server := &notingFeed{}, &mirrortest.Server{}
		server.Put("a", "")
		objects := watches.New(watches.Options{
			MaxKindBytes: DefaultMaxKindBytes, Publisher: feed.ObjectPublisher, Source: func(protocol.KindID) mirror.Source { return server },
		})
		t.Cleanup(objects.Wait)
		test(t, newLifecycle(lifecycleOptions{
			publisher: newPublisher(feed, objects, func() uint64 { return 0 }), watches: objects,
			rediscover: notify.NewSignal(), log: slog.New(slog.DiscardHandler),
		}), feed)
	})
}

func lead(kinds *lifecycle) {
	kinds.opts.publisher.beginTerm(1)
	kinds.confirm()
}

func TestAStandbyWatchesAndPublishesNothing(t *testing.T) {
	inBubble(t, func(t *testing.T, kinds *lifecycle, feed *notingFeed) {
		kinds.setDemand(t.Context(), thingsWanted)
		kinds.change(t.Context(), install)
		feed.want(t)

		lead(kinds)
		if got := kinds.opts.publisher.Catalog(); len(got.Kinds) != 1 || got.Kinds[0].Watch != 1 || got.Sequences[1] != 1 {
			t.Errorf("the term starts with %+v", got)
		}
		kinds.storeAll()
		feed.want(t, "repeat Established", "store Established")

		kinds.opts.publisher.endTerm()
		kinds.change(t.Context(), uninstall)
		feed.want(t)
	})
}

func TestAProvisionalCatalogsChangesShowOnlyInPulses(t *testing.T) {
	inBubble(t, func(t *testing.T, kinds *lifecycle, feed *notingFeed) {
		publisher := kinds.opts.publisher
		publisher.beginTerm(1)
		kinds.change(t.Context(), install)
		feed.want(t, "pulse: revision 2, demand 0, map[]")
		before := publisher.Catalog()
		kinds.confirm()
		feed.want(t, "repeat Established")
		if after := publisher.Catalog(); !before.Provisional || after.Provisional || after.Catalog.Compare(before.Catalog) <= 0 {
			t.Errorf("confirming turned %+v into %+v", before, after)
		}
	})
}

func TestAKindsObjectsComeBeforeItIsEstablishedAndGoBeforeItIsAbsent(t *testing.T) {
	inBubble(t, func(t *testing.T, kinds *lifecycle, feed *notingFeed) {
		lead(kinds)
		kinds.setDemand(t.Context(), thingsWanted)
		feed.want(t, "kind Absent")
		kinds.change(t.Context(), install)
		synctest.Wait()
		// The first list runs beside the change that started it, so its events may come first.
		if pending := slices.Index(feed.lines, "kind Pending"); pending >= 0 {
			feed.lines = slices.Delete(feed.lines, pending, pending+1)
		}
		feed.want(t, "added a", "kind Established", "pulse: revision 4, demand 1, map[1:1]")
		kinds.change(t.Context(), uninstall)
		kinds.opts.publisher.publishPulse()
		feed.want(t, "deleted a", "kind Absent", "pulse: revision 5, demand 1, map[1:2]")
	})
}

func TestPulsesAndTheCatalogGoOnWhileAChangeWaitsForAStore(t *testing.T) {
	inBubble(t, func(t *testing.T, kinds *lifecycle, feed *notingFeed) {
		kinds.change(t.Context(), install)
		lead(kinds)
		kinds.setDemand(t.Context(), thingsWanted)
		feed.want(t, "repeat Established", "kind Established", "pulse: revision 4, demand 1, map[1:0]")

		release := make(chan struct{})
		feed.afterEvent = func() { <-release }
		go kinds.change(t.Context(), uninstall)
		feed.want(t, "deleted a")
		kinds.opts.publisher.publishPulse()
		feed.want(t, "pulse: revision 4, demand 1, map[1:0]")
		if got := kinds.opts.publisher.Catalog(); len(got.Kinds) != 1 {
			t.Errorf("meanwhile the catalog is %+v", got)
		}
		close(release)
		feed.want(t, "kind Absent")
	})
}

func TestAWatcherThatIsStoppingChangesNoRecord(t *testing.T) {
	inBubble(t, func(t *testing.T, kinds *lifecycle, feed *notingFeed) {
		lead(kinds)
		ended, cancel := context.WithCancel(t.Context())
		cancel()
		kinds.change(ended, install)
		feed.want(t)
	})
}
