// Package leaseholder has the rules by which a worker holds its leases. It guarantees:
//
//   - A lease permits writes only until its deadline. The deadline is counted from when the worker
//     sent a heartbeat, and the dispatcher counts from when it received that heartbeat or later, so
//     the worker always stops writing before the dispatcher gives the key away.
//   - Passing the deadline loses nothing. Writes wait, and go on if the lease is renewed.
//   - A lease is lost, for good, when the dispatcher refuses it, when it is past its deadline while
//     the bus is down, or when no dispatcher has answered for [Patience] beyond its deadline.
//   - After a heartbeat that disowns unlisted grants, a grant that was made before that heartbeat
//     permits nothing unless the dispatcher renews it.
//
// It reads no clock, takes no lock and does no I/O, so the dispatcher's simulation runs the same
// rules as a real worker.
package leaseholder

import (
	"errors"
	"slices"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Patience is how long a lease outlives its deadline while the bus works but no dispatcher answers.
// It must cover the election of a new dispatcher, which adopts the lease.
const Patience = 30 * time.Second

// rememberedHeartbeats is how many heartbeats' times of sending are kept. A grant that names an
// older one waits for a renewal.
const rememberedHeartbeats = 64

// The causes for which the rules give up a lease.
var (
	ErrRefused      = errors.New("the key's lease went to another worker")
	ErrBusLost      = errors.New("the key's lease ran out while NATS was out of reach")
	ErrNoDispatcher = errors.New("the key's lease ran out and no dispatcher came")
)

// State says what a lease permits at some moment. A lease moves between InForce and Lapsed any
// number of times, and leaves them for Lost or Released for good.
type State int

// The states of a lease.
const (
	InForce  State = iota // It permits writes.
	Lapsed                // Its deadline has passed, so writes wait for a renewal.
	Lost                  // Its task has been told to stop.
	Released              // The dispatcher has acknowledged its task's report.
)

// Lease is one grant, from its arrival until its report is acknowledged. Only its Table changes it.
type Lease struct {
	protocol.Lease
	// usable is the part of the lease's length in which a write may start.
	usable   time.Duration
	deadline time.Time
	cancel   func(cause error)
	lost     error
	released bool
}

// State gives the lease's state at a moment.
func (l *Lease) State(now time.Time) State {
	switch {
	case l.lost != nil:
		return Lost
	case l.released:
		return Released
	case now.Before(l.deadline):
		return InForce
	}
	return Lapsed
}

// Deadline is when the lease lapses, unless it is renewed first.
func (l *Lease) Deadline() time.Time { return l.deadline }

// Err says why the lease was lost, and is nil if it was not.
func (l *Lease) Err() error { return l.lost }

func (l *Lease) lose(cause error) {
	if l.lost == nil {
		l.lost = cause
		l.cancel(cause)
	}
}

// Grant is a lease as it arrives.
type Grant struct {
	protocol.Lease
	// Heartbeat is the sequence of the last heartbeat that the dispatcher had when it made the grant.
	Heartbeat uint64
	// Length is the controller's lease length.
	Length time.Duration
	// Cancel stops the task. The Table calls it once if the lease is lost, and it must not call back.
	Cancel func(cause error)
}

// Table is one worker's leases. Its zero value is ready. It is not safe for concurrent use.
type Table struct {
	leases map[protocol.Token]*Lease
	// sequence is that of the last heartbeat.
	sequence uint64
	sent     [rememberedHeartbeats]sentHeartbeat
}

type sentHeartbeat struct {
	sequence uint64
	at       time.Time
}

// Accept takes a grant, and returns nil if the table has it already. The new lease is Lapsed if the
// grant came late or was disowned; the next heartbeat then asks the dispatcher about it.
func (t *Table) Accept(grant Grant, now time.Time) *Lease {
	if t.leases[grant.Token] != nil {
		return nil
	}
	// The last tenth is left for a request that is being sent, and for clocks that run at different rates.
	lease := &Lease{Lease: grant.Lease, usable: grant.Length * 9 / 10, deadline: now, cancel: grant.Cancel}
	if sentAt, known := t.sentAt(grant.Heartbeat); known {
		lease.deadline = sentAt.Add(lease.usable)
	}
	if t.leases == nil {
		t.leases = map[protocol.Token]*Lease{}
	}
	t.leases[grant.Token] = lease
	return lease
}

func (t *Table) sentAt(sequence uint64) (_ time.Time, known bool) {
	sent := t.sent[sequence%rememberedHeartbeats]
	return sent.at, sequence != 0 && sent.sequence == sequence
}

// Send numbers a heartbeat that is about to be sent, and lists in it the leases that are not lost,
// in no particular order. Set its DisownsUnlisted first.
func (t *Table) Send(heartbeat *protocol.Heartbeat, now time.Time) {
	if heartbeat.DisownsUnlisted {
		// A grant that is still on its way names an earlier heartbeat, and now finds no time to count from.
		clear(t.sent[:])
	}
	t.sequence++
	t.sent[t.sequence%rememberedHeartbeats] = sentHeartbeat{t.sequence, now}
	heartbeat.Sequence, heartbeat.Leases = t.sequence, nil
	for _, lease := range t.leases {
		if lease.lost == nil {
			heartbeat.Leases = append(heartbeat.Leases, lease.Lease)
		}
	}
}

// Answered renews or loses the leases that a heartbeat listed, as the reply to it says.
func (t *Table) Answered(heartbeat protocol.Heartbeat, reply protocol.HeartbeatReply) {
	sentAt, known := t.sentAt(heartbeat.Sequence)
	for _, listed := range heartbeat.Leases {
		switch lease := t.leases[listed.Token]; {
		case lease == nil || slices.Contains(reply.Pending, listed.Token):
		case slices.Contains(reply.Refused, listed.Token):
			lease.lose(ErrRefused)
		case known:
			lease.deadline = sentAt.Add(lease.usable)
		}
	}
}

// Unanswered takes the error of a heartbeat that got no reply. Without a bus the dispatcher may be
// giving the worker's keys to others, so lapsed leases are lost at once. Without a dispatcher nobody
// gives keys to anyone, so they are kept for its successor.
func (t *Table) Unanswered(err error, now time.Time) {
	if errors.Is(err, protocol.ErrInterrupted) {
		return // The next heartbeat will tell which of the two it is.
	}
	cause, patience := ErrNoDispatcher, Patience
	if errors.Is(err, protocol.ErrBusDown) {
		cause, patience = ErrBusLost, 0
	}
	t.Revoke(cause, func(lease *Lease) bool { return now.Sub(lease.deadline) > patience })
}

// Revoke loses the leases that match.
func (t *Table) Revoke(cause error, match func(*Lease) bool) {
	for _, lease := range t.leases {
		if match(lease) {
			lease.lose(cause)
		}
	}
}

// Release forgets a lease whose report the dispatcher has acknowledged.
func (t *Table) Release(token protocol.Token) {
	if lease := t.leases[token]; lease != nil {
		lease.released = true
		delete(t.leases, token)
	}
}

// Any reports whether a lease that has not been released matches.
func (t *Table) Any(match func(*Lease) bool) bool {
	for _, lease := range t.leases {
		if match(lease) {
			return true
		}
	}
	return false
}

// Pace gives the time between heartbeats, and how long to wait for the reply to one, for a worker
// whose shortest lease has this length. One heartbeat can then be lost without a lease lapsing.
func Pace(shortest time.Duration) (every, timeout time.Duration) { return shortest / 4, shortest / 2 }
