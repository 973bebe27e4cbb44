package main

import (
	"fmt"
	"slices"
	"time"

	"github.com/crdbus/crdbus/integration/bench/load"
	"github.com/crdbus/crdbus/integration/bench/system"
	"github.com/crdbus/crdbus/integration/testbed"
)

func init() {
	const about = "kills, restarts and a rollout among %s objects, under 20 edits and 10 deletions a second"
	register(row{name: "failover", about: fmt.Sprintf(about, "2,000"), run: failover})
	register(row{name: "failover-large", about: fmt.Sprintf(about, "100,000"), run: failoverLarge})
}

var (
	longestWait   = measure{"longest wait of an edit", "ms"}
	needlessRuns  = measure{"reconciles of unchanged objects", "reconciles"}
	lostDeletions = measure{"deletions never reconciled", "deletions"}
	stepsBack     = measure{"reconciles on the old build after the new", "reconciles"}
	widgetWatches = measure{"open watches of the reconciled kind", "watches"}
	allWatches    = measure{"open watches of all kinds", "watches"}
)

// upset is something that happens to a system. What it stops stays down until edits flow again.
type upset struct {
	name   string
	happen func(testbed.T, *system.System)
}

func kill(role system.Role) func(testbed.T, *system.System) {
	return func(_ testbed.T, s *system.System) { s.Leader(role).Kill() }
}

func terminate(role system.Role) func(testbed.T, *system.System) {
	return func(t testbed.T, s *system.System) { testbed.Must(t, s.Leader(role).Terminate(t.Context())) }
}

var (
	watcherKilled     = upset{"watcher killed", kill(system.Watcher)}
	dispatcherKilled  = upset{"dispatcher killed", kill(system.Dispatcher)}
	managerKilled     = upset{"leader killed", kill(system.Manager)}
	workerKilled      = upset{"idle worker killed", func(_ testbed.T, s *system.System) { s.Replicas(system.Worker)[0].Kill() }}
	watcherStopped    = upset{"watcher gets SIGTERM", terminate(system.Watcher)}
	dispatcherStopped = upset{"dispatcher gets SIGTERM", terminate(system.Dispatcher)}
	natsRestarted     = upset{"all NATS nodes restart", func(_ testbed.T, s *system.System) {
		for _, node := range s.Replicas(system.NATS) {
			node.Kill()
		}
		s.Revive()
	}}
	watchesExpired = upset{"watches get 410", func(t testbed.T, s *system.System) {
		release := s.API.HoldWatches(widgetsPath)
		defer release()
		time.Sleep(300 * time.Millisecond) // so that some changes can only be found by a list
		if s.API.ExpireWatches(widgetsPath) == 0 {
			t.Fatalf("no watch was open")
		}
	}}
	rolledOut = upset{"rollout", func(_ testbed.T, s *system.System) {
		s.RollOut()
		s.AwaitBuild()
	}}

	restarts = []upset{watcherKilled, dispatcherKilled, workerKilled, watcherStopped, dispatcherStopped, natsRestarted, watchesExpired}
	upsets   = map[load.Engine][]upset{
		load.Crdbus: append(slices.Clone(restarts), rolledOut),
		load.Typed:  {managerKilled, watchesExpired, rolledOut},
	}
)

const widgetsPath = "/widgets"

func failover(b *bench) {
	objects := b.size(2000, 200)
	b.installedCluster()
	side := func(engine load.Engine, again ...upset) func(*bench) {
		return func(b *bench) { b.upset(engine, b.widgets(objects, kilobyte), objects, again...) }
	}
	b.trials(b.together(side(load.Crdbus, watcherKilled, dispatcherKilled), side(load.Typed)))
	b.failoverTargets(objects)
}

// failoverLarge runs its sides in turn, since their lists fill the cores.
func failoverLarge(b *bench) {
	objects := b.size(100_000, 400)
	b.installedCluster()
	widgets := b.widgets(objects, kilobyte)
	side := func(engine load.Engine) func(testbed.T) {
		return b.together(func(b *bench) { b.upset(engine, widgets, objects) })
	}
	b.trials(side(load.Crdbus), side(load.Typed))
	b.failoverTargets(objects)
}

func (b *bench) failoverTargets(objects int) {
	ours := func(upsets ...upset) (sides []string) {
		for _, u := range upsets {
			sides = append(sides, sideOf(load.Crdbus, u.name))
		}
		return sides
	}
	b.atMost(longestWait, 1500, "a watcher or dispatcher is killed", ours(watcherKilled, dispatcherKilled)...)
	b.atMost(longestWait, 1000, "SIGTERM, or a rollout", ours(watcherStopped, dispatcherStopped, rolledOut)...)
	b.atMost(needlessRuns, 0, "any restart, or a 410", ours(restarts...)...)
	b.atMost(needlessRuns, float64(objects), "a rollout", ours(rolledOut)...)
	b.atMost(stepsBack, 0, "a rollout", ours(rolledOut)...)
	b.atMost(lostDeletions, 0, "throughout", string(load.Crdbus))
}

// upset takes one system through each of its engine's upsets, and then through some again.
func (b *bench) upset(engine load.Engine, widgets testbed.CRD, objects int, again ...upset) {
	s := b.system(engine, widgets, objects)
	lost := 0
	for _, u := range slices.Concat(upsets[engine], again) {
		lost += b.measureUpset(s, u)
	}
	b.record(lostDeletions, string(engine), float64(lost))
	b.record(widgetWatches, string(engine), float64(len(s.API.OpenWatches(widgetsPath))))
	b.record(allWatches, string(engine), float64(len(s.API.OpenWatches(""))))
}

// measureUpset returns the number of lost deletions, once the system is whole again.
func (b *bench) measureUpset(s *system.System, u upset) (lost int) {
	const (
		before, after = 400 * time.Millisecond, 1500 * time.Millisecond
		// A deletion counts as lost this long after every edit is done and every replica is back.
		deletionPatience = 5 * time.Second
	)
	setUp := s.Begin()
	doomed := s.EditMany("doomed", b.size(100, 20), load.Edit{})
	setUp.AwaitAll(doomed...)

	period := s.Begin()
	stopEditing := s.KeepEditing(50 * time.Millisecond)
	stopDeleting := s.Repeat(100*time.Millisecond, len(doomed), func(i int) system.Change { return s.Delete(doomed[i].Name) })
	time.Sleep(before)
	u.happen(b, s)
	period.AwaitAll(s.Edit("probe", load.Edit{}))
	time.Sleep(after)
	edits, deletions := stopEditing(), stopDeleting()
	waits := period.AwaitAll(edits...)

	s.Revive()
	s.AwaitReady()
	s.AwaitQuiet()
	_, lost = period.Await(deletionPatience, deletions...)

	side := sideOf(s.Engine, u.name)
	b.record(longestWait, side, milliseconds(slices.Max(waits)))
	b.record(needlessRuns, side, float64(period.Runs().OfBystanders()))
	if u.name == rolledOut.name {
		b.record(stepsBack, side, float64(period.Runs().StepsBack(s.Build)))
	}
	return lost
}
