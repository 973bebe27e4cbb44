package election

import (
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/notify"
)

// Term is one unbroken spell of leadership. It is safe for concurrent use.
type Term struct {
	// Epoch is greater than that of every earlier term. It follows the wall clock, so that it
	// still grows when the Lease is deleted or restored from a backup.
	Epoch uint64
	// Previous is the predecessor's epoch, and 0 only if no predecessor is known.
	Previous uint64
	// PreviousEnds is when every earlier term has surely run out. It has passed already if the Lease
	// was released or had expired.
	PreviousEnds time.Time
	// Roster lists the workers to which earlier leaders may have given leases. RosterKnown is false
	// if the Lease had no such list, so that any worker may hold one.
	Roster      []string
	RosterKnown bool
	Lease       types.NamespacedName

	note   atomic.Pointer[string]
	roster roster
	// edited asks for a renewal at once, because the note or the roster has changed.
	edited notify.Signal

	// start is when the request that won the Lease was sent.
	start time.Time
	// length is how long after start the term runs out, or ended once it has.
	length atomic.Int64
}

// ended is the length of a term that is over. No renewal changes it.
const ended = 0

func newTerm(lease types.NamespacedName, epoch, previous uint64, start time.Time) *Term {
	term := &Term{Epoch: epoch, Previous: previous, Lease: lease, start: start, edited: notify.NewSignal()}
	term.roster.storedChanged = notify.NewSignal()
	term.length.Store(int64(termValidity))
	return term
}

// Valid reports whether nobody else can have been elected yet. Once false, it stays false.
func (t *Term) Valid() bool {
	for {
		length := t.length.Load()
		if time.Since(t.start) < time.Duration(length) {
			return true
		}
		// Ending the term here stops a late renewal from reviving it. If the swap fails, a renewal
		// came first, and its length counts.
		if t.length.CompareAndSwap(length, ended) {
			return false
		}
	}
}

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

// extend counts a renewal from when it was sent, not from when it was answered. A standby may have
// seen it, and started its own count, at any time in between.
func (t *Term) extend(sent time.Time) {
	length := t.length.Load()
	if t.Valid() {
		t.length.CompareAndSwap(length, int64(sent.Sub(t.start)+termValidity))
	}
}

func (t *Term) deadline() time.Time { return t.start.Add(time.Duration(t.length.Load())) }

func (t *Term) end() { t.length.Store(ended) }
