package queue

import (
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/protocol"
)

// maxCauses bounds the span links of a key that is woken over and over.
const maxCauses = 16

// priority says how soon a dirty key should run.
type priority uint8

const (
	routine priority = iota // Nothing is known to have changed, as in a resync.
	urgent                  // An object changed, or a timer or back-off ran out.
)

// entry is a key that has something going on.
type entry struct {
	key protocol.Key

	// These describe the object that the key last stood for.
	uid        types.UID
	generation int64
	// claimed is nil unless the controller has had a claim on the object.
	claimed *protocol.Claimed
	gone    bool
	// metIn is the last scan that had begun when the object was last heard of.
	metIn uint64

	// dirty says that a run must start after now. A dirty key stands in line unless it is running, or
	// is blocked because another controller that claims the object is running it.
	dirty, running, blocked bool
	priority                priority
	// owedRun is set if the key is dirty only in case a run under an earlier leader does not end. It is
	// that run's lease.
	owedRun *protocol.Token
	// durable says that the key is stored for as long as it is dirty or running.
	durable bool
	// following says that the last run asked to be woken by other objects, so the entry is kept while idle.
	following bool
	// interests counts the changes to what it asked for.
	interests int
	// terminal says that the last run failed with an error that is not retried.
	terminal bool

	// since is when the key began to wait, and releasedAt when a missing kind stopped holding it.
	since, releasedAt time.Time
	// causes are the traces of the wake-ups that the next run serves.
	causes []string
	run    run

	// These are what the last run left.
	attempts         int
	lastError        string
	retryAt, timerAt time.Time
	missing          []protocol.Ref
	// backoffCap, unless zero, bounds the back-off. It stands until a run succeeds without one.
	backoffCap time.Duration
	// deaths counts the runs in a row during which the worker died.
	deaths int

	// These say where the indexes have the entry.
	state protocol.KeyState
	place place
	// timerSlot and owedSlot are the entry's indexes among the timers and the owed, plus one.
	timerSlot, owedSlot int
	saved               savedState
	unsaved             bool
}

// run is what is needed, while a key runs, to put it back in line.
type run struct {
	trace    string
	priority priority
	// superseded says that the object was replaced by another of the same name during the run.
	superseded bool
	// edited says that the object has been edited or deleted since the last run started.
	edited bool
}

func (e *entry) currentState() protocol.KeyState {
	switch {
	case e.running:
		return protocol.KeyRunning
	case e.dirty:
		return protocol.KeyQueued
	case !e.retryAt.IsZero():
		return protocol.KeyRetrying
	case len(e.missing) > 0:
		return protocol.KeyParked
	case e.terminal:
		return protocol.KeyFailed
	case !e.timerAt.IsZero():
		return protocol.KeyTimed
	}
	return protocol.KeyIdle
}

// failing reports whether the key's last run failed. One that only ran into a missing kind has an error
// too, but is parked and counts no attempt.
func (e *entry) failing() bool { return e.lastError != "" && (e.attempts > 0 || e.terminal) }

// identify notes which object the key stands for. An edit ends the back-off, and a new object of the
// same name inherits nothing from the old one.
func (e *entry) identify(uid types.UID, generation int64, gone bool, now time.Time) {
	replaced := e.uid != "" && e.uid != uid
	edited := e.uid != "" && e.generation != generation
	if (replaced || edited) && !e.retryAt.IsZero() {
		e.retryAt = now
	}
	e.run.edited = e.run.edited || edited || (gone && !e.gone)
	if replaced {
		e.attempts, e.deaths, e.lastError, e.terminal = 0, 0, "", false
		e.run.superseded = e.running
	}
	if replaced || (gone && !e.gone) {
		e.timerAt = time.Time{}
	}
	e.uid, e.generation, e.gone = uid, generation, gone
}

// noteClaimed remembers by which value the key is claimed. One change wakes a key once for each build,
// and what a build that claims the value says counts for more than what another says of a finalizer.
func (e *entry) noteClaimed(claimed protocol.Claimed) {
	if claimed == (protocol.Claimed{}) || (e.claimed != nil && (*e.claimed == claimed || (claimed.Kept && !e.claimed.Kept))) {
		return
	}
	e.claimed = new(protocol.Claimed)
	*e.claimed = claimed
}

// inherit is for a key that has run under an earlier leader, which may not have said by which value it
// was claimed. That run may have been to undo work, so the key is not dropped if no build claims it now.
func (e *entry) inherit() {
	if e.claimed == nil {
		e.claimed = &protocol.Claimed{Kept: true}
	}
}

func (e *entry) addCause(trace string) {
	if trace != "" && len(e.causes) < maxCauses && (len(e.causes) == 0 || e.causes[len(e.causes)-1] != trace) {
		e.causes = append(e.causes, trace)
	}
}

type entrySet map[*entry]struct{}

// inKeyOrder keeps decisions independent of the order of a map.
func (s entrySet) inKeyOrder() []*entry {
	return slices.SortedFunc(maps.Keys(s), func(a, b *entry) int { return a.key.Compare(b.key) })
}
