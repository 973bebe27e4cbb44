package check

import (
	"cmp"
	"slices"
	"time"

	"github.com/crdbus/crdbus/integration/chaos/history"
)

// What crdbus promises to ride out.
const (
	longestPause     = 8 * time.Second
	longestBusOutage = 10 * time.Second
	// matureAge is how long a reconcile must have run to outlive its worker's connection to NATS.
	matureAge = 15 * time.Second
)

const (
	// overhead is what the rig may add to a fault of the longest length, as by starting NATS.
	overhead = time.Second
	// Lull is the time between two faults that makes them two silences, not one: enough to reconnect
	// and have a heartbeat answered.
	Lull = 2 * time.Second
	// aftermath is how long after its end a fault can still be the cause of something.
	aftermath = 10 * time.Second
)

// faults holds the FaultEnded events, in the order in which the faults began.
type faults []*history.Event

func faultsOf(events history.History) (found faults) {
	for i := range events {
		if events[i].Type == history.FaultEnded {
			found = append(found, &events[i])
		}
	}
	slices.SortFunc(found, func(a, b *history.Event) int { return cmp.Compare(a.Since, b.Since) })
	return found
}

func (f faults) where(keep func(*history.Event) bool) (kept faults) {
	for _, fault := range f {
		if keep(fault) {
			kept = append(kept, fault)
		}
	}
	return kept
}

func (f faults) with(effects history.Effects) faults {
	return f.where(func(fault *history.Event) bool { return fault.Effects.Any(effects) })
}

func (f faults) have(effects history.Effects) bool { return len(f.with(effects)) > 0 }

// touching leaves out the faults of other workers.
func (f faults) touching(worker string) faults {
	return f.where(func(fault *history.Event) bool { return fault.Worker == "" || fault.Worker == worker })
}

// felt keeps the faults that, with their aftermath, overlap a span of time.
func (f faults) felt(from, to history.Time) faults {
	return f.where(func(fault *history.Event) bool { return fault.Since <= to && fault.At+aftermath >= from })
}

// tooLong joins the faults that follow each other with no lull into silences, and keeps the faults of
// those silences that outlast what crdbus rides out.
func (f faults) tooLong() (found faults) {
	for rest := f.with(history.Silences | history.Slows); len(rest) > 0; {
		count, end := 1, rest[0].At
		for ; count < len(rest) && rest[count].Since < end+Lull; count++ {
			end = max(end, rest[count].At)
		}
		silence, limit := rest[:count], longestPause
		if len(silence.with(history.StopsBus)) == count {
			limit = longestBusOutage
		}
		if silence.have(history.Silences) && end-silence[0].Since > limit+overhead {
			found = append(found, silence...)
		}
		rest = rest[count:]
	}
	return found
}

// mayForget reports whether the dispatchers may have lost their place in the events: what was stored
// is gone or not trusted, or one of them may have taken over while it could not be read.
func (r round) mayForget() bool {
	f := r.faults
	mayDepose := f.have(history.Deposes) || len(f.touching("").tooLong()) > 0
	return f.have(history.Forgets) || (mayDepose && f.have(history.StopsStorage))
}

// stops has the time at which each process was told to end.
type stops map[history.Host]history.Time

func stopsOf(events history.History) stops {
	found := stops{}
	for i := range events {
		if events[i].Type == history.Stopping {
			found[events[i].Run.Host] = events[i].At
		}
	}
	return found
}

func (s stops) by(host history.Host, t history.Time) bool {
	at, stopped := s[host]
	return stopped && at <= t
}
