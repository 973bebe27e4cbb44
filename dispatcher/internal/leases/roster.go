package leases

import (
	"slices"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// The roster is an annotation, and an object's annotations may have 256 KiB in all. An entry that would
// exceed its share of rosterBytes says less, which only makes a successor wait for more.
const (
	rosterBytes  = 64 << 10
	fewestShares = 16
	// maxSealedLeases saves encoding a list that could not fit.
	maxSealedLeases = 64
)

// enrolment is a worker's place on the roster.
type enrolment struct {
	// entry is what the roster should say of the worker, and text is its encoding, or empty if the worker
	// is not on it. While the entry is open it only ever comes to cover more.
	entry protocol.RosterEntry
	text  string
	// stored is the last open entry that was stored, or nil if none has been since the entry was sealed.
	stored *protocol.RosterEntry
	// EnrolledAt is when the entry last came to cover more.
	EnrolledAt time.Time
}

// Enrolled reports whether any successor will know that the worker may hold a controller's keys.
func (e *enrolment) Enrolled(controller string) bool {
	return e.stored != nil && e.stored.Lease >= e.entry.Lease && e.stored.Covers(controller)
}

// Inherit adds the worker of an entry that an earlier leader stored. The caller adopts its leases.
func (t *Table) Inherit(entry protocol.RosterEntry, now time.Time) *Worker {
	w := t.Meet(entry.Worker, now)
	t.setEntry(w, entry)
	if !entry.Sealed {
		w.stored = new(w.entry)
	}
	return w
}

// Enrol puts a worker that has just been heard on the roster, and makes its entry cover these controllers too.
func (t *Table) Enrol(w *Worker, controllers []protocol.Controller, now time.Time) {
	if len(controllers) == 0 && !w.entry.Sealed {
		return
	}
	entry := protocol.RosterEntry{Worker: w.ID, Controllers: slices.Clone(w.entry.Controllers), Lease: w.entry.Lease}
	coversAll := w.text != "" && len(entry.Controllers) == 0
	for i := range controllers {
		entry.Lease = max(entry.Lease, controllers[i].Lease)
		if !coversAll {
			entry.Controllers = append(entry.Controllers, controllers[i].Name)
		}
	}
	slices.Sort(entry.Controllers)
	entry.Controllers = slices.Compact(entry.Controllers)
	if !t.fits(entry) {
		entry.Controllers = nil
	}
	before := w.text
	t.setEntry(w, entry)
	if w.text != before {
		w.EnrolledAt = now
	}
}

// Seal makes a worker's entry list its leases, unless they are too many. A successor then holds up no
// other key for the worker. In return the worker gets no grant or renewal until it has been enrolled again.
func (t *Table) Seal(w *Worker) {
	if w.text == "" || len(w.leases) > maxSealedLeases {
		return
	}
	entry := w.entry
	entry.Sealed, entry.Leases = true, nil
	for _, l := range w.Leases() {
		if !l.Routing() {
			entry.Leases = append(entry.Leases, l.HeldLease)
		}
	}
	if w.entry.Sealed || t.fits(entry) {
		w.stored = nil
		t.setEntry(w, entry)
	}
}

func (t *Table) fits(entry protocol.RosterEntry) bool {
	return len(protocol.Encode(entry)) <= rosterBytes/max(len(t.workers), fewestShares)
}

func (t *Table) setEntry(w *Worker, entry protocol.RosterEntry) {
	text := string(protocol.Encode(entry))
	t.rosterChanged = t.rosterChanged || text != w.text
	w.entry, w.text = entry, text
}

// TakeRoster gives the roster's entries if they have changed since it last did.
func (t *Table) TakeRoster() (roster []string, changed bool) {
	if !t.rosterChanged {
		return nil, false
	}
	t.rosterChanged = false
	for _, w := range t.Workers() {
		if w.text != "" {
			roster = append(roster, w.text)
		}
	}
	return roster, true
}

// RosterStored takes, in order, those entries of the last TakeRoster that any successor is sure to find.
func (t *Table) RosterStored(roster []string) {
	for _, w := range t.workers {
		if _, stored := slices.BinarySearch(roster, w.text); stored && !w.entry.Sealed {
			w.stored = new(w.entry)
		}
	}
}
