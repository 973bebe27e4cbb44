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
	Lease    types.NamespacedName

	note        atomic.Pointer[string]
	noteChanged notify.Signal

	// start is when the request that won the Lease was sent.
	start time.Time
	// length is how long after start the term runs out, or ended once it has.
	length atomic.Int64
}

// ended is the length of a term that is over. No renewal changes it.
const ended = 0

func newTerm(lease types.NamespacedName, epoch, previous uint64, start time.Time) *Term {
	term := &Term{Epoch: epoch, Previous: previous, Lease: lease, start: start, noteChanged: notify.NewSignal()}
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
		t.noteChanged.Send()
	}
}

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
