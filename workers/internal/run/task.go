package run

import (
	"context"
	"time"

	"github.com/crdbus/crdbus/internal/leaseholder"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/client"
	"github.com/crdbus/crdbus/workers/internal/lease"
	"github.com/crdbus/crdbus/workers/internal/writes"
)

// returned is the report of a task that never started.
var returned = protocol.Report{Outcome: protocol.Returned}

// task is one grant, from its arrival until it is reported.
type task struct {
	protocol.Task
	// revision is how far the dispatcher's copy of the catalog had come when it made the grant.
	revision protocol.CatalogRevision
	floors   protocol.Floors
	// arrivedAt is when the grant came or, if it had to wait for a fence, when that wait ended.
	arrivedAt time.Time
	// readAhead fetches the objects of all the keys that were granted with this one. It is nil if there were no others.
	readAhead *client.ReadAhead

	held lease.Lease
	// ctx is cancelled when the lease is lost or the task is reported.
	ctx    context.Context
	cancel context.CancelCauseFunc
}

// hold takes up the task's lease, and reports false if the same grant has arrived before.
func (t *task) hold(ctx context.Context, leases *lease.Holder, heartbeat uint64, length time.Duration) (isNew bool) {
	t.ctx, t.cancel = context.WithCancelCause(ctx)
	t.held, isNew = leases.Accept(leaseholder.Grant{Lease: t.Lease, Heartbeat: heartbeat, Length: length, Cancel: t.cancel})
	if !isNew {
		t.cancel(nil)
	}
	return isNew
}

// begin waits until the task may start, and gives the context for the user's code. The journal is
// nil if the lease was lost first. Otherwise the calling goroutine must close it.
func (t *task) begin(opts *Options, forKind protocol.Ref) (context.Context, *client.Journal) {
	opts.Catalog.Reach(t.ctx, t.revision)
	if t.held.Confirm(t.ctx) != nil {
		return t.ctx, nil
	}
	return opts.Client.Begin(t.ctx, client.Task{
		Task: t.Task, Revision: t.revision, Floors: t.floors, Permit: &t.held, For: forKind, ReadAhead: t.readAhead, ArrivedAt: t.arrivedAt,
	})
}

// end cancels the task's context, and gives its report to send.
func (t *task) end(report protocol.Report) protocol.Report {
	t.cancel(writes.ErrTaskEnded)
	report.Lease = t.Lease
	return report
}
