package queue

import (
	"maps"
	"slices"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// gate says whether a kind that the controller declared is holding all its keys but the deletions.
type gate struct {
	closed   bool
	waitsFor []protocol.Ref
	// openedAt is when the gate last opened, and openedBy the trace of the kind's arrival.
	openedAt time.Time
	openedBy string
}

// CloseGate says that the keys in line wait for missing kinds, so that they are stored and shown as
// gated. It does not stop Next, whose caller says what there is room for.
func (q *Queue) CloseGate(waitsFor []protocol.Ref) {
	wasClosed := q.gate.closed
	q.gate.closed, q.gate.waitsFor = true, waitsFor
	if wasClosed {
		return
	}
	for _, lane := range q.lanes.all {
		for class := range lane.lines {
			for element := lane.lines[class].Front(); element != nil; element = element.Next() {
				q.noteUnsaved(element.Value.(*entry))
			}
		}
	}
}

// OpenGate undoes CloseGate.
func (q *Queue) OpenGate(trace string, now time.Time) {
	if q.gate.closed {
		q.gate = gate{openedAt: now, openedBy: trace}
	}
}

func (q *Queue) gated(e *entry) bool {
	return q.gate.closed && e.state == protocol.KeyQueued && !q.deleting(e)
}

// parking is the keys whose last runs touched one missing kind.
type parking struct {
	entries entrySet
	// reason is why the kind was of no use when a key last parked on it.
	reason protocol.Reason
}

// park makes an entry wait for those of the kinds that are still missing, in place of any that it
// waited for before. It reports whether one of them has arrived already.
func (q *Queue) park(e *entry, kinds []protocol.Ref) (arrived bool) {
	for _, ref := range e.missing {
		delete(q.parked[ref].entries, e)
		if len(q.parked[ref].entries) == 0 {
			delete(q.parked, ref)
		}
	}
	e.missing = nil
	for _, ref := range kinds {
		kind := q.facts.Kind(ref)
		switch {
		case kind.State.Usable():
			arrived = true
		case e.gone && e.lastError == "":
			// The object is gone and its clean-up succeeded without the kind, so there is nothing to wait for.
		case !slices.Contains(e.missing, ref):
			if q.parked[ref] == nil {
				q.parked[ref] = &parking{entries: entrySet{}}
			}
			q.parked[ref].entries[e] = struct{}{}
			q.parked[ref].reason = kind.Reason
			e.missing = append(e.missing, ref)
		}
	}
	return arrived
}

// Unpark wakes the keys that wait for a kind which has arrived. A kind that the watcher cannot serve
// counts as having arrived too, once, since a worker may be able to read it from the API server.
func (q *Queue) Unpark(trace string, now time.Time) {
	for ref, parking := range q.parked {
		kind := q.facts.Kind(ref)
		if !kind.State.Usable() && (!kind.Served() || kind.Reason == parking.reason) {
			continue
		}
		for _, e := range parking.entries.inKeyOrder() {
			parkedAt := e.since
			q.park(e, nil)
			q.markDirty(e, urgent, trace, now)
			e.since, e.releasedAt = parkedAt, now
			q.settle(e)
		}
	}
}

// ParkedOn lists, in no order, the kinds that keys are parked on.
func (q *Queue) ParkedOn() []protocol.Ref { return slices.Collect(maps.Keys(q.parked)) }
