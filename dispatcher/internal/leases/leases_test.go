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

// newWorker has sent one heartbeat, at time zero, and is on the stored roster.
func newWorker() (*leases.Table, *leases.Worker) {
	table := leases.NewTable(2)
	w := table.Meet("w", at(0))
	hear(table, w, at(0))
	table.Enrol(w, []protocol.Controller{{Name: "sites", Lease: length}}, at(0))
	storeRoster(table)
	return table, w
}

func hear(table *leases.Table, w *leases.Worker, now time.Time) {
	table.Hear(w, &protocol.Heartbeat{Sequence: w.Heartbeat + 1, Epoch: 2, Offers: map[string]protocol.KindID{"sites": {}}}, now)
}

func storeRoster(table *leases.Table) []string {
	roster, _ := table.TakeRoster()
	table.RosterStored(roster)
	return roster
}

// expiredAt counts a worker's expired leases, after a probe that finds its connection closed, if it is.
func expiredAt(table *leases.Table, w *leases.Worker, seconds float64, closed bool) int {
	if probe, due := table.Probe(w, at(seconds)); due && closed {
		table.Undelivered(probe, at(seconds))
	}
	return len(w.Expired(at(seconds)))
}

func TestHowLongASilentWorkerKeepsALease(t *testing.T) {
	for name, test := range map[string]struct {
		length, age time.Duration
		closed      bool
		want        float64
	}{
		"paused":                     {length, 0, false, 15},
		"paused, with a long lease":  {time.Minute, 0, false, 60},
		"killed":                     {length, time.Second, true, 2},
		"killed, after a while":      {length, 5 * time.Second, true, 5},
		"killed, after a long while": {length, time.Hour, true, 14},
		"killed, with a long lease":  {time.Minute, time.Hour, true, 60},
	} {
		table, w := newWorker()
		l := table.Grant(w, on("a"), test.length)
		w.Renew(l, protocol.HeldLease{Age: test.age})
		if expiredAt(table, w, test.want-0.1, test.closed) != 0 || expiredAt(table, w, test.want, test.closed) != 1 || !w.FellSilentWith(l) {
			t.Errorf("%s: the lease does not expire at %v s", name, test.want)
		}
	}
}

func TestAConnectionMustStillBeClosedWhenTheTimeIsUp(t *testing.T) {
	table, w := newWorker()
	table.Grant(w, on("a"), length)
	if expiredAt(table, w, 1, true)+expiredAt(table, w, 3, false) > 0 {
		t.Error("a worker that has reconnected lost its lease")
	}
}

func TestAGrantThatHeartbeatsLeaveOutWasLost(t *testing.T) {
	table, w := newWorker()
	lost := table.Grant(w, on("a"), length)
	hear(table, w, at(1))
	if expiredAt(table, w, 8, false) > 0 {
		t.Error("it expired, although it may have arrived just before the worker paused")
	}
	hear(table, w, at(8))
	if expiredAt(table, w, 8, false) != 1 || w.FellSilentWith(lost) {
		t.Error("it should be known never to have started")
	}
}

func TestADeathCountsAlthoughTheLastHeartbeatCrossedTheGrant(t *testing.T) {
	for _, heard := range []float64{0.5, 1.2} {
		table, w := newWorker()
		l := table.Grant(w, on("a"), length)
		hear(table, w, at(heard))
		if expiredAt(table, w, 2, true) != 1 || !w.FellSilentWith(l) {
			t.Errorf("heard at %v s: the key may be what killed the worker, so its lease should expire and count", heard)
		}
	}
}

func TestAGrantToAPausedWorkerOutlastsItsFirstHeartbeat(t *testing.T) {
	table, w := newWorker()
	table.Grant(w, on("a"), length)
	hear(table, w, at(8))
	if expiredAt(table, w, 8, false) > 0 {
		t.Error("it expired, although the worker may have sent that heartbeat before it read the grant")
	}
}

func TestTheDispatchersOwnAbsenceDoesNotCount(t *testing.T) {
	table, w := newWorker()
	table.Grant(w, on("a"), length)
	table.Postpone(10 * time.Second)
	if expiredAt(table, w, 11.9, true) != 0 || expiredAt(table, w, 12, true) != 1 {
		t.Error("after a pause of 10 s, the lease should expire at 12 s")
	}
	table.Excuse(at(20))
	if expiredAt(table, w, 34.9, true) != 0 || expiredAt(table, w, 35, true) != 1 {
		t.Error("after an outage, a worker should have the whole patience to reconnect")
	}
}

func TestALateHeartbeatChangesNothing(t *testing.T) {
	table, w := newWorker()
	heard := table.Hear(w, &protocol.Heartbeat{Sequence: 1, Draining: true}, at(5))
	if heard || w.Draining || w.Silence(at(5)) != 5*time.Second {
		t.Errorf("the worker is now %+v", w)
	}
}

func TestRoutingTasksTakeNoRoomAndAreNotOnTheEmptyKey(t *testing.T) {
	table, w := newWorker()
	table.Grant(w, protocol.Lease{Controller: "sites"}, length)
	if !w.HasRoom("sites", 1) || table.OnKey("sites", protocol.Key{}) != nil {
		t.Fatal("a routing task counts as a key")
	}
	empty := table.Grant(w, on(""), length)
	if w.HasRoom("sites", 1) || table.OnKey("sites", protocol.Key{}) != empty {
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
	if got := table.Undelivered(first.Token, at(0)); len(got) != 2 || got[0] != first || got[1] != second {
		t.Errorf("got %+v", got)
	}
	if w.Responsive(length, at(0)) {
		t.Error("it is still responsive")
	}
	hear(table, w, at(1))
	if !w.Responsive(time.Minute, at(1.7)) || w.Responsive(time.Minute, at(1.75)) {
		t.Error("however long the lease, it should be responsive only until a heartbeat is overdue")
	}
}

func TestAnAdoptedLeaseIsProvisionalUntilItIsSettled(t *testing.T) {
	table, w := newWorker()
	listed := protocol.HeldLease{Lease: on("a")}
	listed.Token = protocol.Token{Epoch: 1, Count: 5}
	adopted := table.Adopt(w, listed)
	earlier, later := protocol.Token{Epoch: 1, Count: 4}, protocol.Token{Epoch: 1, Count: 6}
	if adopted.YieldsTo(earlier) || !adopted.YieldsTo(later) {
		t.Error("during the takeover, it should yield only to a later token")
	}
	adopted.Settle()
	if adopted.YieldsTo(later) {
		t.Error("after the takeover, it should yield to nothing")
	}
}

func TestAWorkerIsEnrolledOnlyForWhatHasBeenStored(t *testing.T) {
	table, w := newWorker()
	table.Enrol(w, []protocol.Controller{{Name: "pages", Lease: length}}, at(0))
	if !w.Enrolled("sites") || w.Enrolled("pages") {
		t.Error("a new controller should wait for the roster, and hold up no other")
	}
	storeRoster(table)
	table.Grant(w, on("a"), length)
	table.Seal(w)
	entries, err := protocol.DecodeRoster(storeRoster(table))
	if err != nil || !entries[0].Sealed || len(entries[0].Leases) != 1 || w.Enrolled("sites") {
		t.Errorf("sealed, the roster is %+v, %v", entries, err)
	}
	table.Enrol(w, nil, at(1))
	if w.Enrolled("sites") {
		t.Error("it is enrolled while a successor would still find it sealed")
	}
	storeRoster(table)
	if !w.Enrolled("sites") || !w.Enrolled("pages") {
		t.Error("it is not enrolled once its entry has been reopened")
	}
}

func TestTheRosterStaysSmall(t *testing.T) {
	table, w := newWorker()
	for i := range 1000 {
		table.Enrol(w, []protocol.Controller{{Name: fmt.Sprint("controller-", i), Lease: length}}, at(0))
		table.Grant(w, on(fmt.Sprint(i)), length)
	}
	table.Seal(w)
	if roster := storeRoster(table); len(roster[0]) > 100 || !w.Enrolled("controller-999") {
		t.Errorf("the entry should stay open and stand for every controller, but is %s", roster[0])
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
