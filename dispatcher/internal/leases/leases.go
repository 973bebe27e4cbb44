// Package leases knows the workers, and which of them has the right to do which task. It guarantees:
//
//   - Tokens rise, through any change of leader.
//   - A lease expires a whole length after the last heartbeat that listed it, or that came before its
//     grant. The worker counts from when it sent that heartbeat, so it has stopped writing by then.
//   - A heartbeat that arrives after a later one changes nothing.
//   - A fence that is required for a key is issued after it was required.
//
// It does no I/O and reads no clock. Nothing in it is safe for concurrent use.
package leases

import (
	"slices"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// state is what is known of a lease's holder. A lease starts as sent or provisional, and a heartbeat
// that lists it makes it received.
type state uint8

const (
	// sent means that the worker may never have got the grant.
	sent state = iota
	// received means that the worker has listed the lease.
	received
	// provisional means that the worker has listed a lease of a leader that crashed. That leader may
	// have taken it back and given the key to another worker, so it stays provisional until every
	// lease of that leader has either been listed or run out.
	provisional
)

// Lease is a grant in force.
type Lease struct {
	protocol.Lease
	Worker string
	// Message is the first token of the message that carried the grant.
	Message protocol.Token
	// EventsSeen is how many events the dispatcher had seen when it made the grant.
	EventsSeen uint64

	state   state
	length  time.Duration
	expires time.Time
}

// Renew takes a heartbeat that lists the lease, and reports whether the worker may be told that the
// lease is in force. takenOver says that no lease of an earlier leader can still be unknown.
func (l *Lease) Renew(takenOver bool, now time.Time) (confirmed bool) {
	l.expires = now.Add(l.length)
	if l.state != provisional || takenOver {
		l.state = received
	}
	return l.state == received
}

// YieldsTo reports whether an earlier leader replaced this lease with the one that has the given token.
func (l *Lease) YieldsTo(token protocol.Token) bool {
	return l.state == provisional && l.Token.Compare(token) <= 0
}

// Table is the workers and leases of one term.
type Table struct {
	last    protocol.Token
	workers map[string]*Worker
	// onKeys has every lease but those on routing tasks.
	onKeys map[controllerKey]*Lease
}

type controllerKey struct {
	controller string
	key        protocol.Key
}

// NewTable starts the term with the given epoch.
func NewTable(epoch uint64) *Table {
	return &Table{last: protocol.Token{Epoch: epoch}, workers: map[string]*Worker{}, onKeys: map[controllerKey]*Lease{}}
}

// Grant gives a worker a lease on what subject names, with a new token.
func (t *Table) Grant(w *Worker, subject protocol.Lease, length time.Duration) *Lease {
	t.last.Count++
	subject.Token = t.last
	return t.add(w, &Lease{Lease: subject, state: sent, length: length, expires: w.heardAt.Add(length)})
}

// Adopt takes on a lease that a worker has from a leader that crashed.
func (t *Table) Adopt(w *Worker, listed protocol.Lease, length time.Duration, now time.Time) *Lease {
	return t.add(w, &Lease{Lease: listed, state: provisional, length: length, expires: now.Add(length)})
}

// Inherit takes on a lease that the last leader handed over, and reports false if the key has one already.
func (t *Table) Inherit(handed protocol.HandedLease, now time.Time) bool {
	w := t.Meet(handed.Worker, now)
	if handed.Routing() || w.leases[handed.Token] != nil || t.OnKey(handed.Controller, handed.Key) != nil {
		return false
	}
	t.add(w, &Lease{Lease: handed.Lease, state: sent, length: handed.Length, expires: now.Add(handed.Length)})
	return true
}

func (t *Table) add(w *Worker, l *Lease) *Lease {
	l.Worker = w.ID
	w.leases[l.Token] = l
	if !l.Routing() {
		t.onKeys[controllerKey{l.Controller, l.Key}] = l
		w.keyCounts[l.Controller]++
	}
	return l
}

// End removes a lease.
func (t *Table) End(l *Lease) {
	w := t.workers[l.Worker]
	delete(w.leases, l.Token)
	if l.Routing() {
		return
	}
	delete(t.onKeys, controllerKey{l.Controller, l.Key})
	w.keyCounts[l.Controller]--
	if w.keyCounts[l.Controller] == 0 {
		delete(w.keyCounts, l.Controller)
	}
}

// OnKey gives a controller's lease on a key, or nil.
func (t *Table) OnKey(controller string, key protocol.Key) *Lease {
	return t.onKeys[controllerKey{controller, key}]
}

// Undelivered is for a message of grants that had no subscriber, and gives the leases that it carried.
// The worker is not responsive until it is heard from again.
func (t *Table) Undelivered(message protocol.Token) []*Lease {
	for _, w := range t.workers {
		if w.leases[message] != nil {
			w.unreachable = true
			return w.leasesWhere(func(l *Lease) bool { return l.Message == message })
		}
	}
	return nil
}

// Extend gives every lease and every worker its full time again, after a while in which nobody could renew.
func (t *Table) Extend(now time.Time) {
	for _, w := range t.workers {
		w.rememberUntil = now.Add(workerMemory)
		for _, l := range w.leases {
			l.expires = now.Add(l.length)
		}
	}
}

// HandOver lists the leases on keys, for a successor. It starts its own routing tasks.
func (t *Table) HandOver() (handed []protocol.HandedLease) {
	for _, l := range t.onKeys {
		handed = append(handed, protocol.HandedLease{Lease: l.Lease, Worker: l.Worker, Length: l.length})
	}
	slices.SortFunc(handed, func(a, b protocol.HandedLease) int { return a.Token.Compare(b.Token) })
	return handed
}
