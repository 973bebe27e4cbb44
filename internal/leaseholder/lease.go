package leaseholder

import (
	"errors"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	// LeaderlessPatience is how long a running task outlives its deadline while NATS knows of no
	// dispatcher. Nobody gives keys away then, and the next leader adopts the lease.
	LeaderlessPatience = 30 * time.Second
	// writeNotice is how long before its cancellation a task's writes start to wait when the bus is
	// down. A task that tries one in that time is then only waiting, and need not be cancelled.
	writeNotice = 2 * time.Second
	// hungAfter is how long a task may go on after its context has ended before it counts as hung.
	hungAfter = time.Second
)

// The causes for which the rules give up a lease.
var (
	ErrRefused      = errors.New("the key's lease went to another worker")
	ErrBusLost      = errors.New("the key's lease ran out while NATS was out of reach")
	ErrNoDispatcher = errors.New("the key's lease ran out and no dispatcher came")
)

// contact is what became of the worker's last heartbeat.
type contact uint8

const (
	answered   contact = iota
	silent             // NATS works, but the dispatcher did not answer in time.
	leaderless         // NATS works, and knows of no dispatcher.
	cutOff             // NATS is out of reach, so a dispatcher may find the connection closed.
)

func (c contact) cause() error {
	if c == cutOff {
		return ErrBusLost
	}
	return ErrNoDispatcher
}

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

// Lease is one grant, from its arrival until its report is acknowledged. Whatever guards its Table
// must guard it too.
type Lease struct {
	protocol.Lease
	length    time.Duration
	arrivedAt time.Time
	// heldAt is when the worker sent the last heartbeat for which the dispatcher let it keep the key, and
	// heldAge the age in that heartbeat. renewedAt is the same for the last that also permitted writes.
	heldAt, renewedAt time.Time
	heldAge           time.Duration
	// These follow from those, and from the worker's contact.
	deadline, cancelAt time.Time

	cancel func(cause error)
	lost   error
	// waiting counts the task's goroutines that wait for a renewal.
	waiting                   int
	timedOut, ended, released bool
	// stoppingSince is when a heartbeat first found the task running although its context had ended.
	stoppingSince time.Time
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

// StartWaiting says that the task waits for a renewal, in order to start or to write. It can do no harm
// meanwhile, so it is cancelled only if the lease is refused.
func (l *Lease) StartWaiting() { l.waiting++ }

// StopWaiting undoes one StartWaiting.
func (l *Lease) StopWaiting() { l.waiting-- }

// TimedOut says that the task's context has reached its time limit.
func (l *Lease) TimedOut() { l.timedOut = true }

func (l *Lease) lose(cause error) {
	if l.lost == nil {
		l.lost = cause
		l.cancel(cause)
	}
}

// schedule sets the lease's deadline, and when its task is cancelled if the contact stays as it is.
func (l *Lease) schedule(contact contact) {
	l.deadline = l.renewedAt.Add(usable(l.length))
	switch contact {
	case answered, silent:
		l.cancelAt = l.heldAt.Add(usable(protocol.KeptIfSilent(l.length)))
	case leaderless:
		l.cancelAt = l.heldAt.Add(usable(l.length) + LeaderlessPatience)
	case cutOff:
		l.cancelAt = l.heldAt.Add(usable(protocol.KeptIfDisconnected(l.length, l.heldAge)))
		if lastWrite := l.cancelAt.Add(-writeNotice); lastWrite.Before(l.deadline) {
			l.deadline = lastWrite
		}
	}
}

// usable leaves the last tenth of a time that the dispatcher allows. That covers a request that is being
// sent, a reconcile that is returning, and clocks that run at different rates.
func usable(allowed time.Duration) time.Duration { return allowed - allowed/10 }

func (l *Lease) list(now time.Time) protocol.HeldLease {
	listed := protocol.HeldLease{Lease: l.Lease, Length: l.length, Age: now.Sub(l.arrivedAt)}
	if l.ended || (l.lost == nil && !l.timedOut) {
		return listed
	}
	if l.stoppingSince.IsZero() {
		l.stoppingSince = now
	}
	listed.Cancelled, listed.Hung = l.lost != nil, now.Sub(l.stoppingSince) >= hungAfter
	return listed
}
