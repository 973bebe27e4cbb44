// Package leaseholder has the rules by which a worker holds its leases. It guarantees:
//
//   - A lease permits writes only until its deadline. The deadline is counted from when the worker
//     sent a heartbeat, and the dispatcher counts from when it received that heartbeat or later, so
//     the worker always stops writing before the dispatcher gives the key away.
//   - Passing the deadline loses nothing. Writes wait, and go on if the lease is renewed.
//   - A lease is lost, for good, when the dispatcher refuses it. While heartbeats go unanswered it is
//     also lost shortly before the dispatcher may give its key away, unless its task is only waiting
//     to write.
//   - A lost lease is listed until its task's report is acknowledged, so its key waits for the task.
//   - Once an epoch has been accepted, the grants and renewals of earlier ones are ignored.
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

// epochMemory is how long an epoch shuts out earlier ones after its dispatcher was last heard. Every
// deposed leader has stopped by then, so one with a lower epoch has been elected since. That happens if
// the Lease was deleted and the new leader's clock is behind.
const epochMemory = time.Minute

// rememberedHeartbeats is how many heartbeats' times of sending are kept. A grant that names an
// older one waits for a renewal.
const rememberedHeartbeats = 64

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
	// epoch is the latest that was accepted, and epochHeardAt when its dispatcher was last heard.
	epoch        uint64
	epochHeardAt time.Time
	contact      contact
}

type sentHeartbeat struct {
	sequence uint64
	at       time.Time
}

// AcceptEpoch takes the epoch of a dispatcher's message, and reports false if a later one has deposed it.
func (t *Table) AcceptEpoch(epoch uint64, now time.Time) (current bool) {
	if epoch < t.epoch && now.Sub(t.epochHeardAt) < epochMemory {
		return false
	}
	t.epoch, t.epochHeardAt = epoch, now
	return true
}

// Accept takes a grant, and returns nil if the table has it already or its dispatcher is deposed. The new
// lease is Lapsed if the grant came late or was disowned; the next heartbeat then asks the dispatcher about it.
func (t *Table) Accept(grant Grant, now time.Time) *Lease {
	if t.leases[grant.Token] != nil || grant.Token.Epoch < t.epoch {
		return nil
	}
	lease := &Lease{Lease: grant.Lease, length: grant.Length, arrivedAt: now, heldAt: now, cancel: grant.Cancel}
	if sentAt, known := t.sentAt(grant.Heartbeat); known {
		lease.heldAt, lease.renewedAt = sentAt, sentAt
	}
	lease.schedule(t.contact)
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

// Send numbers a heartbeat that is about to be sent, and lists the leases in it, in no particular
// order. Set its DisownsUnlisted first.
func (t *Table) Send(heartbeat *protocol.Heartbeat, now time.Time) {
	if heartbeat.DisownsUnlisted {
		// A grant that is still on its way names an earlier heartbeat, and now finds no time to count from.
		clear(t.sent[:])
	}
	t.sequence++
	t.sent[t.sequence%rememberedHeartbeats] = sentHeartbeat{t.sequence, now}
	heartbeat.Sequence, heartbeat.Leases = t.sequence, nil
	if now.Sub(t.epochHeardAt) >= epochMemory {
		t.epoch = 0
	}
	heartbeat.Epoch = t.epoch
	for _, lease := range t.leases {
		heartbeat.Leases = append(heartbeat.Leases, lease.list(now))
	}
}

// Answered renews or loses the leases that a heartbeat listed, as the reply to it says. It reports
// false for the reply of a deposed dispatcher, which counts as silence.
func (t *Table) Answered(heartbeat protocol.Heartbeat, reply protocol.HeartbeatReply, now time.Time) (current bool) {
	if !t.AcceptEpoch(reply.Epoch, now) {
		t.setContact(silent)
		return false
	}
	sentAt, known := t.sentAt(heartbeat.Sequence)
	for _, listed := range heartbeat.Leases {
		switch lease := t.leases[listed.Token]; {
		case lease == nil:
		case slices.Contains(reply.Refused, listed.Token):
			lease.lose(ErrRefused)
		case known:
			lease.heldAt, lease.heldAge = sentAt, listed.Age
			if !slices.Contains(reply.Pending, listed.Token) {
				lease.renewedAt = sentAt
			}
		}
	}
	t.setContact(answered)
	return true
}

// Unanswered takes the error of a heartbeat that got no reply. Call Expire next.
func (t *Table) Unanswered(err error) {
	switch {
	case errors.Is(err, protocol.ErrInterrupted):
		// The next heartbeat will tell what is the matter.
	case errors.Is(err, protocol.ErrBusDown):
		t.setContact(cutOff)
	case errors.Is(err, protocol.ErrNoDispatcher):
		t.setContact(leaderless)
	default:
		t.setContact(silent)
	}
}

func (t *Table) setContact(contact contact) {
	t.contact = contact
	for _, lease := range t.leases {
		lease.schedule(contact)
	}
}

// Expire loses the leases of running tasks whose keys may soon go to another worker. It says when to call
// it again, or gives zero if there is no need until a heartbeat goes unanswered or a task stops waiting.
func (t *Table) Expire(now time.Time) (next time.Time) {
	if t.contact == answered {
		return next
	}
	for _, lease := range t.leases {
		switch {
		case lease.lost != nil || lease.ended || lease.waiting > 0:
		case !now.Before(lease.cancelAt):
			lease.lose(t.contact.cause())
		case next.IsZero() || lease.cancelAt.Before(next):
			next = lease.cancelAt
		}
	}
	return next
}

// End says that a task's code has returned, or will never start.
func (t *Table) End(token protocol.Token) {
	if lease := t.leases[token]; lease != nil {
		lease.ended = true
	}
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
