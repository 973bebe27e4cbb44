package main

import (
	"slices"
	"time"

	"github.com/crdbus/crdbus/integration/bench/load"
	"github.com/crdbus/crdbus/integration/bench/system"
)

func init() {
	register(row{name: "patience", about: "a slow API server, pauses, no NATS and a killed worker, under six long reconciles and two edits a second", run: patience})
}

var (
	editsSeen     = measure{"edits reconciled", "%"}
	leaderChanges = measure{"changes of leader", "changes"}
	cancellations = measure{"cancelled reconciles", "reconciles"}
	overlaps      = measure{"reconciles that overlap another of their key", "reconciles"}
	resumption    = measure{"kill -9 until its reconciles run again", "ms"}
)

// The situations of the row.
const (
	slowAPI      = "every request takes 4 s"
	stalledAPI   = "API server stalls for 8 s"
	noNATS       = "no NATS for 10 s"
	shortResumes = "short reconciles"
	longResumes  = "long reconciles"
)

func paused(role system.Role) string { return string(role) + " pauses for 8 s" }

const (
	// The row takes less than this, so a reconcile of this length never ends unless it is cancelled.
	forEver = time.Hour
	// oldEnough is the age from which a reconcile must outlast an absence of NATS.
	oldEnough = 15 * time.Second
	// aftermath is how long a situation's effects are watched for once it is over.
	aftermath = 4 * time.Second
)

// patience gives each group of situations a system of its own, and runs them all at once.
func patience(b *bench) {
	lane := func(engine load.Engine, situations ...func(*strained)) func(*bench) {
		return func(b *bench) {
			s := b.strain(engine)
			for _, situation := range situations {
				situation(s)
			}
		}
	}
	b.trials(b.together(
		lane(load.Crdbus, (*strained).slowDownAPI, (*strained).stallAPI),
		lane(load.Crdbus, pause(system.Worker), pause(system.Dispatcher), pause(system.Watcher)),
		lane(load.Crdbus, (*strained).stopNATS, (*strained).killOperator),
		lane(load.Typed, (*strained).slowDownAPI, (*strained).stallAPI),
		lane(load.Typed, pause(system.Manager), (*strained).killOperator),
	))

	ours := func(situations ...string) (sides []string) {
		for _, situation := range situations {
			sides = append(sides, sideOf(load.Crdbus, situation))
		}
		return sides
	}
	api := ours(slowAPI, stalledAPI)
	all := slices.Concat(api, ours(paused(system.Worker), paused(system.Dispatcher), paused(system.Watcher), noNATS))
	seen := 100.0
	for _, side := range all {
		seen = min(seen, b.summary(editsSeen, side).Min)
	}
	b.target(seen == 100, "every edit is reconciled: %s%% at worst", figure(seen))
	b.atMost(leaderChanges, 0, "a slow or stalled API server", api...)
	b.atMost(cancellations, 0, "throughout", all...)
	b.atMost(overlaps, 0, "throughout", all...)
	b.atMost(resumption, 3000, shortResumes, ours(shortResumes)...)
	b.atMost(resumption, 15_000, longResumes, ours(longResumes)...)
}

// strained is a system with long reconciles under way.
type strained struct {
	*system.System
	b    *bench
	life system.Period
	long []system.Change
}

func (b *bench) strain(engine load.Engine) *strained {
	const objects = 100
	s := &strained{b: b, System: b.system(engine, b.widgets(objects, kilobyte), objects)}
	s.life = s.Begin()
	s.long = s.EditMany("long", 6, load.Edit{Takes: forEver})
	s.life.AwaitRunning(s.long...)
	return s
}

// endure edits during a situation, and records what it did.
func (s *strained) endure(situation string, happen func()) {
	// With 4 s for each write, the last edits need that long and a little more.
	const editPatience = 10 * time.Second
	period, overlapsBefore := s.Begin(), s.life.Runs().Overlaps()
	stop := s.KeepEditing(500 * time.Millisecond)
	happen()
	edits := stop()
	waits, _ := period.Await(editPatience, edits...)
	time.Sleep(aftermath)

	side := sideOf(s.Engine, situation)
	s.b.record(editsSeen, side, 100*float64(len(waits))/float64(len(edits)))
	if len(waits) > 0 {
		s.b.record(longestWait, side, milliseconds(slices.Max(waits)))
	}
	s.b.record(leaderChanges, side, float64(period.LeaderChanges()))
	s.b.record(cancellations, side, float64(period.Runs().Count(load.Cancelled)))
	s.b.record(overlaps, side, float64(s.life.Runs().Overlaps()-overlapsBefore))
}

// slowDownAPI keeps the server slow until the edits have been counted.
func (s *strained) slowDownAPI() {
	s.API.DelayRequests(4 * time.Second)
	defer s.API.DelayRequests(0)
	s.endure(slowAPI, func() { time.Sleep(time.Duration(s.b.size(25, 5)) * time.Second) })
}

func (s *strained) stallAPI() {
	// Requests that are still delayed would lengthen the stall.
	time.Sleep(aftermath)
	s.endure(stalledAPI, func() {
		defer s.API.Stall()()
		time.Sleep(8 * time.Second)
	})
}

// pause aims at the leader, or at a worker that runs a long reconcile.
func pause(role system.Role) func(*strained) {
	return func(s *strained) {
		s.endure(paused(role), func() {
			var replica *system.Replica
			if role == system.Worker {
				replica = s.Running(s.lastRun(s.long[0]))
			} else {
				replica = s.Leader(role)
			}
			replica.Pause()
			time.Sleep(8 * time.Second)
			replica.Resume()
		})
	}
}

func (s *strained) stopNATS() {
	s.ageLongRuns()
	s.endure(noNATS, func() {
		for _, node := range s.Replicas(system.NATS) {
			node.Kill()
		}
		time.Sleep(10 * time.Second)
		s.Revive()
	})
}

// killOperator kills a process that runs both short and long reconciles, and times their return.
func (s *strained) killOperator() {
	s.ageLongRuns()
	victim := s.Running(s.lastRun(s.long[0]))
	short := s.EditMany("short", 6, load.Edit{Takes: time.Second})
	s.life.AwaitRunning(short...)
	killedAt := time.Now()
	victim.Kill()

	for _, group := range []struct {
		name  string
		edits []system.Change
	}{{shortResumes, short}, {longResumes, s.long}} {
		var waits []time.Duration
		for _, edit := range group.edits {
			if s.ranOn(victim, edit) {
				waits = append(waits, s.life.AwaitRunningAfter(killedAt, edit).Began.Sub(killedAt))
			}
		}
		if len(waits) == 0 {
			s.b.Fatalf("the killed process ran no %s", group.name)
		}
		s.b.record(resumption, sideOf(s.Engine, group.name), milliseconds(slices.Max(waits)))
	}
}

func (s *strained) ageLongRuns() {
	for _, edit := range s.long {
		time.Sleep(time.Until(s.lastRun(edit).Began.Add(oldEnough)))
	}
}

// lastRun is the latest record of a key that has begun to run.
func (s *strained) lastRun(edit system.Change) (last load.Run) {
	for _, run := range s.life.Runs() {
		if run.Name == edit.Name {
			last = run
		}
	}
	return last
}

// ranOn reports whether a replica's process has a reconcile of the key that did not end.
func (s *strained) ranOn(replica *system.Replica, edit system.Change) (running bool) {
	for _, run := range s.life.Runs() {
		if run.Name == edit.Name && run.PID == replica.PID() {
			running = run.Outcome == load.Running
		}
	}
	return running
}
