package check

import (
	"fmt"
	"time"

	"github.com/crdbus/crdbus/integration/chaos/history"
)

// leastWait is how long a write must have been held back before the worker surely knew of the wait.
const leastWait = 250 * time.Millisecond

// leaseExcuses decides whether crdbus was allowed to take a key from a reconcile.
type leaseExcuses struct {
	stops stops
	// Each of these has the faults that touch a worker, by its name.
	all, tooLong, disconnects map[string]faults
}

func newLeaseExcuses(events history.History, runs []*run) leaseExcuses {
	e := leaseExcuses{stopsOf(events), map[string]faults{}, map[string]faults{}, map[string]faults{}}
	every := faultsOf(events)
	for _, run := range runs {
		if _, known := e.all[run.Replica]; !known {
			own := every.touching(run.Replica)
			e.all[run.Replica], e.tooLong[run.Replica], e.disconnects[run.Replica] = own, own.tooLong(), own.with(history.Disconnects)
		}
	}
	return e
}

// allow reports whether a run may lose its key at time t. It may if its process was told to end, if
// it met a silence that was too long, or if it was young when its worker lost NATS. Youth is no excuse
// for a run that was waiting to write while NATS was away for everyone.
func (e leaseExcuses) allow(run *run, t history.Time, waiting bool) bool {
	if e.stops.by(run.Host, t) || len(e.tooLong[run.Replica].felt(t, t)) > 0 {
		return true
	}
	for _, fault := range e.disconnects[run.Replica].felt(t, t) {
		young := run.began > fault.Since-matureAge && run.began < fault.At+Lull
		if young && (!waiting || !fault.Effects.Any(history.StopsBus)) {
			return true
		}
	}
	return false
}

// noNeedlessCancellation also rejects a key that starts elsewhere while its reconcile goes on.
func noNeedlessCancellation(r record) error {
	runs := operatorRuns(r.events)
	excuses := newLeaseExcuses(r.events, runs)
	open := map[string][]*run{}
	for _, this := range runs {
		if c := this.cancelled; c != nil && !excuses.allow(this, c.At, c.Since != 0 && c.At-c.Since > leastWait) {
			return fmt.Errorf("%s was cancelled at %d, when it had run for %s: %s", this, c.At, c.At-this.began, c.Detail)
		}
		stillOpen := []*run{this}
		for _, other := range open[this.key()] {
			if (other.ended != 0 && other.ended <= this.began) || excuses.stops.by(other.Host, this.began) {
				continue
			}
			// The later run may be the one that lost the key, if its process was frozen before it began.
			if !excuses.allow(other, this.began, false) && !excuses.allow(this, this.began, false) {
				return fmt.Errorf("%s began at %d, while %s went on", this, this.began, other)
			}
			stillOpen = append(stillOpen, other)
		}
		open[this.key()] = stillOpen
	}
	return nil
}

// countCancellations has a case for each reconcile that was under way when a fault began that could
// have disturbed its lease.
func countCancellations(r record) (cases Cases) {
	runs := operatorRuns(r.events)
	excuses := newLeaseExcuses(r.events, runs)
	for _, run := range runs {
		for _, fault := range excuses.all[run.Replica] {
			underWay := run.began <= fault.Since && (run.ended == 0 || run.ended > fault.Since)
			if underWay && fault.Effects.Any(history.Silences|history.Slows|history.Disconnects) && !excuses.stops.by(run.Host, fault.Since) {
				cases.add(1, excuses.allow(run, fault.At, false))
			}
		}
	}
	return cases
}
