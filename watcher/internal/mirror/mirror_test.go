package mirror_test

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/watcher/internal/mirror"
	"github.com/crdbus/crdbus/watcher/internal/mirror/mirrortest"
	"github.com/crdbus/crdbus/watcher/internal/store"
)

const maxBytes = 100_000

var (
	errForbidden = apierrors.NewForbidden(schema.GroupResource{}, "", errors.New("no"))
	errNotFound  = apierrors.NewNotFound(schema.GroupResource{}, "")
	errBusy      = apierrors.NewTooManyRequests("busy", 1)
	errStarting  = apierrors.NewTooManyRequests("storage is (re)initializing", 1)
	errRefused   = errors.New("connection refused")
	errExpired   = apierrors.NewResourceExpired("too old")
)

type (
	counts = mirrortest.Counts
	faults = mirrortest.Faults
)

// fixture is a mirror of a kind that starts with the object "a".
type fixture struct {
	t      *testing.T
	server *mirrortest.Server
	store  *store.Store
	mirror *mirror.Mirror
	fence  mirror.LatestFence

	mu      sync.Mutex
	events  []string
	reports []string
}

// inBubble runs a test on the fake clock, with a mirror that has not yet started.
func inBubble(t *testing.T, test func(*testing.T, *fixture)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		server := &mirrortest.Server{}
		server.Put("a", "first")
		test(t, newFixture(t, server, 0))
	})
}

func newFixture(t *testing.T, server *mirrortest.Server, since uint64) *fixture {
	f := &fixture{t: t, server: server}
	f.store = store.New(store.Options{Custom: true, Announce: func(event protocol.Event, _ document.Document) string {
		f.note(&f.events, fmt.Sprint(event.Sequence, " ", event.Type, " ", event.Object.Name))
		return ""
	}})
	f.mirror = mirror.New(mirror.Options{
		Source: f.server, Store: f.store, Fence: &f.fence, MaxBytes: maxBytes, Since: since,
		Report: func(c protocol.Condition) { f.note(&f.reports, describe(c)) },
	})
	return f
}

// retrying describes a kind that is established, and says why its changes wait.
const retrying = "Established, with a message"

func describe(c protocol.Condition) string {
	if c.State == protocol.Established && c.Message != "" {
		return retrying
	}
	return strings.TrimSpace(fmt.Sprint(c.State, " ", c.Reason))
}

func (f *fixture) note(list *[]string, text string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	*list = append(*list, text)
}

// start runs the mirror until the test ends.
func (f *fixture) start() {
	var running sync.WaitGroup
	running.Go(func() { f.mirror.Run(f.t.Context()) })
	f.t.Cleanup(running.Wait)
	synctest.Wait()
}

// startServing starts the mirror, and forgets the requests and the report of its start.
func (f *fixture) startServing() {
	f.t.Helper()
	f.start()
	f.server.Counts()
	f.wantReports("Established")
}

func pass(length time.Duration) {
	time.Sleep(length)
	synctest.Wait()
}

// want compares what was noted since the last call. Repeats count as one.
func (f *fixture) want(what string, list *[]string, want []string) {
	f.t.Helper()
	f.mu.Lock()
	defer f.mu.Unlock()
	if got := slices.Compact(*list); !slices.Equal(got, want) {
		f.t.Errorf("got %s %q, want %q", what, got, want)
	}
	*list = nil
}

func (f *fixture) wantEvents(want ...string)  { f.t.Helper(); f.want("events", &f.events, want) }
func (f *fixture) wantReports(want ...string) { f.t.Helper(); f.want("reports", &f.reports, want) }

func (f *fixture) wantRequests(want counts) {
	f.t.Helper()
	if got := f.server.Counts(); got != want {
		f.t.Errorf("got requests %+v, want %+v", got, want)
	}
}

// read gives the spec of each object, or "refused".
func (f *fixture) read(read protocol.Read) string {
	all, _ := document.Compile(protocol.KindID{}, protocol.Filter{})
	answer, bodies := f.mirror.Read(f.t.Context(), &read, all)
	if answer.Refused {
		return "refused"
	}
	for i, body := range bodies {
		bodies[i] = document.Document(body).Field("spec")
	}
	return strings.Join(bodies, " ")
}

func (f *fixture) wantRead(read protocol.Read, want string) {
	f.t.Helper()
	if got := f.read(read); got != want {
		f.t.Errorf("read %q, want %q", got, want)
	}
}

func (f *fixture) wantList(want string) { f.t.Helper(); f.wantRead(protocol.Read{}, want) }

func (f *fixture) putMany(count int) {
	for i := range count {
		f.server.Put(fmt.Sprint("many-", i), "")
	}
}

func TestAMirrorListsEveryPageAndThenFollowsTheWatch(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		f.putMany(2 * mirrortest.PageSize)
		f.start()
		f.wantRequests(counts{Pages: 3, Watches: 1})
		f.wantReports("Established")
		f.server.Put("b", "")
		f.server.Delete("a")
		synctest.Wait()
		f.wantEvents("1 added b", "2 deleted a")
		if got := f.store.Len(); got != 2*mirrortest.PageSize+1 {
			t.Errorf("the store has %d objects", got)
		}
	})
}

func TestAWatchThatEndsIsResumedWithNoListAndNoGap(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		f.startServing()
		f.server.EndWatches(io.EOF)
		f.server.Put("a", "second")
		pass(time.Second)
		f.wantRequests(counts{VersionLists: 1, CountsAt: 1, Watches: 1})
		f.wantEvents("1 modified a")

		pass(time.Hour)
		if got := f.server.Counts(); got.Pages != 0 || got.Watches < 5 || got.Watches > 12 {
			t.Errorf("a quiet hour took %+v", got)
		}
		f.wantReports("Established")
	})
}

func TestAnExpiredWatchLeadsQuietlyToAListOfTheDifferences(t *testing.T) {
	inBubble(t, func(_ *testing.T, f *fixture) {
		f.server.Put("same", "same")
		f.startServing()
		f.server.EndWatches(errExpired)
		f.server.Delete("a")
		f.server.Put("b", "new")
		synctest.Wait()
		f.wantList("first same")
		pass(time.Second)
		f.wantList("new same")
		f.wantEvents("1 added b", "2 deleted a")
		f.wantRequests(counts{Pages: 1, Watches: 1})
		f.wantReports("Established")
	})
}

func TestARestoredServerIsListedAgain(t *testing.T) {
	inBubble(t, func(_ *testing.T, f *fixture) {
		f.server.Put("a", "second")
		f.startServing()
		f.server.Restore(0)
		f.server.Put("b", "restored")
		pass(time.Second)
		f.server.Put("c", "later")
		synctest.Wait()
		f.wantList("restored later")
	})
}

func TestEachFailureHasItsConditionAndEndsByItself(t *testing.T) {
	for name, test := range map[string]struct {
		err           error
		atOnce, later []string
	}{
		"forbidden":   {errForbidden, []string{"Unavailable Forbidden"}, []string{"Unavailable Forbidden"}},
		"unreachable": {errRefused, nil, []string{retrying, "Unknown Unreachable"}},
		"conversion": {
			errors.New("conversion webhook for x failed"), []string{"Unavailable ConversionFailing"}, []string{"Unavailable ConversionFailing"},
		},
		"not found": {errNotFound, nil, []string{"Pending NotEstablished"}},
		"busy":      {errBusy, nil, []string{retrying, "Unknown Unreachable"}},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, f *fixture) {
				f.startServing()
				f.server.SetFaults(faults{ListErr: test.err})
				f.server.EndWatches(io.EOF)
				pass(time.Second)
				f.wantReports(test.atOnce...)
				pass(time.Minute)
				f.wantReports(test.later...)
				if got := f.server.Counts(); got.Pages+got.VersionLists > 80 {
					t.Errorf("a minute of failures took %+v", got)
				}

				f.server.SetFaults(faults{})
				pass(4 * time.Second)
				f.wantReports("Established")
				f.wantList("first")
			})
		})
	}
}

func TestANewKindsFirstRefusalsCostLittleTimeAndNoReport(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		f.server.SetFaults(faults{ListErr: errNotFound})
		f.start()
		pass(10 * time.Millisecond)
		f.server.SetFaults(faults{ListErr: errStarting})
		pass(20 * time.Millisecond)
		f.server.SetFaults(faults{WatchErr: errBusy})
		pass(100 * time.Millisecond)
		f.server.Counts()
		f.server.SetFaults(faults{})
		pass(300 * time.Millisecond)
		f.wantReports("Established")
		if got := f.server.Counts(); got.Pages != 0 {
			t.Errorf("a watch that was put off cost another list: %+v", got)
		}
	})
}

func TestNothingIsListedWhileWatchesAreForbidden(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		f.server.SetFaults(faults{WatchErr: errForbidden})
		f.start()
		f.server.Put("a", "second")
		pass(time.Minute)
		f.wantReports("Unavailable Forbidden")
		f.wantList("refused")
		if got := f.server.Counts(); got.Pages != 1 {
			t.Errorf("got %+v", got)
		}

		f.server.SetFaults(faults{})
		pass(7 * time.Second)
		f.wantRequests(counts{Pages: 1, Watches: 2})
		f.wantList("second")
	})
}

func TestOnlyASlowFirstListIsReportedAsListing(t *testing.T) {
	for delay, want := range map[time.Duration][]string{time.Second: {"Established"}, 3 * time.Second: {"Pending Listing", "Established"}} {
		inBubble(t, func(_ *testing.T, f *fixture) {
			f.server.SetFaults(faults{ListDelay: delay})
			f.start()
			pass(time.Minute)
			f.wantReports(want...)
		})
	}
}

func TestAKindThatOutgrowsItsLimitIsDroppedAndRarelyTriedAgain(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		f.startServing()
		f.server.Put("huge", strings.Repeat("x", maxBytes))
		pass(90 * time.Second)
		f.wantReports("Unavailable TooLarge")
		f.wantRequests(counts{Pages: 1})
		f.wantEvents("1 added huge")
		if f.store.Bytes() != 0 {
			t.Errorf("%d bytes are still stored", f.store.Bytes())
		}

		f.server.Delete("huge")
		pass(time.Minute)
		f.wantList("first")
	})
}
