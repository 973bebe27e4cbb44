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
			epoch: 1, feed: feed, watches: objects, reconnects: func() uint64 { return 0 },
			rediscover: notify.NewSignal(), log: slog.New(slog.DiscardHandler),
		}), feed)
	})
}

func TestNothingIsPublishedOrAnsweredBeforeTheCatalogIsFilled(t *testing.T) {
	inBubble(t, func(t *testing.T, kinds *lifecycle, feed *notingFeed) {
		kinds.change(t.Context(), install)
		kinds.SetDemand(t.Context(), thingsWanted)
		if early := kinds.Catalog(); len(early.Kinds) != 0 {
			t.Errorf("answered %+v", early)
		}
		kinds.beginPublishing()
		kinds.storeAll()
		kinds.publishPulse()
		feed.want(t, "repeat Established", "store Established", "pulse: revision 2, demand 0, map[]")
	})
}

func TestAKindsObjectsComeBeforeItIsEstablishedAndGoBeforeItIsAbsent(t *testing.T) {
	inBubble(t, func(t *testing.T, kinds *lifecycle, feed *notingFeed) {
		kinds.beginPublishing()
		kinds.SetDemand(t.Context(), thingsWanted)
		feed.want(t, "kind Absent")
		kinds.change(t.Context(), install)
		synctest.Wait()
		// The first list runs beside the change that started it, so its events may come first.
		if pending := slices.Index(feed.lines, "kind Pending"); pending >= 0 {
			feed.lines = slices.Delete(feed.lines, pending, pending+1)
		}
		feed.want(t, "added a", "kind Established")
		kinds.change(t.Context(), uninstall)
		kinds.publishPulse()
		feed.want(t, "deleted a", "kind Absent", "pulse: revision 4, demand 1, map[1:2]")
	})
}

func TestPulsesGoOnWhileAChangeWaitsForAStore(t *testing.T) {
	inBubble(t, func(t *testing.T, kinds *lifecycle, feed *notingFeed) {
		kinds.change(t.Context(), install)
		kinds.beginPublishing()
		kinds.SetDemand(t.Context(), thingsWanted)
		feed.want(t, "repeat Established", "kind Established")

		release := make(chan struct{})
		feed.afterEvent = func() { <-release }
		go kinds.change(t.Context(), uninstall)
		feed.want(t, "deleted a")
		kinds.publishPulse()
		feed.want(t, "pulse: revision 3, demand 1, map[1:0]")
		close(release)
		feed.want(t, "kind Absent")
	})
}

func TestATermThatIsEndingChangesNoRecord(t *testing.T) {
	inBubble(t, func(t *testing.T, kinds *lifecycle, feed *notingFeed) {
		kinds.beginPublishing()
		ended, cancel := context.WithCancel(t.Context())
		cancel()
		kinds.change(ended, install)
		feed.want(t)
	})
}
