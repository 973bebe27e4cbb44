package leases_test

import (
	"fmt"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/crdbus/crdbus/dispatcher/internal/leases"
	"github.com/crdbus/crdbus/internal/protocol"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const length = 2 * time.Second

func at(seconds float64) time.Time {
	return time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC).Add(time.Duration(seconds * float64(time.Second)))
}

func on(name string) protocol.Lease {
	return protocol.LeaseOn("sites", protocol.Key{Name: name})
}

// newWorker has sent one heartbeat, at time zero.
func newWorker() (*leases.Table, *leases.Worker) {
	table := leases.NewTable(2)
	w := table.Meet("w", at(0))
	hear(w, at(0))
	return table, w
}

func hear(w *leases.Worker, now time.Time) {
	w.Hear(&protocol.Heartbeat{Sequence: w.Heartbeat + 1, Offers: map[string]protocol.KindID{"sites": {}}}, now)
}

func TestALeaseIsTimedFromTheLastHeartbeatThatCoversIt(t *testing.T) {
	table, w := newWorker()
	renewed, lost := table.Grant(w, on("a"), length), table.Grant(w, on("b"), length)
	hear(w, at(1))
	renewed.Renew(true, at(1))
	for now, want := range map[float64]int{1.9: 0, 2: 1, 2.9: 1, 3: 2} {
		if got := w.Expired(at(now)); len(got) != want {
			t.Errorf("at %v s, %d have expired, want %d", now, len(got), want)
		}
	}
	if !w.MayHaveStarted(renewed) || w.MayHaveStarted(lost) {
		t.Error("only a grant that later heartbeats left out is known not to have started")
	}
	table.Extend(at(10))
	if got := w.Expired(at(11.9)); len(got) > 0 {
		t.Errorf("%d expired after an extension", len(got))
	}
}

func TestALateHeartbeatChangesNothing(t *testing.T) {
	_, w := newWorker()
	heard := w.Hear(&protocol.Heartbeat{Sequence: 1, Draining: true}, at(5))
	if heard || w.Draining || w.Alive(length, at(5)) {
		t.Errorf("the worker is now %+v", w)
	}
}

func TestRoutingTasksTakeNoRoomAndAreNotOnTheEmptyKey(t *testing.T) {
	table, w := newWorker()
	table.Grant(w, protocol.Lease{Controller: "sites"}, length)
	if !w.HasRoom("sites", 1) || table.OnKey("sites", protocol.Key{}) != nil || len(table.HandOver()) > 0 {
		t.Fatal("a routing task counts as a key")
	}
	empty := table.Grant(w, on(""), length)
	if w.HasRoom("sites", 1) || table.OnKey("sites", protocol.Key{}) != empty || len(table.HandOver()) != 1 {
		t.Fatal("the empty key does not count as a key")
	}
	table.End(empty)
	if !w.HasRoom("sites", 1) || w.HasRoom("not offered", 1) {
		t.Error("the room is wrong after the lease ended")
	}
}

func TestAnUndeliveredMessageMakesItsWorkerUnresponsive(t *testing.T) {
	table, w := newWorker()
	earlier, first, second := table.Grant(w, on("a"), length), table.Grant(w, on("b"), length), table.Grant(w, on("c"), length)
	earlier.Message, first.Message, second.Message = earlier.Token, first.Token, first.Token
	if got := table.Undelivered(first.Token); len(got) != 2 || got[0] != first || got[1] != second {
		t.Errorf("got %+v", got)
	}
	if w.Responsive(length, at(0)) {
		t.Error("it is still responsive")
	}
	hear(w, at(1))
	if !w.Responsive(length, at(1.9)) || w.Responsive(length, at(2)) {
		t.Error("it should be responsive for half a lease after a heartbeat")
	}
}

func TestAnAdoptedLeaseIsProvisionalUntilTheTakeoverEnds(t *testing.T) {
	table, w := newWorker()
	listed := on("a")
	listed.Token = protocol.Token{Epoch: 1, Count: 5}
	adopted := table.Adopt(w, listed, length, at(0))
	earlier, later := protocol.Token{Epoch: 1, Count: 4}, protocol.Token{Epoch: 1, Count: 6}
	if confirmed := adopted.Renew(false, at(1)); confirmed || adopted.YieldsTo(earlier) || !adopted.YieldsTo(later) {
		t.Error("during the takeover, it should be unconfirmed and yield only to a later token")
	}
	if confirmed := adopted.Renew(true, at(2)); !confirmed || adopted.YieldsTo(later) {
		t.Error("after the takeover, it should be confirmed and yield to nothing")
	}
}

func TestAHandedLeaseGetsAWholeLength(t *testing.T) {
	table, w := newWorker()
	granted := table.Grant(w, on("a"), length)
	next := leases.NewTable(3)
	handed := table.HandOver()[0]
	if first, again := next.Inherit(handed, at(1)), next.Inherit(handed, at(1)); !first || again {
		t.Fatalf("inherited: %v, and again: %v", first, again)
	}
	w = next.Worker("w")
	if w.Lease(granted.Token) == nil || len(w.Expired(at(2.9))) > 0 || len(w.Expired(at(3))) != 1 {
		t.Errorf("the successor has %+v", w.Leases())
	}
	if w.Gone(at(60)) {
		t.Error("a worker that holds a lease counts as gone")
	}
}

func TestKeysShareAFenceUntilItIsIssued(t *testing.T) {
	fences := leases.NewFences(2)
	count := func(name string) uint64 {
		fence, _ := fences.ForGrant("sites", protocol.Key{Name: name}, at(0))
		return fence.Count
	}
	require := func(name string) { fences.Require("sites", protocol.Key{Name: name}) }
	require("a")
	require("b")
	if fences.Issued().Count != 0 {
		t.Error("a fence was issued before any grant carried it")
	}
	a := count("a")
	require("c")
	if got, want := [...]uint64{a, count("c"), count("b"), count("other")}, [...]uint64{1, 2, 1, 0}; got != want {
		t.Errorf("the fences are %v, want %v", got, want)
	}
	for i := range 5000 {
		require(fmt.Sprint(i))
	}
	if got := count("0"); got != 3 {
		t.Errorf("after an overflow, a key has fence %d", got)
	}
}

func TestControllersShareAFenceThatWasIssuedLateEnough(t *testing.T) {
	fences := leases.NewFences(2)
	fences.RequireForAll("first", at(0), at(1))
	fences.RequireForAll("second", at(0), at(2))
	fences.RequireForAll("third", at(1), at(2))
	for controller, want := range map[string]uint64{"first": 1, "second": 1, "third": 2} {
		if got, _ := fences.ForGrant(controller, protocol.Key{}, at(2)); got.Count != want {
			t.Errorf("%s has fence %d, want %d", controller, got.Count, want)
		}
	}
}
