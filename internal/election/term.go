package election

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/notify"
)

// longPause is a pause of this process during which a standby may have taken over. It is less than the
// silence that a standby waits for.
const longPause = 1500 * time.Millisecond

// Term is one spell of leadership. It is safe for concurrent use.
type Term struct {
	// Epoch is greater than that of every earlier term. It follows the wall clock, so that it
	// still grows when the Lease is deleted or restored from a backup.
	Epoch uint64
	// Previous is the predecessor's epoch, and 0 only if no predecessor is known.
	Previous uint64
	// PreviousEnds is when every earlier term has surely run out. It has passed already unless a
	// leader was replaced before its Lease had expired.
	PreviousEnds time.Time
	// Roster lists the workers to which earlier leaders may have given leases. RosterKnown is false
	// if the Lease had no such list, so that any worker may hold one.
	Roster      []string
	RosterKnown bool
	Lease       types.NamespacedName

	note   atomic.Pointer[string]
	roster roster
	// edited asks for a renewal at once, because the Lease should say something new.
	edited notify.Signal
	// over is closed when the term has ended.
	over chan struct{}
	end  func()

	// start is just before the request that won the Lease was sent.
	start    time.Time
	validity time.Duration
	// validFor is how long after start the leader may act. It follows from the times below, and is
	// kept so that Valid takes no lock.
	validFor atomic.Int64

	mu sync.Mutex
	// renewedAt is when the last renewal that succeeded was sent.
	renewedAt time.Time
	// awakeAt is when the process was last seen to run. It is zero where no standby acts on a pause.
	awakeAt time.Time
	// wokeAt is the end of the last long pause. It is zero once the term is known to have outlasted that.
	wokeAt time.Time
}

// newTerm takes a nil roster as unknown.
func newTerm(lease types.NamespacedName, epoch uint64, validity time.Duration, workers []string) *Term {
	t := &Term{
		Epoch: epoch, Roster: slices.Clone(workers), RosterKnown: workers != nil, Lease: lease,
		roster: roster{wanted: workers, stored: workers, storedChanged: notify.NewSignal()},
		edited: notify.NewSignal(), over: make(chan struct{}), start: time.Now(), validity: validity,
	}
	t.end = sync.OnceFunc(func() { t.update(func() { close(t.over) }) })
	t.renewed(t.start)
	return t
}

// Valid reports whether the leader may act. It may not once it knows of a successor, while its Lease
// has not been renewed in time, and from a long pause until it has found that it was not replaced.
// The last two pass, so only the end of the context that came with the term says that it is over.
func (t *Term) Valid() bool { return time.Since(t.start) < time.Duration(t.validFor.Load()) }

// Note puts a short text on the Lease for Inspect to find, until the term ends. It does not block.
func (t *Term) Note(text string) {
	before := t.note.Swap(&text)
	if before == nil || *before != text {
		t.edited.Send()
	}
}

// SetRoster replaces the roster in the Lease. It does not block. Until it is first called, the Lease
// keeps the roster that it had, or goes on having none.
func (t *Term) SetRoster(workers []string) {
	if t.roster.want(workers) {
		t.edited.Send()
	}
}

// StoredRoster lists, in order, the workers that any successor will find in its Roster. A worker
// leaves it as soon as SetRoster omits it. The caller must not change the slice.
func (t *Term) StoredRoster() []string { return t.roster.getStored() }

// RosterStored signals to one receiver that StoredRoster has changed.
func (t *Term) RosterStored() <-chan struct{} { return t.roster.storedChanged }

// renewed counts a renewal from when it was sent, not from when it was answered. A standby may have
// seen it, and started its own count, at any time in between. However late it is, it shows that nobody
// else had been elected.
func (t *Term) renewed(sent time.Time) {
	t.update(func() { t.renewedAt = sent })
	t.confirm(sent)
}

// confirm takes note that there was no successor at a given time.
func (t *Term) confirm(at time.Time) {
	t.update(func() {
		if !at.Before(t.wokeAt) {
			t.wokeAt = time.Time{}
		}
	})
}

// stayAwake must be called far more often than longPause, once it has been called at all. It reports
// whether it was not.
func (t *Term) stayAwake() (paused bool) {
	t.update(func() {
		now := time.Now()
		paused = !t.awakeAt.IsZero() && now.Sub(t.awakeAt) >= longPause
		t.awakeAt = now
		if paused {
			t.wokeAt = now
		}
	})
	return paused
}

// lapsed reports whether the last renewal is too old.
func (t *Term) lapsed() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return time.Since(t.renewedAt) >= t.validity
}

// hearEpoch ends the term if epoch is a successor's.
func (t *Term) hearEpoch(epoch uint64) {
	if epoch > t.Epoch {
		t.end()
	}
}

func (t *Term) ended() bool {
	select {
	case <-t.over:
		return true
	default:
		return false
	}
}

// update makes a change, and works out validFor again.
func (t *Term) update(change func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	change()
	validFor := t.renewedAt.Sub(t.start) + t.validity
	if !t.awakeAt.IsZero() {
		validFor = min(validFor, t.awakeAt.Sub(t.start)+longPause)
	}
	if t.ended() || !t.wokeAt.IsZero() {
		validFor = 0
	}
	t.validFor.Store(int64(validFor))
}
