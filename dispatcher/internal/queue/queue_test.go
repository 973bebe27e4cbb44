package queue_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/crdbus/crdbus/dispatcher/internal/queue"
	"github.com/crdbus/crdbus/internal/protocol"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	start  = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	policy = queue.Policy{MinBackoff: time.Second, MaxBackoff: 4 * time.Second}
	themes = protocol.Ref{Kind: "Theme"}
)

// cluster has one kind, and is deleting the objects whose names start with x.
type cluster struct{ themes protocol.State }

func (c *cluster) Kind(protocol.Ref) protocol.Kind {
	return protocol.Kind{Condition: protocol.Condition{State: c.themes}}
}

func (*cluster) Deleting(key protocol.Key) bool { return strings.HasPrefix(key.Name, "x") }

func (*cluster) Interests(protocol.Key) []protocol.Interest { return nil }
func (*cluster) LatestScan() uint64                         { return 0 }

type fixture struct {
	*queue.Queue
	t       *testing.T
	cluster *cluster
	now     time.Time
}

func newFixture(t *testing.T) *fixture {
	c := &cluster{themes: protocol.Absent}
	return &fixture{Queue: queue.New("sites", c), t: t, cluster: c, now: start}
}

func key(name string) protocol.Key { return protocol.Key{Name: name} }

func anyRoom(queue.Lane) queue.Room { return queue.RoomForAny }

func (f *fixture) wake(names string) {
	for name := range strings.FieldsSeq(names) {
		f.Wake(protocol.Wake{Key: key(name)}, f.now)
	}
}

func (f *fixture) resync(names string) {
	for name := range strings.FieldsSeq(names) {
		f.Wake(protocol.Wake{Key: key(name), Resync: true}, f.now)
	}
}

// expectStarts starts every key that there is room for, and checks which they were.
func (f *fixture) expectStarts(room func(queue.Lane) queue.Room, want string) {
	f.t.Helper()
	f.FireDue(f.now)
	var got []string
	for turn, ok := f.Next(room); ok; turn, ok = f.Next(room) {
		f.Start(turn.Key)
		got = append(got, turn.Key.Name)
	}
	if !slices.Equal(got, strings.Fields(want)) {
		f.t.Fatalf("started %q, want %q", got, want)
	}
}

func (f *fixture) finish(name string, report protocol.Report) bool {
	report.Key = key(name)
	return f.Finish(&report, policy, f.now)
}

func (f *fixture) expectState(name string, want protocol.KeyState) {
	f.t.Helper()
	if record, _ := f.Record(key(name)); record.State != want {
		f.t.Fatalf("%s is %q, want %q", name, record.State, want)
	}
}

var failure = protocol.Report{Outcome: protocol.Failed, Error: "oops"}

func TestWakeUpsMergeAndNeverOverlapARun(t *testing.T) {
	f := newFixture(t)
	f.wake("a b a")
	f.expectStarts(anyRoom, "a b")
	f.wake("a a")
	f.expectStarts(anyRoom, "")
	f.finish("a", protocol.Report{})
	f.finish("b", protocol.Report{})
	f.expectStarts(anyRoom, "a")
	if _, known := f.Record(key("b")); known {
		t.Error("an idle key is still kept")
	}
}

func TestNoClassStarvesAnother(t *testing.T) {
	f := newFixture(t)
	f.resync("r1 r2")
	f.wake("c1 c2 c3 c4 c5 c6 c7 x1 x2")
	f.expectStarts(anyRoom, "x1 c1 x2 c2 c3 c4 c5 r1 c6 c7 r2")
}

func TestAResyncSkipsKeysThatHaveRunOrBackOff(t *testing.T) {
	f := newFixture(t)
	f.wake("failed")
	f.expectStarts(anyRoom, "failed")
	f.finish("failed", failure)
	f.BeginResync()
	f.wake("ran")
	f.expectStarts(anyRoom, "ran")
	f.finish("ran", protocol.Report{})
	f.resync("failed ran other")
	f.expectStarts(anyRoom, "other")
	f.Resync(key("ran"), "", f.now)
	f.expectStarts(anyRoom, "ran")
}

func TestBackOffDoublesUpToItsBound(t *testing.T) {
	f := newFixture(t)
	f.wake("a")
	for _, want := range []time.Duration{time.Second, 2 * time.Second, 4 * time.Second, 4 * time.Second} {
		f.expectStarts(anyRoom, "a")
		f.finish("a", failure)
		if got := f.NextDue().Sub(f.now); got != want {
			t.Fatalf("backs off for %s, want %s", got, want)
		}
		f.now = f.NextDue()
	}
}

func TestAWakeUpLeavesTheTimer(t *testing.T) {
	f := newFixture(t)
	f.Wake(protocol.Wake{Key: key("a"), After: time.Minute}, f.now)
	f.wake("a")
	f.expectStarts(anyRoom, "a")
	f.finish("a", protocol.Report{})
	f.expectState("a", protocol.KeyTimed)
	f.now = f.now.Add(time.Minute)
	f.expectStarts(anyRoom, "a")
}

func TestAReplacedObjectInheritsNothing(t *testing.T) {
	f := newFixture(t)
	f.Wake(protocol.Wake{Key: key("a"), UID: "1"}, f.now)
	f.expectStarts(anyRoom, "a")
	f.Observe(protocol.Object{Key: key("a"), UID: "2"}, false, f.now)
	if counted := f.finish("a", failure); counted {
		t.Error("the old object's failure counted")
	}
	f.expectStarts(anyRoom, "a")
}

func TestAKeyThatIsMovedAsideHoldsUpNoOther(t *testing.T) {
	const aside queue.Lane = "aside"
	onlyCommon := func(lane queue.Lane) queue.Room {
		if lane == queue.Common {
			return queue.RoomForAny
		}
		return queue.NoRoom
	}
	f := newFixture(t)
	f.wake("a b c d e f")
	for _, name := range []string{"a", "b", "c"} {
		f.MoveAside(key(name), aside)
	}
	f.Reconsider(key("b"))
	f.expectStarts(onlyCommon, "b d e f")
	f.wake("g")
	f.ReconsiderAll()
	f.expectStarts(onlyCommon, "a c g")

	f.wake("h i j k")
	f.MoveAside(key("h"), aside)
	f.MoveAside(key("i"), aside)
	f.expectStarts(anyRoom, "h j i k")
}

func TestAClosedGateStoresAllButDeletions(t *testing.T) {
	f := newFixture(t)
	f.wake("a x")
	f.CloseGate([]protocol.Ref{themes})
	if got := f.TakeUnsaved(nil, 10); len(got) != 1 || got[0].Key != key("a") || got[0].State != protocol.KeyGated {
		t.Fatalf("stored %+v", got)
	}
	f.expectStarts(func(queue.Lane) queue.Room { return queue.RoomForDeletions }, "x")

	f.now = f.now.Add(time.Minute)
	f.OpenGate("arrival", f.now)
	if _, wait := f.Start(key("a")); !wait.Since.Equal(start) || !wait.Queued().Equal(f.now) || !slices.Equal(wait.Causes, []string{"arrival"}) {
		t.Errorf("it waited %+v", wait)
	}
	f.finish("a", protocol.Report{})
	if got := f.TakeUnsaved(nil, 10); len(got) != 1 || got[0].State != protocol.KeyIdle {
		t.Errorf("its record is not removed: %+v", got)
	}
}

func TestAParkedKeyIsNoFailureAndWakesWithItsKind(t *testing.T) {
	f := newFixture(t)
	f.wake("a b")
	f.expectStarts(anyRoom, "a b")
	f.finish("a", protocol.Report{Outcome: protocol.Parked, Error: "no themes", Missing: []protocol.Ref{themes, themes}})
	f.finish("b", failure)
	if got := f.Failures(5); len(got) != 1 || got[0].Key != key("b") {
		t.Errorf("the failures are %+v", got)
	}
	f.Unpark("", f.now)
	f.expectState("a", protocol.KeyParked)
	f.cluster.themes = protocol.Established
	f.Unpark("", f.now)
	f.expectStarts(anyRoom, "a")
}

func TestWhatIsStoredComesBack(t *testing.T) {
	f := newFixture(t)
	claimed := protocol.Claimed{Path: "spec.class", Value: "red"}
	f.Wake(protocol.Wake{Key: key("retrying"), Claimed: claimed}, f.now)
	f.wake("timed parked")
	f.expectStarts(anyRoom, "retrying timed parked")
	f.finish("retrying", failure)
	f.finish("timed", protocol.Report{After: time.Minute})
	f.finish("parked", protocol.Report{Missing: []protocol.Ref{themes}})
	f.WakeDurably(protocol.Wake{}, f.now)

	next := newFixture(t)
	for _, record := range f.TakeUnsaved(nil, 10) {
		next.Restore(&record, next.now)
	}
	if want := (protocol.KeyCounts{Retrying: 1, Timed: 1, Parked: 1, Queued: 1}); next.Counts() != want {
		t.Errorf("restored %+v, want %+v", next.Counts(), want)
	}
	if record, _ := next.Record(key("retrying")); record.Claimed != claimed || record.Attempts != 1 {
		t.Errorf("restored %+v", record)
	}
	if again := next.TakeUnsaved(nil, 10); len(again) > 0 {
		t.Errorf("wrote again what is stored already: %+v", again)
	}
	next.MarkAllUnsaved()
	if again := next.TakeUnsaved(nil, 10); len(again) != 3 {
		t.Errorf("after a loss, wrote %+v", again)
	}
}

// Records of the first release do not say by which value a key was claimed.
func TestARestoredRetryIsKeptThoughItsClaimIsUnknown(t *testing.T) {
	f := newFixture(t)
	f.Restore(&protocol.KeyRecord{Key: key("a"), State: protocol.KeyRetrying, Attempts: 2, RetryAt: start}, f.now)
	f.FireDue(f.now)
	if turn, _ := f.Next(anyRoom); !turn.Claimed.Kept {
		t.Errorf("got %+v", turn)
	}
}
