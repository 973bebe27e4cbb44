package lease

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/crdbus/crdbus/internal/leaseholder"
	"github.com/crdbus/crdbus/internal/notify"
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
	decided := l.table.changed.Await(ctx, func() bool {
		l.table.mu.Lock()
		defer l.table.mu.Unlock()
		state = l.held.State(time.Now())
		return state != leaseholder.Lapsed
	})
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

// Lost says why the lease was lost, and is nil if it was not.
func (l *Lease) Lost() error {
	l.table.mu.Lock()
	defer l.table.mu.Unlock()
	return l.held.Err()
}

// table makes the lease rules safe for concurrent use, and lets callers wait for a change.
type table struct {
	// mu also guards every lease that the rules have handed out.
	mu      sync.Mutex
	rules   leaseholder.Table
	changed notify.Broadcast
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
