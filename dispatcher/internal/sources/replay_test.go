package sources_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/crdbus/crdbus/dispatcher/internal/sources"
	"github.com/crdbus/crdbus/internal/protocol"
)

func (f *fixture) position() uint64 { return f.Checkpoint().Sources[0].Version }

func TestASlowReplayIsShownUntilItComes(t *testing.T) {
	f := newFixture(t)
	f.add(spec("sites"))
	f.scan(lastPage())
	f.sequence++
	f.event(site("late", ""))
	f.replay(nil)
	f.expectWoken("")
	f.now = f.now.Add(time.Second)
	if kinds := f.Replaying(f.now); len(kinds) != 1 {
		t.Errorf("status names %v", kinds)
	}
	_, resync := f.replay(&protocol.History{Sequence: 2, Events: []protocol.Event{{Sequence: 1, Object: site("lost", "")}, {Sequence: 2, Object: site("late", "")}}})
	f.expectWoken("lost late")
	if kinds := f.Replaying(f.now); resync || len(kinds) > 0 {
		t.Errorf("afterwards a resync is due: %v, and status names %v", resync, kinds)
	}
}

func TestAPositionFollowsPulsesAndGoesDownWithARestoredEtcd(t *testing.T) {
	f := newFixture(t)
	f.add(spec("sites"))
	f.scan(lastPage())
	pulse := func(sequence, version uint64) {
		pulse := protocol.Pulse{Catalog: f.Revision(), Sequences: map[uint64]uint64{1: sequence}, Versions: map[uint64]uint64{1: version}}
		f.feeds.Pulse(pulse)
		f.Pulse(&pulse)
	}
	pulse(0, 500)
	sets := slices.Values([]*sources.Set{f.Set})
	wants, _ := f.feeds.Wants(sets)
	since := func(stored ...*protocol.Checkpoint) uint64 {
		return sources.WithPositions(wants, sets, slices.Values(stored))[0].Since
	}
	older, ofAnotherCRD := f.Checkpoint(), f.Checkpoint()
	older.Sources[0].Version = 400
	ofAnotherCRD.Sources[0].Version, ofAnotherCRD.Sources[0].UID = 300, "deleted"
	if now, stored := since(), since(&older, &ofAnotherCRD); now != 500 || stored != 400 {
		t.Errorf("the demand asks for the history since %d, and since %d beside older checkpoints", now, stored)
	}
	pulse(1, 600)
	if f.position() != 500 {
		t.Errorf("with an event missing, the position is %d", f.position())
	}
	if _, resync := f.replay(&protocol.History{Expired: true, Sequence: 1, Version: 40}); !resync || f.position() != 40 {
		t.Errorf("after a restore a resync is due: %v, and the position is %d", resync, f.position())
	}
}

// resumeAt has a new watch go on from a position that was stored with the checksum 7.
func (f *fixture) resumeAt(version uint64) {
	f.add(spec("sites"))
	f.scan(lastPage())
	checkpoint := f.Checkpoint()
	checkpoint.Sources[0].Version, checkpoint.Sources[0].Checksum = version, 7
	f.Resume(&checkpoint)
	f.refresh()
}

func TestAnAcceptedPositionGivesWayToALowerOneAndHidesNoEvent(t *testing.T) {
	f := newFixture(t)
	f.resumeAt(500)
	request, resync := f.replay(&protocol.History{Version: 40, Checksum: 7})
	if request.AfterVersion != 500 || request.AfterChecksum != 7 || resync || f.position() != 40 {
		t.Errorf("after the request %+v a resync is due: %v, and the position is %d", request, resync, f.position())
	}
	f.event(site("a", ""))
	f.expectWoken("a")
}

func TestAnExpiredPositionStillGetsTheDeletionsThatTheHistoryHas(t *testing.T) {
	f := newFixture(t)
	f.resumeAt(500)
	f.event(site("a", ""))
	f.event(site("b", ""))
	if _, resync := f.replay(&protocol.History{Expired: true, Sequence: 1}); !resync {
		t.Error("no resync is due")
	}
	f.scan(lastPage())
	request, _ := f.replay(&protocol.History{Sequence: 2, Events: []protocol.Event{{Type: protocol.Deleted, Sequence: 2, Object: site("b", "")}}})
	if request.AfterSequence != 1 || request.AfterVersion != 0 {
		t.Errorf("the source went on with %+v", request)
	}
	f.expectWoken("b")
}

func TestAKeyIsLookedUpBetweenThePagesOfAClaimantsFirstScan(t *testing.T) {
	f := newFixture(t)
	f.add(spec("sites", "red"))
	f.scan(protocol.KeysPage{Next: "m"})
	last := site("z", "red")
	f.Admit(protocol.Wake{Key: last.Key})
	f.scan(lastPage(last))
	audience, _ := f.Audience(sources.Candidate{Key: last.Key}, true)
	if !slices.Equal(f.pages[1].Keys, []protocol.Key{last.Key}) || audience != sources.Everyone {
		t.Errorf("after the request %+v, the audience is %q", f.pages[1], audience)
	}
	f.scan(lastPage())
	if f.pages[2].After != "m" {
		t.Errorf("the scan went on with %+v", f.pages[2])
	}
}

func TestAPeriodicResyncScansOnlyWhatCanYieldKeys(t *testing.T) {
	f := newFixture(t)
	declared := spec("sites")
	declared.Sources = append(declared.Sources,
		protocol.Source{Role: protocol.Owns, Ref: sites}, protocol.Source{Role: protocol.Watches, Ref: sites, RoutedByWorker: true})
	f.add(declared)
	f.scan(lastPage())
	f.Routed(&protocol.Report{Lease: protocol.Lease{Token: protocol.Token{Count: 1}}, Routed: &protocol.Routed{}}, f.keys(), f.now)

	f.ResyncPeriodically()
	if scans := f.scan(lastPage()); scans != 1 || len(f.tasks) != 1 {
		t.Fatalf("it took %d scans and %d routing tasks", scans, len(f.tasks)-1)
	}
	f.event(site("a", ""))
	f.route(protocol.Report{Routed: &protocol.Routed{Through: 1, Wakes: []protocol.Wake{{}}}})
	f.ResyncPeriodically()
	if task, _ := f.route(protocol.Report{Routed: &protocol.Routed{}}); !task.Scan {
		t.Error("a handler that asks for a key of no object is left out")
	}
}

func TestGoCodeThatKillsItsWorkersIsBackedOff(t *testing.T) {
	f := newRoutedFixture(t)
	f.event(site("a", ""))
	for range 3 {
		f.now = f.now.Add(time.Second)
		f.route(protocol.Report{Outcome: protocol.Died})
	}
	tasks := len(f.tasks)
	f.Advance(f, f.now.Add(time.Minute))
	if message := f.Newest().RoutingError(); len(f.tasks) > tasks || !strings.Contains(message, "kill the worker") {
		t.Errorf("%d more tasks were granted, and the status says %q", len(f.tasks)-tasks, message)
	}
	f.now = f.now.Add(2 * time.Minute)
	f.route(protocol.Report{Routed: &protocol.Routed{Through: 1}})
}

// removeKind tells of the end of the kind, after one deletion that was not heard.
func (f *fixture) removeKind() {
	removed := f.kind
	removed.Watch, removed.State = 0, protocol.Absent
	f.kind = protocol.Kind{Kind: removed.Kind, Condition: removed.Condition}
	f.feeds.KindChanged(protocol.KindEvent{Kind: removed, Removed: true, LastWatch: 1, LastSequence: f.sequence + 1})
}

func TestTheLastDeletionsOfARemovedKindAreReplayed(t *testing.T) {
	for _, newLeader := range []bool{false, true} {
		f := newFixture(t)
		f.kind.UID = "crd"
		f.add(spec("sites"))
		f.scan(lastPage())
		f.event(site("last", ""))
		f.expectWoken("last")
		checkpoint := f.Checkpoint()

		if newLeader {
			f = newFixture(t)
			f.kind.UID, f.sequence = "crd", 1
			f.removeKind()
			f.Resume(&checkpoint)
			f.add(spec("sites"))
		} else {
			f.removeKind()
			f.refresh()
		}
		if f.position() != 101 {
			t.Errorf("with a deletion to come, the position is %d", f.position())
		}
		f.replay(&protocol.History{Sequence: 2, Events: []protocol.Event{{Type: protocol.Deleted, Sequence: 2, Object: site("last", "")}}})
		f.expectWoken("last")
		if left := f.Checkpoint().Sources; len(left) > 0 {
			t.Errorf("the removed kind still has a position: %+v", left)
		}
	}
}

func TestTheLastDeletionsWaitForANewWatcherThatLags(t *testing.T) {
	f := newFixture(t)
	f.kind.UID = "crd"
	f.add(spec("sites"))
	f.scan(lastPage())
	f.event(site("last", ""))
	watched := f.kind
	f.removeKind()
	f.refresh()

	f.epoch++
	catalog := protocol.Catalog{Pulse: protocol.Pulse{Catalog: f.Revision(), Sequences: map[uint64]uint64{1: 2}}, Provisional: true}
	f.feeds.Start(&catalog)
	f.refresh()
	f.Advance(f, f.now)
	if len(f.replays) > 0 {
		t.Errorf("the former watcher's history was asked for: %+v", f.replays)
	}
	catalog.Provisional, catalog.Removed = false, []protocol.Kind{watched}
	f.feeds.Start(&catalog)
	f.refresh()
	if asked, _ := f.replay(&protocol.History{Sequence: 2}); asked.Watch.Epoch != f.epoch || asked.AfterVersion != 101 {
		t.Errorf("the new watcher was asked for %+v", asked)
	}
}
