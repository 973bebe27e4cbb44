// Package check judges the history of a fault run, with one checker for each promise.
//
// No checker compares a duration with a limit. They go by the order of events alone, so a slow
// machine cannot make a correct history fail.
package check

import (
	"errors"
	"fmt"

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
}

// AtRest must come true after Converged has, and the bystander has been edited.
var AtRest = []Checker{
	{"P3 a lost lease cancels its reconcile", lostLeasesCancel},
	{"P5 timers are durable", timersSurvive},
	{"P6 the bus is rebuilt from the cluster", busRebuilt},
	{"P7 faults stay local", faultsStayLocal},
	{"P9 every wait has a reason", waitsHaveReasons},
}

// Always must never be false.
var Always = []Checker{
	{"P1 no restart", noCrash},
	{"P3 no write outside a lease", noWriteOutsideLease},
	{"P4 no stale read", noStaleRead},
	{"P4 no duplicate child", noDuplicateChild},
	{"P5 attempts are durable", attemptsSurvive},
	{"P8 Secret data stays off the bus", noLeak},
	{"goroutines and memory are flat", flat},
}

// record is a history with its checkpoints picked out.
type record struct {
	events      history.History
	checkpoints []*history.Checkpoint
	// last is the checkpoint to judge, and round the events since the one before it.
	last  *history.Checkpoint
	round history.History
}

func newRecord(events history.History) record {
	r, from := record{events: events}, 0
	for i := range events {
		if events[i].Type == history.Checked {
			r.last, r.round, from = events[i].Checkpoint, events[from:i], i
			r.checkpoints = append(r.checkpoints, r.last)
		}
	}
	return r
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
	return totals
}
