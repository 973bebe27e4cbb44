package check

import (
	"fmt"
	"iter"

	"github.com/crdbus/crdbus/integration/chaos/history"
)

// afterNewest gives each run whose key has run before, with the latest such run of the newest rollout.
func afterNewest(events history.History) iter.Seq2[*run, *run] {
	return func(yield func(*run, *run) bool) {
		newest := map[string]*run{}
		for _, this := range operatorRuns(events) {
			before := newest[this.key()]
			if before != nil && !yield(this, before) {
				return
			}
			if before == nil || this.Rollout >= before.Rollout {
				newest[this.key()] = this
			}
		}
	}
}

// buildExcuses decides whether a key was allowed to go back to an older build.
type buildExcuses struct {
	stops  stops
	faults faults
}

// allow reports whether, at time t, the build of an earlier run may have seemed to be gone: one of its
// processes was stopped, or some worker was off NATS or silent for too long.
func (e buildExcuses) allow(newer *run, t history.Time) bool {
	for host, at := range e.stops {
		if host.Rollout >= newer.Rollout && at <= t && at+aftermath >= newer.began {
			return true
		}
	}
	felt := e.faults.felt(newer.began, t)
	for _, fault := range felt {
		if len(felt.touching(fault.Worker).tooLong()) > 0 {
			return true
		}
	}
	return felt.have(history.Disconnects | history.Forgets)
}

// noStepBack rejects a run on an older rollout than one that has run the key. A rollback counts as newer.
func noStepBack(r record) error {
	excuses := buildExcuses{stopsOf(r.events), faultsOf(r.events)}
	for this, newer := range afterNewest(r.events) {
		if this.Rollout < newer.Rollout && this.Build != newer.Build && !excuses.allow(newer, this.began) {
			return fmt.Errorf("%s began at %d, after %s", this, this.began, newer)
		}
	}
	return nil
}

// countStepsBack has a case for each run that could have gone to an older build than its key last had.
func countStepsBack(r record) (cases Cases) {
	excuses := buildExcuses{stopsOf(r.events), faultsOf(r.events)}
	// outlived has, for each rollout, the time until which an operator of an earlier one was at work.
	outlived := map[int]history.Time{}
	for host, at := range excuses.stops {
		for later := host.Rollout + 1; host.Rollout > 0 && later <= r.last.Release.Rollout; later++ {
			outlived[later] = max(outlived[later], at)
		}
	}
	for this, newer := range afterNewest(r.events) {
		if this.began < outlived[newer.Rollout] {
			cases.add(1, excuses.allow(newer, this.began))
		}
	}
	return cases
}
