package sources_test

import (
	"testing"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// dividedFixture has a source whose thirty changes have just gone to three replicas.
func dividedFixture(t *testing.T) (f *fixture, firstTask int) {
	f = newFixture(t)
	f.routers = 3
	declared := spec("sites")
	declared.Sources = append(declared.Sources, protocol.Source{Role: protocol.Watches, Ref: sites, RoutedByWorker: true})
	f.add(declared)
	f.route(protocol.Report{Routed: &protocol.Routed{Presented: true}})
	for range 30 {
		f.event(site("a", ""))
	}
	firstTask = len(f.tasks) + 1
	f.expectGrants(3)
	return f, firstTask
}

func (f *fixture) expectGrants(want int) {
	f.t.Helper()
	before := len(f.tasks)
	f.Advance(f, f.now)
	if got := len(f.tasks) - before; got != want {
		f.t.Fatalf("%d routing tasks were granted, want %d", got, want)
	}
}

func (f *fixture) report(task int, report protocol.Report) (resync bool) {
	report.Token = protocol.Token{Count: uint64(task)}
	return f.Routed(&report, f.keys(), f.now)
}

func routedThrough(sequence uint64) protocol.Report {
	return protocol.Report{Routed: &protocol.Routed{Through: sequence, Version: 100 + sequence, Presented: true}}
}

func TestThePositionWaitsForTheSlowestShare(t *testing.T) {
	f, first := dividedFixture(t)
	f.report(first, routedThrough(30))
	f.report(first+1, routedThrough(12))
	f.report(first+2, routedThrough(30))
	f.event(site("a", ""))
	f.expectGrants(1)
	if task := f.tasks[len(f.tasks)-1]; task.AfterSequence != 12 || task.Share != (protocol.Share{Index: 1, Of: 3, Until: 30}) {
		t.Errorf("the rest of the share is %+v", task)
	}
	if position := f.Checkpoint().Sources[1].Version; position != 0 {
		t.Errorf("the position is %d while a share is out", position)
	}
	f.report(len(f.tasks), routedThrough(30))
	f.expectGrants(1)
	if task, position := f.tasks[len(f.tasks)-1], f.Checkpoint().Sources[1].Version; position != 130 || task.AfterSequence != 30 || !task.Share.Whole() {
		t.Errorf("the position is %d, and the next task %+v", position, task)
	}
}

func TestSharesThatFailTogetherCountOnceAndGoOnOneAtATime(t *testing.T) {
	f, first := dividedFixture(t)
	for i := range 3 {
		f.report(first+i, protocol.Report{Outcome: protocol.Died})
	}
	f.now = f.now.Add(time.Second)
	f.expectGrants(1)
	f.expectGrants(0)
	f.report(len(f.tasks), routedThrough(30))
	f.expectGrants(2)
}

func TestAShareWhoseHistoryHasExpiredCausesAResyncOnceAllAreBack(t *testing.T) {
	f, first := dividedFixture(t)
	early := f.report(first, protocol.Report{Routed: &protocol.Routed{Expired: true, Through: 30, Version: 7, Presented: true}})
	f.report(first+1, routedThrough(30))
	resync := f.report(first+2, routedThrough(30))
	if position := f.Checkpoint().Sources[1].Version; early || !resync || position != 7 {
		t.Errorf("a resync at first: %v, and at last: %v, from position %d", early, resync, position)
	}
}
