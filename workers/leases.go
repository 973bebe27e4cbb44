package workers

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
	busclient "github.com/crdbus/crdbus/workers/internal/client"
	"github.com/crdbus/crdbus/workers/internal/writes"
)

var errTaskEnded = writes.ErrTaskEnded

// task is one grant, from its arrival until its report is acknowledged.
type task struct {
	protocol.Task
	controller *controller
	catalog    protocol.Position
	arrivedAt  time.Time
	ahead      *busclient.ReadAhead
	ctx        context.Context // a task is a unit of cancellation
	cancel     context.CancelCauseFunc

	// These are guarded by the leases' mu.
	deadline time.Time
	lost     error
}

// leases knows until when each task may write.
type leases struct {
	mu    sync.Mutex
	tasks map[protocol.Token]*task
	// beats has the last heartbeats' times of sending. A deadline runs from one of those, and so
	// starts before the dispatcher's, which runs from receipt.
	beats [64]struct {
		sequence uint64
		sentAt   time.Time
	}
	changed broadcast
}

func newLeases() *leases { return &leases{tasks: map[protocol.Token]*task{}} }

// length leaves a tenth for a request that is being sent, and for clocks that run at different rates.
func (t *task) length() time.Duration {
	if t.controller == nil {
		return 0
	}
	return t.controller.spec.Lease * 9 / 10
}

// add reports whether a grant is new, and whether it needs a heartbeat before it can start.
func (l *leases) add(t *task, beat uint64) (added, lapsed bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.tasks[t.Token] != nil {
		return false, false
	}
	t.deadline = t.arrivedAt
	if sent := l.beats[beat%uint64(len(l.beats))]; sent.sequence == beat {
		t.deadline = sent.sentAt.Add(t.length())
	}
	l.tasks[t.Token] = t
	return true, !t.deadline.After(t.arrivedAt)
}

// beating notes a heartbeat, and gives the leases that it lists. After a complete one, a grant that
// follows an earlier heartbeat has no time to run.
func (l *leases) beating(sequence uint64, now time.Time, complete bool) (listed []protocol.Lease) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if complete {
		clear(l.beats[:])
	}
	sent := &l.beats[sequence%uint64(len(l.beats))]
	sent.sequence, sent.sentAt = sequence, now
	for _, t := range l.tasks {
		if t.lost == nil {
			listed = append(listed, t.Lease)
		}
	}
	return listed
}

func (l *leases) renew(listed []protocol.Lease, ack protocol.HeartbeatReply, sentAt time.Time) {
	defer l.changed.notify()
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, lease := range listed {
		switch t := l.tasks[lease.Token]; {
		case t == nil || slices.Contains(ack.Pending, lease.Token):
		case slices.Contains(ack.Refused, lease.Token):
			t.revoke(errLeaseRefused)
		default:
			t.deadline = sentAt.Add(t.length())
		}
	}
}

func (t *task) revoke(cause error) {
	if t.lost == nil {
		t.lost = cause
		t.cancel(cause)
	}
}

// revokeWhere calls match under the lock.
func (l *leases) revokeWhere(cause error, match func(*task) bool) {
	defer l.changed.notify()
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, t := range l.tasks {
		if match(t) {
			t.revoke(cause)
		}
	}
}

func (l *leases) remove(reports []protocol.Report) {
	defer l.changed.notify()
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, report := range reports {
		delete(l.tasks, report.Token)
	}
}

func (l *leases) empty() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.tasks) == 0
}

func (l *leases) covers(c *controller) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, t := range l.tasks {
		if t.controller == c {
			return true
		}
	}
	return false
}

func (l *leases) lost(t *task) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return t.lost
}

// Confirm implements the client's Permit.
func (t *task) Confirm(ctx context.Context) error { return t.controller.worker.leases.confirm(ctx, t) }

// confirm returns nil once the task's lease is in force. Past the deadline it waits for a renewal.
func (l *leases) confirm(ctx context.Context, t *task) (err error) {
	settled := l.changed.await(ctx.Done(), func() bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		if err = t.lost; err == nil && l.tasks[t.Token] != t {
			err = errTaskEnded
		}
		return err != nil || time.Now().Before(t.deadline)
	})
	if !settled {
		return context.Cause(ctx)
	}
	return err
}
