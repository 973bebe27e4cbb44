package queue

import (
	"iter"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Tally gives the counts of what has happened so far.
func (q *Queue) Tally() Tally { return q.tally }

// Running is how many keys have started and not ended.
func (q *Queue) Running() int { return q.counts[protocol.KeyRunning] }

// Counts gives the number of keys in each state, in time that does not grow with them.
func (q *Queue) Counts() protocol.KeyCounts {
	counts := protocol.KeyCounts{
		Parked: q.counts[protocol.KeyParked], Queued: q.counts[protocol.KeyQueued], Running: q.counts[protocol.KeyRunning],
		Retrying: q.counts[protocol.KeyRetrying], Failed: q.counts[protocol.KeyFailed], Timed: q.counts[protocol.KeyTimed],
	}
	if q.gate.closed {
		counts.Gated = counts.Queued - q.deletionsInLine()
		counts.Queued -= counts.Gated
	}
	return counts
}

func (q *Queue) deletionsInLine() (count int) {
	for _, lane := range q.lanes.all {
		count += lane.lines[deletions].Len()
	}
	return count
}

// Drained reports whether no key is running, and no deletion is in line or waiting to be retried.
func (q *Queue) Drained() bool {
	if q.deletionsInLine() > 0 || q.Running() > 0 {
		return false
	}
	for e := range q.failing {
		if e.gone && !e.retryAt.IsZero() {
			return false
		}
	}
	return true
}

// Record describes a key, unless it has nothing going on.
func (q *Queue) Record(key protocol.Key) (_ protocol.KeyRecord, ok bool) {
	if e := q.entries[key]; e != nil {
		return q.record(e), true
	}
	return protocol.KeyRecord{}, false
}

func (q *Queue) record(e *entry) protocol.KeyRecord {
	record := protocol.KeyRecord{
		Controller: q.controller, Key: e.key, State: e.state, Missing: e.missing, RetryAt: e.retryAt, TimerAt: e.timerAt,
		Attempts: e.attempts, Error: e.lastError, UID: e.uid, Generation: e.generation, Gone: e.gone, Since: e.since,
		BackoffCap: e.backoffCap, Deaths: e.deaths,
	}
	if q.gated(e) {
		record.State, record.WaitsFor = protocol.KeyGated, q.gate.waitsFor
	}
	if e.claimed != nil && e.claimed.Path != "" {
		record.Claimed = *e.claimed
	}
	if len(e.causes) > 0 {
		record.Trace = e.causes[0]
	}
	return record
}

// Retrying yields the keys that are in back-off.
func (q *Queue) Retrying() iter.Seq[protocol.KeyRecord] {
	return func(yield func(protocol.KeyRecord) bool) {
		for _, e := range q.timers {
			if !e.retryAt.IsZero() && !yield(q.record(e)) {
				return
			}
		}
	}
}

// Failures gives a sample of the keys whose last run failed, other than on a missing kind. It is the
// same sample each time, unless too many keys fail to look at them all.
func (q *Queue) Failures(size int) (records []protocol.KeyRecord) {
	const mostLookedAt = 200
	some := entrySet{}
	for e := range q.failing {
		some[e] = struct{}{}
		if len(some) == mostLookedAt {
			break
		}
	}
	for _, e := range some.inKeyOrder()[:min(len(some), size)] {
		records = append(records, q.record(e))
	}
	return records
}

// OldestHeld is how long the first of the gated or parked keys has waited. It visits every key.
func (q *Queue) OldestHeld(now time.Time) time.Duration {
	since := now
	if q.gate.closed || len(q.parked) > 0 {
		for _, e := range q.entries {
			if q.gated(e) || e.state == protocol.KeyParked {
				since = earliest(since, e.since)
			}
		}
	}
	return now.Sub(since)
}
