package queue

import (
	"slices"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/retry"
)

// Wait tells how a key came to run.
type Wait struct {
	// Since is when the key was woken.
	Since time.Time
	// Released is when a missing kind stopped holding the key, or zero if none held it.
	Released time.Time
	// Causes are the traces of the wake-ups that were merged into the run. The first is its parent.
	Causes []string
}

// Queued is when the key began to wait for a worker.
func (w Wait) Queued() time.Time {
	if w.Released.After(w.Since) {
		return w.Released
	}
	return w.Since
}

// Start takes a key that Next gave out of line, and says how often in a row it has failed before.
// The key is running until Finish or Return.
func (q *Queue) Start(key protocol.Key) (attempts int, _ Wait) {
	e := q.entries[key]
	wait := Wait{Since: e.since, Released: e.releasedAt, Causes: e.causes}
	if opened := q.gate.openedAt; !opened.IsZero() && !e.since.After(opened) {
		wait.Released = opened
		if q.gate.openedBy != "" && !slices.Contains(wait.Causes, q.gate.openedBy) {
			wait.Causes = append(wait.Causes, q.gate.openedBy)
		}
	}
	e.running, e.run = true, run{priority: e.priority}
	if len(wait.Causes) > 0 {
		e.run.trace = wait.Causes[0]
	}
	e.dirty, e.owedRun, e.causes, e.releasedAt = false, nil, nil, time.Time{}
	if q.ranSinceResync != nil {
		q.ranSinceResync[key] = struct{}{}
	}
	q.settle(e)
	return e.attempts, wait
}

// Adopt marks a key as running under an earlier leader's grant. That run may have begun before any
// wake-up that this queue has had, so a dirty key stays dirty.
func (q *Queue) Adopt(key protocol.Key) {
	e := q.entry(key)
	e.running, e.run = true, run{priority: urgent}
	e.inherit()
	q.settle(e)
}

// Return puts a running key back in line, as if it had not started.
func (q *Queue) Return(key protocol.Key, now time.Time) {
	e := q.entries[key]
	e.running = false
	q.markDirty(e, e.run.priority, e.run.trace, now)
	q.settle(e)
}

// Policy is what a controller's declaration says about the end of a run.
type Policy struct {
	MinBackoff, MaxBackoff time.Duration
	// NoTimer ignores a request for a timer, because the object is no longer the controller's.
	NoTimer bool
}

// Finish ends a key's run, and reports whether the report counted. It does not if the object was
// replaced during the run: how the old one fared says nothing of the new one, which runs next.
func (q *Queue) Finish(report *protocol.Report, policy Policy, now time.Time) (counted bool) {
	e := q.entries[report.Key]
	defer q.settle(e)
	e.running = false
	q.restoring.noteRun(e.key)
	if e.owedRun != nil && report.Token.Compare(*e.owedRun) >= 0 {
		e.dirty, e.owedRun = false, nil
	}
	if e.run.superseded {
		q.markDirty(e, urgent, "", now)
		return false
	}
	if !e.dirty {
		e.since = now
	}
	e.following = len(report.Interests) > 0
	if e.following && !slices.EqualFunc(report.Interests, q.facts.Interests(e.key), protocol.Interest.Equal) {
		e.interests++
	}
	if q.noteOutcome(e, report, policy, now) {
		e.backOff(report, policy, now)
	} else {
		e.attempts = 0
	}
	if report.Outcome == protocol.Died {
		e.countDeath(now)
	} else {
		e.deaths = 0
	}
	if report.After > 0 || report.Outcome == protocol.Failed || report.Outcome == protocol.Requeued || report.Outcome == protocol.Died {
		q.tally.Retries++
	}
	// The run that follows a back-off or a kind's arrival belongs to the same trace.
	if !e.dirty && len(e.causes) == 0 && (!e.retryAt.IsZero() || len(e.missing) > 0) {
		e.addCause(e.run.trace)
	}
	return true
}

// noteOutcome sets a key's error, timer and missing kinds, and reports whether it must be tried again.
func (q *Queue) noteOutcome(e *entry, report *protocol.Report, policy Policy, now time.Time) (tryAgain bool) {
	e.lastError = report.Error
	e.terminal = report.Outcome == protocol.Terminal && !e.gone
	if report.Outcome == protocol.Done || report.BackoffCap > 0 {
		e.backoffCap = report.BackoffCap
	}
	arrived := q.park(e, report.Missing)
	switch report.Outcome {
	case protocol.Done:
		if report.After > 0 && !policy.NoTimer {
			e.timerAt = earliest(e.timerAt, now.Add(report.After))
		}
		return arrived
	case protocol.Parked:
		return arrived || len(e.missing) == 0
	case protocol.Terminal:
		if e.gone {
			e.lastError = ""
		}
		return arrived
	default:
		return true
	}
}

func (e *entry) backOff(report *protocol.Report, policy Policy, now time.Time) {
	e.attempts++
	if e.dirty && e.priority == urgent {
		return // The object changed during the run, which is worth a try at once.
	}
	delay := retry.Doubling(policy.MinBackoff, policy.MaxBackoff, e.attempts)
	if e.backoffCap > 0 {
		delay = min(delay, e.backoffCap)
	}
	if report.Outcome == protocol.Failed && report.After > 0 {
		delay = report.After
	}
	e.dirty, e.retryAt = false, now.Add(delay)
}
