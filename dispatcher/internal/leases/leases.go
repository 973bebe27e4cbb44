// Package leases knows the workers, and which of them has the right to do which task. It guarantees:
//
//   - Tokens rise, through any change of leader.
//   - A lease on a key expires only when its worker has been silent for as long as package protocol
//     allows, or has left it out of its heartbeats for a whole length. The worker counts from when it
//     sent a heartbeat, so it has stopped by then.
//   - A worker has room for a key only while the stored roster says that it may hold it.
//   - A heartbeat that arrives after a later one changes nothing.
//   - A fence that is required for a key is issued after it was required.
//
// It does no I/O and reads no clock. Nothing in it is safe for concurrent use.
package leases

import (
	"iter"
	"maps"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Lease is a grant in force.
type Lease struct {
	// HeldLease is as in the last heartbeat that listed the lease.
	protocol.HeldLease
	Worker string
	// Message is the first token of the message that carried the grant.
	Message protocol.Token
	// EventsSeen is how many events the dispatcher had seen when it made the grant.
	EventsSeen uint64
	// Started is roughly when the worker got the grant.
	Started time.Time

	// provisional marks a lease of an earlier leader. That leader may have taken it back and given the key
	// to another worker, so it stays provisional until every worker that could say so has been heard.
	provisional bool
	// heardAt is when the last heartbeat arrived that listed the lease, or that came before its grant.
	heardAt time.Time
	// heartbeat is the sequence of that heartbeat.
	heartbeat uint64
}

// Settle says that no lease of an earlier leader can still be unknown, so this one stands.
func (l *Lease) Settle() { l.provisional = false }

// Provisional reports whether the lease was adopted, and has yet to be settled.
func (l *Lease) Provisional() bool { return l.provisional }

// YieldsTo reports whether an earlier leader replaced this lease with the one that has the given token.
func (l *Lease) YieldsTo(token protocol.Token) bool {
	return l.provisional && l.Token.Compare(token) <= 0
}

// Table is the workers and leases of one term.
type Table struct {
	last    protocol.Token
	workers map[string]*Worker
	// onKeys has, by controller, every lease but those on routing tasks.
	onKeys map[string]map[protocol.Key]*Lease
	// rosterChanged says that some worker's entry has changed since TakeRoster.
	rosterChanged bool
}

// NewTable starts the term with the given epoch.
func NewTable(epoch uint64) *Table {
	return &Table{
		last: protocol.Token{Epoch: epoch}, workers: map[string]*Worker{}, onKeys: map[string]map[protocol.Key]*Lease{},
		rosterChanged: true,
	}
}

func (t *Table) nextToken() protocol.Token {
	t.last.Count++
	return t.last
}

// Grant gives a worker a lease on what subject names, with a new token.
func (t *Table) Grant(w *Worker, subject protocol.Lease, length time.Duration) *Lease {
	subject.Token = t.nextToken()
	return t.add(w, &Lease{HeldLease: protocol.HeldLease{Lease: subject, Length: length}, Started: w.heardAt})
}

// Adopt takes on, provisionally, a lease that the table did not grant or has ended.
func (t *Table) Adopt(w *Worker, held protocol.HeldLease) *Lease {
	return t.add(w, &Lease{HeldLease: held, Started: w.heardAt.Add(-held.Age), provisional: true})
}

func (t *Table) add(w *Worker, l *Lease) *Lease {
	l.Worker, l.heardAt, l.heartbeat = w.ID, w.heardAt, w.Heartbeat
	w.leases[l.Token] = l
	w.count(l, 1)
	if l.Routing() {
		return l
	}
	if t.onKeys[l.Controller] == nil {
		t.onKeys[l.Controller] = map[protocol.Key]*Lease{}
	}
	t.onKeys[l.Controller][l.Key] = l
	return l
}

// End removes a lease.
func (t *Table) End(l *Lease) {
	w := t.workers[l.Worker]
	delete(w.leases, l.Token)
	w.count(l, -1)
	if l.Routing() {
		return
	}
	delete(t.onKeys[l.Controller], l.Key)
	if len(t.onKeys[l.Controller]) == 0 {
		delete(t.onKeys, l.Controller)
	}
	if w.entry.Sealed {
		t.Seal(w) // A successor would otherwise take the key for running.
	}
}

// OnKey gives a controller's lease on a key, or nil.
func (t *Table) OnKey(controller string, key protocol.Key) *Lease { return t.onKeys[controller][key] }

// OnKeys yields a controller's leases on keys, in no particular order.
func (t *Table) OnKeys(controller string) iter.Seq[*Lease] { return maps.Values(t.onKeys[controller]) }

// Undelivered is for a message that had no subscriber: a probe, or grants, whose leases it gives. The
// worker is not responsive until it is heard from again.
func (t *Table) Undelivered(message protocol.Token, now time.Time) []*Lease {
	for _, w := range t.workers {
		switch {
		case w.leases[message] != nil:
			w.unreachable = true
			return w.leasesWhere(func(l *Lease) bool { return l.Message == message })
		case w.probe == message && message != (protocol.Token{}):
			w.unreachable, w.disconnectedAt = true, now
		}
	}
	return nil
}

// Postpone leaves out of every worker's silence a while in which the dispatcher itself did not run.
func (t *Table) Postpone(by time.Duration) {
	for _, w := range t.workers {
		w.heardAt = w.heardAt.Add(by)
		for _, l := range w.leases {
			l.heardAt = l.heardAt.Add(by)
		}
	}
}

// Excuse starts every worker's silence afresh, after a while in which nobody could renew. Workers may
// take longer to reconnect than the dispatcher did, so none counts as disconnected until it has been heard.
func (t *Table) Excuse(now time.Time) {
	for _, w := range t.workers {
		w.heardAt, w.unreachable, w.excused = now, true, true
		w.probe, w.disconnectedAt = protocol.Token{}, time.Time{}
		for _, l := range w.leases {
			l.heardAt = now
		}
	}
}
