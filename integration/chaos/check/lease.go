package check

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/crdbus/crdbus/integration/chaos/history"
)

// run is one reconcile, or one call of a hook.
type run struct {
	history.Run
	began, ended history.Time
	cancelled    *history.Event
	admissions   []*history.Event
	// accesses has its reads and acknowledged writes.
	accesses []*history.Event
}

func (r *run) key() string { return r.Controller + "/" + r.Key }

func (r *run) String() string {
	if r.Replica == "" {
		return fmt.Sprintf("call %s for %s", r.ID, r.key())
	}
	return fmt.Sprintf("run %s of %s (%s, process %d, build %s)", r.ID, r.key(), r.Replica, r.PID, r.Build)
}

// leasedAfter reports whether the run is known to have held its lease at some moment after t.
func (r *run) leasedAfter(t history.Time) bool {
	return len(r.admissions) > 0 && r.admissions[len(r.admissions)-1].Since >= t
}

// successor gives the first proof that another run held the lease after this one did. Starting
// later is no proof: a process can be frozen between getting a lease and saying so.
func (r *run) successor(rivals []*run) (first *history.Event) {
	for _, rival := range rivals {
		if rival == r || !rival.leasedAfter(r.began) {
			continue
		}
		i := slices.IndexFunc(rival.admissions, func(e *history.Event) bool { return e.Since >= r.began })
		if first == nil || rival.admissions[i].At < first.At {
			first = rival.admissions[i]
		}
	}
	return first
}

// runsOf gives every run, in the order in which they began.
func runsOf(events history.History) (runs []*run) {
	byID := map[string]*run{}
	for i := range events {
		event := &events[i]
		r := byID[event.Run.ID]
		switch {
		case event.Type == history.Began:
			r = &run{Run: event.Run, began: event.At}
			byID[r.ID], runs = r, append(runs, r)
		case r == nil:
		case event.Type == history.Admitted:
			r.admissions = append(r.admissions, event)
		case event.Type == history.Cancelled:
			r.cancelled = event
		case event.Type == history.Ended:
			r.ended = event.At
		default:
			r.accesses = append(r.accesses, event)
		}
	}
	slices.SortStableFunc(runs, func(a, b *run) int { return cmp.Compare(a.began, b.began) })
	return runs
}

// operatorRuns leaves out the calls of hooks, which do not show the process or the context behind them.
func operatorRuns(events history.History) []*run {
	return slices.DeleteFunc(runsOf(events), func(r *run) bool { return r.Replica == "" })
}

// runsByKey groups the runs that compete for a lease, leaving out those that only read.
func runsByKey(events history.History) map[string][]*run {
	byKey := map[string][]*run{}
	for _, r := range runsOf(events) {
		if len(r.admissions) > 0 {
			byKey[r.key()] = append(byKey[r.key()], r)
		}
	}
	return byKey
}

func noWriteOutsideLease(r record) error {
	for key, runs := range runsByKey(r.events) {
		for _, run := range runs {
			if next := run.successor(runs); next != nil && run.leasedAfter(next.At) {
				return fmt.Errorf("run %s started a write for %s after run %s held the lease, at %d", run.ID, key, next.Run.ID, next.At)
			}
		}
	}
	return nil
}

func lostLeasesCancel(r record) error {
	if open := r.hangingRuns(); len(open) > 1 {
		return fmt.Errorf("runs %v of one key all go on", open)
	}
	return nil
}

// hangingRuns lists the unfinished runs of the hanging key in the processes that are alive.
func (r record) hangingRuns() (open []string) {
	for i := range r.events {
		event := &r.events[i]
		if event.Run.Key != history.HangingKey || event.Run.Controller != history.Widgets {
			continue
		}
		alive := func(p history.Process) bool { return p.PID == event.Run.PID }
		if event.Type == history.Began && slices.ContainsFunc(r.last.Processes, alive) {
			open = append(open, event.Run.ID)
		} else if event.Type == history.Ended {
			open = slices.DeleteFunc(open, func(id string) bool { return id == event.Run.ID })
		}
	}
	return open
}
