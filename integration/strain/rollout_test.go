package strain_test

import (
	"testing"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
)

func TestARolloutRunsEachKeyOnceOnTheNewBuild(t *testing.T) {
	const widgets = 100
	f := newFixture(t, widgets)
	f.Start(t)
	// The predicate keeps the status write from waking the key again.
	replica := func(build string) *testbed.Role {
		return f.runOperator(operator{Build: build, StampsBuild: true, Routed: true})
	}
	replicas := []*testbed.Role{replica("v1"), replica("v1"), replica("v1")}
	f.awaitStatus(func(c protocol.ControllerStatus) bool { return c.Workers == len(replicas) })
	f.awaitIdle(widgets)

	for _, build := range []string{"v2", "v1"} {
		before := len(f.starts())
		for i, old := range replicas {
			replicas[i] = replica(build)
			f.awaitStatus(func(c protocol.ControllerStatus) bool { return c.Workers == len(replicas)+1 })
			old.Stop()
		}
		f.awaitIdle(before + widgets)
		f.staysQuiet()
		runs := map[string]int{}
		for _, e := range f.starts()[before:] {
			runs[e.Name]++
			if e.Build != build || runs[e.Name] > 1 {
				t.Fatalf("in the rollout of %s, run %d of %s was on %s", build, runs[e.Name], e.Name, e.Build)
			}
		}
	}
}

// Each build's write wakes the key again, so two builds that shared the keys would undo each other for ever.
func TestTheOldBuildNeverUndoesTheNewOnesWork(t *testing.T) {
	const widgets = 30
	f := newFixture(t, widgets)
	f.StartWatcher(t)
	leader := f.StartDispatcher(t)
	for range 3 {
		f.runOperator(operator{Build: "v1", StampsBuild: true})
	}
	f.awaitIdle(2 * widgets)

	before := len(f.starts())
	f.runOperator(operator{Build: "v2", StampsBuild: true, Concurrency: 1})
	f.awaitIdle(before + 2*widgets)
	f.StartDispatcher(t)
	leader.Stop()
	for i := range widgets {
		f.awaitDone(f.edit(numbered(i), ""))
	}
	for _, e := range f.starts()[before:] {
		if e.Build != "v2" {
			t.Fatalf("%s went back to %s", e.Name, e.Build)
		}
	}
}
