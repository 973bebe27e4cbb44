// Package queue keeps the keys of one controller, and says whose turn it is. It guarantees:
//
//   - A key that is woken comes out afterwards, and once, however often it was woken.
//   - A key does not come out while it runs. If it is woken meanwhile, it comes out when the run ends.
//   - Deletions and changes go before resyncs, but no class and no lane starves another.
//   - A wake-up cancels a key's back-off, but never its timer. A resync cancels neither.
//   - Every change to what a key waits for is offered for storing, by TakeUnsaved. Until then, and
//     while the key is queued or running, Owed lists it.
//
// It does no I/O and reads no clock. A Queue is not safe for concurrent use.
package queue

import (
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Facts is what a Queue asks about the cluster.
type Facts interface {
	// Kind gives the current record of a kind.
	Kind(protocol.Ref) protocol.Kind
	// Deleting reports whether the key's object has a deletionTimestamp.
	Deleting(protocol.Key) bool
	// Interests gives what the key follows.
	Interests(protocol.Key) []protocol.Interest
	// LatestScan is the number of the last scan that has begun.
	LatestScan() uint64
}

// Tally counts what has happened in a Queue.
type Tally struct {
	// Adds counts the keys that became due, and Retries the runs that left a back-off or a timer.
	Adds, Retries int64
}

// Queue is the keys of one controller.
type Queue struct {
	controller string
	facts      Facts
	// entries has no element for a key that has nothing going on.
	entries map[protocol.Key]*entry

	// These index the entries. Only settle and park change them.
	lanes   lanes
	timers  timers
	counts  map[protocol.KeyState]int
	failing entrySet
	parked  map[protocol.Ref]*parking
	unsaved []*entry
	owed    owed

	gate gate
	// ranSinceResync is nil unless a resync is under way. A key in it has had the run that the resync asks for.
	ranSinceResync map[protocol.Key]struct{}
	// restoring is nil unless records are yet to be restored.
	restoring *restoring
	tally     Tally
}

// New returns an empty queue for the named controller.
func New(controller string, facts Facts) *Queue {
	return &Queue{
		controller: controller, facts: facts, entries: map[protocol.Key]*entry{}, lanes: newLanes(),
		counts: map[protocol.KeyState]int{}, failing: entrySet{}, parked: map[protocol.Ref]*parking{},
	}
}

// Wake asks for a run of a key: now, or after wake.After. A wake-up from a resync is ignored while
// the key backs off, and if the key has run since the resync began.
func (q *Queue) Wake(wake protocol.Wake, now time.Time) {
	e := q.entry(wake.Key)
	if wake.UID != "" {
		e.identify(wake.UID, wake.Generation, wake.Gone, now)
		e.metIn = q.facts.LatestScan()
	}
	e.noteClaimed(wake.Claimed)
	_, ran := q.ranSinceResync[wake.Key]
	switch {
	case wake.After > 0:
		e.timerAt = earliest(e.timerAt, now.Add(wake.After))
	case e.keptBack(wake):
	case !wake.Resync:
		q.markDirty(e, urgent, wake.Trace, now)
	case e.retryAt.IsZero() && !ran:
		q.markDirty(e, routine, wake.Trace, now)
	}
	q.settle(e)
}

// WakeDurably is Wake for a key that no resync would bring back. The key is stored until it has run.
func (q *Queue) WakeDurably(wake protocol.Wake, now time.Time) {
	q.entry(wake.Key).durable = true
	q.Wake(wake, now)
}

// WakeUnlessRetrying asks for a run of a key, unless one will follow its back-off anyway.
func (q *Queue) WakeUnlessRetrying(key protocol.Key, now time.Time) {
	if e := q.entries[key]; e == nil || e.retryAt.IsZero() {
		q.Wake(protocol.Wake{Key: key}, now)
	}
}

// Observe takes news of a key's object that is no reason for a run. It reports whether the key is
// finished with: its object is gone, and no run is owed to it.
func (q *Queue) Observe(object protocol.Object, gone bool, now time.Time) (finished bool) {
	e := q.entries[object.Key]
	if e == nil {
		return false
	}
	e.identify(object.UID, object.Generation, gone, now)
	e.metIn = q.facts.LatestScan()
	finished = gone && !e.dirty && !e.running && e.retryAt.IsZero()
	if finished {
		q.stopWaiting(e)
	}
	q.settle(e)
	return finished
}

// StopWaiting ends a key's timer, its wait for kinds and its last error. A run that is owed still comes.
func (q *Queue) StopWaiting(key protocol.Key) {
	if e := q.entries[key]; e != nil {
		q.stopWaiting(e)
		q.settle(e)
	}
}

// Drop forgets a key that is not running, along with any run that it is owed.
func (q *Queue) Drop(key protocol.Key) {
	if e := q.entries[key]; e != nil && !e.running {
		e.dirty, e.retryAt, e.attempts, e.deaths = false, time.Time{}, 0, 0
		q.stopWaiting(e)
		q.settle(e)
	}
}

// DropLeftovers is for when the controller's kind has gone. It drops and returns the keys that are
// not deletions, such as one that a child woke after its owner had gone. They would otherwise count
// as held until the kind came back.
func (q *Queue) DropLeftovers() (dropped []protocol.Key) {
	for key, e := range q.entries {
		if !e.gone && !e.running {
			q.Drop(key)
			dropped = append(dropped, key)
		}
	}
	return dropped
}

// BeginResync starts to remember which keys run, so that a scan which reaches one later does not run it again.
func (q *Queue) BeginResync() { q.ranSinceResync = map[protocol.Key]struct{}{} }

// EndResync says that every scan has finished.
func (q *Queue) EndResync() { q.ranSinceResync = nil }

// Resync wakes one key as a new resync would, even if it has run during the current one.
func (q *Queue) Resync(key protocol.Key, trace string, now time.Time) {
	delete(q.ranSinceResync, key)
	q.Wake(protocol.Wake{Key: key, Resync: true, Trace: trace}, now)
}

func (q *Queue) entry(key protocol.Key) *entry {
	e := q.entries[key]
	if e == nil {
		e = &entry{key: key, metIn: q.facts.LatestScan()}
		q.entries[key] = e
	}
	return e
}

func (q *Queue) deleting(e *entry) bool { return e.gone || q.facts.Deleting(e.key) }

func (q *Queue) markDirty(e *entry, priority priority, trace string, now time.Time) {
	if !e.dirty {
		e.dirty, e.priority, e.since = true, routine, now
		q.tally.Adds++
	}
	e.priority = max(e.priority, priority)
	e.retryAt, e.terminal, e.owedRun = time.Time{}, false, nil
	e.addCause(trace)
}

func (q *Queue) stopWaiting(e *entry) {
	e.timerAt, e.lastError, e.terminal, e.following = time.Time{}, "", false, false
	q.park(e, nil)
}

// settle brings the indexes into line with an entry's fields. Every change to an entry ends with it.
func (q *Queue) settle(e *entry) {
	e.durable = e.durable && (e.dirty || e.running)
	q.lanes.update(e, q.classOf(e))
	q.timers.update(e)
	if state := e.currentState(); state != e.state {
		q.counts[e.state]--
		q.counts[state]++
		e.state = state
	}
	if e.failing() {
		q.failing[e] = struct{}{}
	} else {
		delete(q.failing, e)
	}
	q.noteUnsaved(e)
	q.owed.update(e)
	if e.state == protocol.KeyIdle && !e.following && !e.unsaved {
		q.counts[e.state]--
		e.state = ""
		delete(q.entries, e.key)
	}
}

func (q *Queue) classOf(e *entry) class {
	switch {
	case !e.dirty || e.running || e.blocked:
		return notInLine
	case q.deleting(e):
		return deletions
	case e.priority == urgent:
		return changes
	}
	return resyncs
}

// earliest treats the zero time as never.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || (!b.IsZero() && b.Before(a)) {
		return b
	}
	return a
}
