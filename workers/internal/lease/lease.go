package lease

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/crdbus/crdbus/internal/leaseholder"
	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
)

// ErrReleased is what a write gets when it uses the context of a task that has been reported.
var ErrReleased = errors.New("the reconcile that this context belongs to has ended, and its lease with it")

// Lease lets a task ask whether it may write.
type Lease struct {
	table *table
	held  *leaseholder.Lease
}

// Confirm returns nil once the lease is in force. Past the deadline it waits for a renewal.
func (l *Lease) Confirm(ctx context.Context) error {
	var state leaseholder.State
	waiting := false
	decided := l.table.changed.Await(ctx, func() bool {
		l.table.mu.Lock()
		defer l.table.mu.Unlock()
		state = l.held.State(time.Now())
		if state == leaseholder.Lapsed && !waiting {
			waiting = true
			l.held.StartWaiting()
		}
		return state != leaseholder.Lapsed
	})
	if waiting {
		l.stopWaiting()
	}
	switch {
	case !decided:
		return context.Cause(ctx)
	case state == leaseholder.Lost:
		return l.Lost()
	case state == leaseholder.Released:
		return ErrReleased
	}
	return nil
}

// Idle runs a wait during which the task does nothing, and then confirms the lease. Like a write that
// waits, it keeps the task from being cancelled just because the dispatcher is out of reach.
func (l *Lease) Idle(ctx context.Context, wait func()) error {
	l.table.mu.Lock()
	l.held.StartWaiting()
	l.table.mu.Unlock()
	defer l.stopWaiting()
	wait()
	return l.Confirm(ctx)
}

func (l *Lease) stopWaiting() {
	l.table.mu.Lock()
	l.held.StopWaiting()
	l.table.mu.Unlock()
	l.table.expiryDue.Send() // If the wait was given up, the task is running again and may be overdue.
}

// Lost says why the lease was lost, and is nil if it was not.
func (l *Lease) Lost() error {
	l.table.mu.Lock()
	defer l.table.mu.Unlock()
	return l.held.Err()
}

// End says that the task's code has returned, and gives what Lost does. The lease is then kept for the
// task's report, however long the dispatcher is away.
func (l *Lease) End() (lost error) {
	l.table.mu.Lock()
	defer l.table.mu.Unlock()
	l.table.rules.End(l.held.Token)
	return l.held.Err()
}

// TimedOut says that the task's context has reached its time limit, so that it should return soon.
func (l *Lease) TimedOut() {
	l.table.mu.Lock()
	defer l.table.mu.Unlock()
	l.held.TimedOut()
}

// table makes the lease rules safe for concurrent use, and lets callers wait for a change.
type table struct {
	// mu also guards every lease that the rules have handed out.
	mu      sync.Mutex
	rules   leaseholder.Table
	changed notify.Broadcast
	// expiryDue says that some task may have to be cancelled sooner than expire thought.
	expiryDue notify.Signal
}

// expire cancels tasks before their keys can go to other workers, until ctx ends. It has a goroutine
// of its own because a heartbeat may be waiting for its reply at that moment.
func (t *table) expire(ctx context.Context) {
	var alarm <-chan time.Time
	for {
		select {
		case <-t.expiryDue:
		case <-alarm:
		case <-ctx.Done():
			return
		}
		alarm = nil
		t.update(func(rules *leaseholder.Table) {
			if next := rules.Expire(time.Now()); !next.IsZero() {
				alarm = time.After(time.Until(next))
			}
		})
	}
}

func (t *table) end(reports []protocol.Report) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for i := range reports {
		t.rules.End(reports[i].Token)
	}
}

// accept wakes nobody, since nobody can be waiting for a lease that is new.
func (t *table) accept(grant leaseholder.Grant) (*leaseholder.Lease, leaseholder.State) {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	lease := t.rules.Accept(grant, now)
	if lease == nil {
		return nil, 0
	}
	return lease, lease.State(now)
}

// update makes a change under the lock, and then wakes whoever waits for one.
func (t *table) update(change func(*leaseholder.Table)) {
	t.mu.Lock()
	change(&t.rules)
	t.mu.Unlock()
	t.changed.Notify()
}

func (t *table) holds(match Match) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.rules.Any(match.held)
}

func (m Match) held(lease *leaseholder.Lease) bool { return m(lease.Lease) }
