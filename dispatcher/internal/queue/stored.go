package queue

import (
	"cmp"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// savedState is the part of a key's record whose change is worth a write. Its zero value means no record.
type savedState struct {
	state             protocol.KeyState
	retryAt, timerAt  int64
	attempts, missing int
}

func stateOf(state protocol.KeyState, retryAt, timerAt time.Time, attempts, missing int) savedState {
	return savedState{state, retryAt.UnixMilli(), timerAt.UnixMilli(), attempts, missing}
}

// toSave is what should be stored of an entry.
func (q *Queue) toSave(e *entry) savedState {
	state := e.state
	switch {
	case q.gated(e):
		state = protocol.KeyGated
	case state == protocol.KeyQueued || state == protocol.KeyRunning:
		// The old record, if any, stays until the run ends, so that a new leader would still run the key.
		// It is replaced only if it lacks something.
		if !e.durable && e.attempts <= e.saved.attempts && (e.timerAt.IsZero() || e.timerAt.UnixMilli() == e.saved.timerAt) {
			return e.saved
		}
		state = protocol.KeyQueued
	case state == protocol.KeyFailed && !e.timerAt.IsZero():
		state = protocol.KeyTimed
	case state == protocol.KeyIdle || state == protocol.KeyFailed:
		return savedState{}
	}
	return stateOf(state, e.retryAt, e.timerAt, e.attempts, len(e.missing))
}

func (q *Queue) noteUnsaved(e *entry) {
	if !e.unsaved && q.toSave(e) != e.saved {
		e.unsaved = true
		q.unsaved = append(q.unsaved, e)
	}
}

// TakeUnsaved appends the records that have changed, until there are limit, and counts them as
// stored. A record whose state is idle is to be removed.
func (q *Queue) TakeUnsaved(records []protocol.KeyRecord, limit int) []protocol.KeyRecord {
	for len(q.unsaved) > 0 && len(records) < limit {
		e := q.unsaved[0]
		q.unsaved[0] = nil
		q.unsaved = q.unsaved[1:]
		if state := q.toSave(e); state != e.saved {
			record := q.record(e)
			record.State = state.state
			if state == (savedState{}) {
				record.State = protocol.KeyIdle
			}
			records = append(records, record)
			e.saved = state
		}
		e.unsaved = false
		q.settle(e)
	}
	return records
}

// MarkAllUnsaved says that whatever was stored has been lost.
func (q *Queue) MarkAllUnsaved() {
	for _, e := range q.entries {
		e.saved = savedState{}
		q.noteUnsaved(e)
	}
}

// Restore takes a record that an earlier leader stored. What this queue has learned meanwhile stands.
func (q *Queue) Restore(record *protocol.KeyRecord, now time.Time) {
	e := q.entry(record.Key)
	defer q.settle(e)
	e.saved = stateOf(record.State, record.RetryAt, record.TimerAt, record.Attempts, len(record.Missing))
	if e.uid != "" && record.UID != "" && e.uid != record.UID {
		return // The record is about an earlier object of the same name.
	}
	if e.uid == "" {
		e.uid, e.generation, e.gone = record.UID, record.Generation, record.Gone
	}
	if e.claimed == nil || e.claimed.Path == "" {
		// A key that has not run may have been queued before anybody could tell whose it was.
		if hasRun := record.Attempts > 0 || len(record.Missing) > 0 || !record.TimerAt.IsZero(); hasRun {
			e.inherit()
		}
		e.noteClaimed(record.Claimed)
	}
	e.backoffCap = cmp.Or(e.backoffCap, record.BackoffCap)
	e.attempts, e.deaths = max(e.attempts, record.Attempts), max(e.deaths, record.Deaths)
	e.timerAt = earliest(e.timerAt, record.TimerAt)
	if e.running && record.State == protocol.KeyQueued && record.Attempts == 0 && record.TimerAt.IsZero() {
		q.markDirty(e, routine, "", now) // It was woken durably, and maybe after this run began.
	}
	if e.running || e.dirty {
		return
	}
	e.lastError = record.Error
	e.retryAt = earliest(e.retryAt, record.RetryAt)
	arrived := q.park(e, record.Missing)
	if arrived || record.State == protocol.KeyGated || record.State == protocol.KeyQueued {
		q.markDirty(e, routine, "", now)
	}
	e.since = record.Since
	if record.Trace != "" {
		e.causes = []string{record.Trace}
	}
}
