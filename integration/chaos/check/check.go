// Package check judges the history of a fault run, with one checker for each promise.
//
// No checker requires that anything happen within a time. They go by the order of events, and use
// durations only to tell which faults crdbus had to ride out. A slow machine makes faults longer, and
// so excuses more.
package check

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/crdbus/crdbus/integration/chaos/history"
)

// Checker rejects the histories that break one promise.
type Checker struct {
	Promise string
	check   func(record) error
}

// Converged must come true by themselves once the faults and the traffic have stopped.
var Converged = []Checker{
	{"P1 order does not matter", sameEndState},
	{"P2 no lost wake-up", noLostWakeUp},
	{"P2 no lost deletion", noLostDeletion},
}

// AtRest must come true after Converged has, and the bystander has been edited.
var AtRest = []Checker{
	{"P3 a lost lease cancels its reconcile", lostLeasesCancel},
	{"P5 timers are durable", timersSurvive},
	{"P6 the bus is rebuilt from the cluster", busRebuilt},
	{"P7 faults stay local", faultsStayLocal},
	{"P9 every wait has a reason", waitsHaveReasons},
	{"P10 every key runs on the new build, and then rests", untouchedAtRest},
}

// Always must never be false.
var Always = []Checker{
	{"P1 no restart", noCrash},
	{"P3 no write outside a lease", noWriteOutsideLease},
	{"P4 no stale read", noStaleRead},
	{"P4 no duplicate child", noDuplicateChild},
	{"P5 attempts are durable", attemptsSurvive},
	{"P8 Secret data stays off the bus", noLeak},
	{"P10 no needless cancellation", noNeedlessCancellation},
	{"P10 no needless reconcile", noNeedlessReconcile},
	{"P10 no step back to an older build", noStepBack},
	{"goroutines and memory are flat", flat},
}

// record is a history divided at its checkpoints.
type record struct {
	events history.History
	// rounds[0] is the start of the run, which has no faults.
	rounds []round
	// last is the checkpoint to judge.
	last *history.Checkpoint
}

// round is a checkpoint, and what has happened since the one before it.
type round struct {
	events     history.History
	faults     faults
	checkpoint *history.Checkpoint
	ended      history.Time
}

func newRecord(events history.History) record {
	r, from := record{events: events}, 0
	for i := range events {
		if event := &events[i]; event.Type == history.Checked {
			r.rounds = append(r.rounds, round{
				events: events[from:i], faults: faultsOf(events[from:i]), checkpoint: event.Checkpoint, ended: event.At,
			})
			r.last, from = event.Checkpoint, i
		}
	}
	return r
}

func (r record) lastRound() round { return r.rounds[len(r.rounds)-1] }

// roundAt gives the index of the round that time t is in, or len(r.rounds) after the last.
func (r record) roundAt(t history.Time) int {
	i, _ := slices.BinarySearchFunc(r.rounds, t, func(round round, t history.Time) int { return cmp.Compare(round.ended, t) })
	return i
}

// Run judges a history. Of the checkpoints it judges the last, because a run ends at its first failure.
func Run(events history.History, groups ...[]Checker) error {
	r := newRecord(events)
	if r.last == nil {
		return errors.New("the history has no checkpoint")
	}
	var broken []error
	for _, group := range groups {
		for _, checker := range group {
			if err := checker.check(r); err != nil {
				broken = append(broken, fmt.Errorf("%s: %w", checker.Promise, err))
			}
		}
	}
	return errors.Join(broken...)
}

// Totals says how much a history put to the test.
type Totals struct {
	Faults, Edits, Reconciles int
	// ByFault counts each kind of fault. AmidWork counts those that came within a second of a
	// reconcile's start, as opposed to during an outage.
	ByFault  map[history.Fault]int
	AmidWork int
	// Admissions and Reads count what was checked against P3 and P4.
	Admissions, Reads int
	// Overtaken counts the reconciles whose key went to another while they ran.
	Overtaken int
	// ExcusedDuplicates counts the children doubled by a request already sent, or by an etcd restore.
	ExcusedDuplicates int
	// FlatProcesses counts the processes that lived long enough to be judged.
	FlatProcesses int
	// These count what the checkers of calm were shown.
	Cancellations, UntouchedKeys, Deletions, StepsBack Cases
}

// Cases divides the occasions on which a promise could have been broken. Where it was Judged, that
// would have failed the run. Where it was Excused, the faults were more than the promise covers.
type Cases struct{ Judged, Excused int }

func (c *Cases) add(count int, excused bool) {
	if excused {
		c.Excused += count
	} else {
		c.Judged += count
	}
}

// Count adds up a history.
func Count(events history.History) Totals {
	totals := Totals{ByFault: map[history.Fault]int{}}
	var workedAt history.Time
	for i := range events {
		switch event := &events[i]; event.Type {
		case history.FaultBegan:
			totals.Faults++
			totals.ByFault[event.Fault]++
			if (event.At - workedAt).Seconds() < 1 {
				totals.AmidWork++
			}
		case history.Edited:
			totals.Edits++
		case history.Began:
			totals.Reconciles++
			workedAt = event.At
		case history.Admitted:
			totals.Admissions++
		case history.Read:
			totals.Reads++
		default:
		}
	}
	r := newRecord(events)
	for _, runs := range runsByKey(events) {
		for _, run := range runs {
			if next := run.successor(runs); next != nil && (run.ended == 0 || run.ended > next.At) {
				totals.Overtaken++
			}
		}
	}
	totals.ExcusedDuplicates, _ = duplicates(r)
	judged := map[int]bool{}
	for id := range longSeries(r) {
		judged[id.PID] = true
	}
	totals.FlatProcesses = len(judged)
	if r.last != nil {
		totals.Cancellations, totals.UntouchedKeys = countCancellations(r), countReconciles(r)
		totals.Deletions, totals.StepsBack = countDeletions(r), countStepsBack(r)
	}
	return totals
}
