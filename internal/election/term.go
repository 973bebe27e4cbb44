package election

import (
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// Term is one unbroken spell of leadership.
type Term struct {
	// Epoch is greater than that of every earlier term. It follows the wall clock, so that it
	// still grows when the Lease is deleted or restored from a backup.
	Epoch uint64
	// Previous is the predecessor's epoch, and 0 only if no predecessor is known.
	Previous uint64
	Lease    types.NamespacedName

	note  atomic.Pointer[string]
	noted chan struct{}
	start time.Time
	// length is how long after start the term runs out. Once 0, it stays 0.
	length atomic.Int64
}

func newTerm(lease types.NamespacedName, epoch, previous uint64, sent time.Time) *Term {
	term := &Term{Epoch: epoch, Previous: previous, Lease: lease, start: sent, noted: make(chan struct{}, 1)}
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
		if t.length.CompareAndSwap(length, 0) {
			return false
		}
	}
}

// Note puts a short text on the Lease for Inspect to find, until the term ends. It does not block.
func (t *Term) Note(text string) {
	if before := t.note.Swap(&text); before == nil || *before != text {
		select {
		case t.noted <- struct{}{}:
		default:
		}
	}
}

// extend counts a renewal from when it was sent: a standby may have seen it any time after that.
func (t *Term) extend(sent time.Time) {
	length := t.length.Load()
	if t.Valid() {
		t.length.CompareAndSwap(length, int64(sent.Sub(t.start)+termValidity))
	}
}

func (t *Term) deadline() time.Time { return t.start.Add(time.Duration(t.length.Load())) }

func (t *Term) end() { t.length.Store(0) }
