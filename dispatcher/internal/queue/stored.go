package queue

import (
	"cmp"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/protocol"
)

// savedState is the part of a key's record whose change is worth a write. Its zero value means no record.
type savedState struct {
	state                        protocol.KeyState
	uid                          types.UID
	retryAt, timerAt             int64
	attempts, missing, interests int
	// terminalError is set only for a key that has failed for good, since no count tells of its next run.
	terminalError string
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
	case state == protocol.KeyIdle && !e.following:
		return savedState{}
	}
	saved := savedState{
		state: state, uid: e.uid, retryAt: e.retryAt.UnixMilli(), timerAt: e.timerAt.UnixMilli(), attempts: e.attempts, missing: len(e.missing),
	}
	if e.following {
		saved.interests = e.interests + 1
	}
	if e.terminal {
		saved.terminalError = e.lastError
	}
	return saved
}

func (q *Queue) noteUnsaved(e *entry) {
	if !e.unsaved && q.toSave(e) != e.saved {
		e.unsaved = true
		q.unsaved = append(q.unsaved, e)
	}
}

// TakeUnsaved appends the records that have changed, until there are limit, and counts them as
// stored. A record that is Blank is to be removed.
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
			} else if e.following {
				record.Interests = q.facts.Interests(e.key)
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
		q.settle(e)
	}
}

// restoring is what has happened ahead of the records that an earlier leader stored.
type restoring struct {
	// ran has the keys whose runs have ended, which outdates most of their records.
	ran map[protocol.Key]struct{}
	// retry says which back-offs have been ended.
	retry retryScope
}

func (r *restoring) noteRun(key protocol.Key) {
	if r != nil {
		r.ran[key] = struct{}{}
	}
}

// BeginRestore says that keys may run before their records come to Restore.
func (q *Queue) BeginRestore() { q.restoring = &restoring{ran: map[protocol.Key]struct{}{}} }

// EndRestore says that every record has come.
func (q *Queue) EndRestore() { q.restoring = nil }

// Restore takes a record that an earlier leader stored. What this queue has learned meanwhile stands.
// It reports whether the record is still that of the key's last run, so that its interests hold.
func (q *Queue) Restore(record *protocol.KeyRecord, now time.Time) (current bool) {
	e := q.entry(record.Key)
	defer q.settle(e)
	e.saved = savedStateOf(record)
	if e.uid != "" && record.UID != "" && e.uid != record.UID {
		return false // The record is about an earlier object of the same name.
	}
	if e.uid == "" {
		e.uid, e.generation, e.gone = record.UID, record.Generation, e.gone || record.Gone
	}
	if !e.gone || record.Gone {
		e.timerAt = earliest(e.timerAt, record.TimerAt)
	}
	var early restoring
	if q.restoring != nil {
		early = *q.restoring
	}
	if _, ran := early.ran[e.key]; ran {
		if e.attempts > 0 {
			e.attempts += record.Attempts
		}
		e.saved.interests = -1 // Whatever the key follows now, its record is written again.
		return false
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
	e.following, e.interests = len(record.Interests) > 0, 0
	if e.running && record.State == protocol.KeyQueued && record.Attempts == 0 && record.TimerAt.IsZero() && e.owedRun == nil {
		q.markDirty(e, routine, "", now) // It was woken durably, and maybe after this run began.
	}
	if e.running || (e.dirty && record.State != protocol.KeyGated) {
		return true
	}
	e.lastError, e.terminal = record.Error, record.State == protocol.KeyFailed
	e.retryAt = earliest(e.retryAt, record.RetryAt)
	arrived := q.park(e, record.Missing)
	if arrived || record.State == protocol.KeyGated || record.State == protocol.KeyQueued || early.retry.includes(e) {
		q.markDirty(e, routine, "", now)
	}
	e.since = record.Since
	e.addCause(record.Trace)
	return true
}

func savedStateOf(record *protocol.KeyRecord) savedState {
	saved := savedState{
		state: record.State, uid: record.UID, retryAt: record.RetryAt.UnixMilli(), timerAt: record.TimerAt.UnixMilli(),
		attempts: record.Attempts, missing: len(record.Missing), interests: min(len(record.Interests), 1),
	}
	if record.State == protocol.KeyFailed {
		saved.terminalError = record.Error
	}
	return saved
}
