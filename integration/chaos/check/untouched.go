package check

import (
	"fmt"
	"slices"
	"time"

	"github.com/crdbus/crdbus/integration/chaos/history"
)

// storeTime is enough for a reconcile that has ended to be reported, and for that to be stored.
const storeTime = 2 * time.Second

func untouchedRuns(events history.History) []*run {
	return slices.DeleteFunc(runsOf(events), func(r *run) bool { return !history.IsUntouched(r.Key) })
}

// noNeedlessReconcile lets an untouched key run once for each rollout. It may run again only if a
// fault may have kept that run from being reported and stored.
func noNeedlessReconcile(r record) error {
	every, stopped := faultsOf(r.events), stopsOf(r.events)
	interrupted := func(run *run) bool {
		until := max(run.began, run.ended) + storeTime
		const interrupts = history.Silences | history.Disconnects | history.Deposes
		return run.ended == 0 || stopped.by(run.Host, until) || every.touching(run.Replica).felt(run.began, until).have(interrupts)
	}
	previous := map[string]*run{}
	for _, run := range untouchedRuns(r.events) {
		before := previous[run.key()]
		previous[run.key()] = run
		round := r.roundAt(run.began)
		switch {
		case round == 0 || before == nil || run.Rollout != before.Rollout || r.mayResync(round, run.began):
		case r.roundAt(before.began) == round && interrupted(before):
		default:
			return fmt.Errorf("%s began at %d, though nothing had changed since %s", run, run.began, before)
		}
	}
	return nil
}

// mayResync reports whether, at time t of a round, the dispatcher may be making up for having lost its place.
func (r record) mayResync(round int, t history.Time) bool {
	if round < len(r.rounds) && r.rounds[round].mayForget() {
		return true
	}
	earlier := r.rounds[round-1]
	return earlier.mayForget() && len(earlier.faults.felt(t, t)) > 0
}

// untouchedAtRest keeps a round open until its reconciles of untouched keys are over, so that none is
// blamed on the next round.
func untouchedAtRest(r record) error {
	latest := map[string]*run{}
	for _, run := range untouchedRuns(r.events) {
		latest[run.key()] = run
	}
	for _, run := range latest {
		if run.Build != "" && run.Build != r.last.Release.Build {
			return fmt.Errorf("%s has not run on build %s", run.key(), r.last.Release.Build)
		}
		if run.began > r.lastRound().ended-storeTime {
			return fmt.Errorf("%s has only just run", run.key())
		}
	}
	return nil
}

// countReconciles has a case for each untouched key in each round.
func countReconciles(r record) (cases Cases) {
	keys := map[string]bool{}
	for _, run := range untouchedRuns(r.events) {
		keys[run.key()] = true
	}
	for i := 1; i < len(r.rounds); i++ {
		cases.add(len(keys), r.rounds[i].mayForget())
	}
	return cases
}
