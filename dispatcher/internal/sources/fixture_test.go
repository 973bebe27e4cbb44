package sources_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/crdbus/crdbus/dispatcher/internal/sources"
	"github.com/crdbus/crdbus/internal/protocol"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const classPath = "spec.class"

var (
	sites     = protocol.Ref{Kind: "Site"}
	siteWatch = protocol.WatchID{Epoch: 1, Count: 1}
)

// fixture is all that surrounds one controller's Set: the catalog, the queue and the bus.
type fixture struct {
	*sources.Set
	t      *testing.T
	now    time.Time
	feeds  *sources.Feeds
	claims sources.Claims
	kind   protocol.Kind
	epoch  uint64

	routers  int
	sequence uint64
	woken    []protocol.Wake
	// pages, tasks and replays are the requests that have been made. A request's ID is its place there, from 1.
	pages   []protocol.KeysRequest
	tasks   []protocol.RoutingTask
	replays []protocol.HistoryRequest
}

func newFixture(t *testing.T) *fixture {
	f := &fixture{t: t, epoch: 1, now: time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC), kind: protocol.Kind{
		KindID: protocol.KindID{Resource: "sites"}, Kind: "Site", Watch: 1, Paths: []string{classPath},
		Condition: protocol.Condition{State: protocol.Established},
	}}
	f.feeds = sources.NewFeeds(f)
	f.Set = sources.NewSet("sites", f.feeds)
	return f
}

func (f *fixture) Lookup(protocol.Ref) protocol.Kind { return f.kind }
func (f *fixture) Revision() protocol.CatalogRevision {
	return protocol.CatalogRevision{Epoch: f.epoch}
}

func (f *fixture) AskForPage(request protocol.KeysRequest) uint64 {
	f.pages = append(f.pages, request)
	return uint64(len(f.pages))
}

func (f *fixture) AskForHistory(request protocol.HistoryRequest) uint64 {
	f.replays = append(f.replays, request)
	return uint64(len(f.replays))
}

func (f *fixture) GrantRouting(_ *sources.Build, task protocol.RoutingTask, _ string, _ []protocol.Token) (protocol.Token, bool) {
	f.tasks = append(f.tasks, task)
	return protocol.Token{Count: uint64(len(f.tasks))}, true
}

func (f *fixture) Routers(*sources.Build) int { return f.routers }

// recorder is a queue that only notes the wake-ups.
type recorder struct{ woken *[]protocol.Wake }

func (r recorder) Wake(wake protocol.Wake, _ time.Time) { *r.woken = append(*r.woken, wake) }
func (r recorder) Resync(key protocol.Key, _ string, now time.Time) {
	r.Wake(protocol.Wake{Key: key, Resync: true}, now)
}
func (recorder) Observe(protocol.Object, bool, time.Time) bool { return false }
func (recorder) Unmet(uint64) []protocol.Wake                  { return nil }
func (recorder) StopWaiting(protocol.Key)                      {}
func (recorder) Reconsider(protocol.Key)                       {}
func (recorder) ReconsiderAll()                                {}

func (f *fixture) keys() sources.Keys { return recorder{&f.woken} }

func spec(name string, classes ...string) protocol.Controller {
	declared := protocol.Controller{Name: name, Sources: []protocol.Source{{Role: protocol.For, Ref: sites}}, Finalizers: []string{name}}
	if len(classes) > 0 {
		declared.Claim = &protocol.Claim{Path: classPath, Values: classes}
	}
	return declared
}

func (f *fixture) add(declared protocol.Controller) *sources.Build {
	build := f.AddBuild(declared, f.now)
	f.refresh()
	return build
}

func (f *fixture) refresh() {
	f.claims.Arrange(slices.Values([]*sources.Set{f.Set}))
	resync, _ := f.Refresh()
	if resync {
		f.Resync("")
	}
}

func site(name, class string, finalizers ...string) protocol.Object {
	return protocol.Object{Key: protocol.Key{Name: name}, UID: "uid", Fields: map[string]string{classPath: class}, Finalizers: finalizers}
}

func (f *fixture) event(object protocol.Object) {
	f.sequence++
	event := &protocol.Event{Type: protocol.Modified, Epoch: 1, Watch: 1, Sequence: f.sequence, Through: 100 + f.sequence, Object: object}
	f.feeds.Event(event)
	f.Event(event, f.keys(), f.now)
}

// scan answers every request for a page with the same one, and says how many there were.
func (f *fixture) scan(page protocol.KeysPage) int {
	asked := len(f.pages)
	f.Advance(f, f.now)
	for id := asked + 1; id <= len(f.pages); id++ {
		f.Scanned(uint64(id), page, f.keys(), f.now)
	}
	return len(f.pages) - asked
}

// replay answers the next request for history, and returns it.
func (f *fixture) replay(page *protocol.History) (_ protocol.HistoryRequest, resync bool) {
	f.t.Helper()
	asked := len(f.replays)
	f.Advance(f, f.now)
	if len(f.replays) != asked+1 {
		f.t.Fatalf("the history was asked for %d times, want once", len(f.replays)-asked)
	}
	return f.replays[asked], f.Replayed(uint64(len(f.replays)), page, f.keys(), f.now)
}

func lastPage(objects ...protocol.Object) protocol.KeysPage {
	return protocol.KeysPage{Objects: objects}
}

// route gives the next routing task a report, and returns the task.
func (f *fixture) route(report protocol.Report) (_ protocol.RoutingTask, resync bool) {
	f.t.Helper()
	granted := len(f.tasks)
	f.Advance(f, f.now)
	if len(f.tasks) != granted+1 {
		f.t.Fatalf("%d routing tasks were granted, want one", len(f.tasks)-granted)
	}
	report.Token = protocol.Token{Count: uint64(len(f.tasks))}
	return f.tasks[granted], f.Routed(&report, f.keys(), f.now)
}

func (f *fixture) expectWoken(want string) {
	f.t.Helper()
	var got []string
	for _, wake := range f.woken {
		got = append(got, wake.Name)
	}
	if !slices.Equal(got, strings.Fields(want)) {
		f.t.Fatalf("woke %q, want %q", got, want)
	}
	f.woken = nil
}
