// Package lease is a worker's side of its conversation with the dispatcher: heartbeats, deadlines
// and reports. It applies the rules of package leaseholder to the real clock, and guarantees:
//
//   - [Lease.Confirm] returns nil only while the lease is in force. Past the deadline it waits for a
//     renewal, and it fails once the lease is lost.
//   - A report is repeated until a dispatcher acknowledges it, and its lease is renewed until then.
//     So a task that ignores its cancellation goes on holding its key.
//   - The worker is subscribed to a kind's keys before a heartbeat offers to take them.
//   - A dispatcher that is new, or that was out of reach, is told everything again at once.
//   - Every lease has been given up before the dispatcher is told that the worker is leaving.
//
// It knows no transport, and nothing of what a task does.
package lease

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/crdbus/crdbus/internal/leaseholder"
	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
)

// ErrShuttingDown is why the leases of a worker that stops are lost.
var ErrShuttingDown = errors.New("the worker shut down")

// Catalog is the worker's copy of the catalog.
type Catalog interface {
	// Lookup gives a kind's last record, and whether a watcher still keeps it current.
	Lookup(protocol.Ref) (_ protocol.Kind, current bool)
	// Changed is closed when a record next changes.
	Changed() <-chan struct{}
}

// Inbox is where the worker's grants arrive.
type Inbox interface {
	// Subscribe makes these the kinds whose keys can reach the worker.
	Subscribe([]protocol.KindID) error
	// Changed is closed when the connection next goes down or comes up.
	Changed() <-chan struct{}
}

// Work is whatever runs the worker's tasks. Heartbeats and reports describe it.
type Work interface {
	State() State
	// Prefetch says, by controller, how many more leases than its concurrency it can take.
	Prefetch() map[string]int
	// Hung is told, with each heartbeat, of each task that goes on well after its context has ended.
	// It must not block.
	Hung(protocol.Lease)
	// Resynced is told, after each heartbeat, when a singleton controller that this worker serves
	// was last resynced. It must not block.
	Resynced(_ context.Context, controller string, at time.Time)
}

// State is what the worker runs, and whether it wants more work.
type State struct {
	// Declaration starts at 1, and rises whenever a controller is added or removed.
	Declaration uint64
	Controllers []Controller
	// These are as in a protocol.Heartbeat.
	Undeclared        map[string][]protocol.Ref
	Serving, Draining bool
}

// Controller is one controller of a declaration.
type Controller struct {
	Spec protocol.Controller
	// Removing says that it takes no more keys, and will be gone once its tasks have ended.
	Removing bool
	// Waits says why its tasks wait for the watcher.
	Waits []protocol.Problem
}

// Options configures a Holder. Every field is required.
type Options struct {
	// Worker is this worker's name on the bus.
	Worker     string
	Dispatcher protocol.Dispatcher
	Catalog    Catalog
	Log        *slog.Logger
	// ShouldLog reports whether a fault that repeats should be logged this time.
	ShouldLog func(fault string) bool
}

// Holder holds one worker's leases. It is safe for concurrent use.
type Holder struct {
	opts      Options
	leases    table
	reports   reportQueue
	confirmed confirmation
	problems  problemSet
	// heartbeatDue asks for a heartbeat ahead of time, and helloHeard for one that says everything.
	heartbeatDue, helloHeard notify.Signal
}

// New makes a Holder, which sends nothing until Run.
func New(opts Options) *Holder {
	return &Holder{
		opts: opts, leases: table{expiryDue: notify.NewSignal()}, reports: reportQueue{due: notify.NewSignal()},
		heartbeatDue: notify.NewSignal(), helloHeard: notify.NewSignal(),
	}
}

// Run sends heartbeats and reports until ctx ends. It then gives up every lease, and tells the
// dispatcher so.
func (h *Holder) Run(ctx context.Context, inbox Inbox, work Work) {
	var loops sync.WaitGroup
	loops.Go(func() { h.sendReports(ctx, work) })
	loops.Go(func() { h.leases.expire(ctx) })
	h.sendHeartbeats(ctx, inbox, work)
	loops.Wait()
	h.leave(context.WithoutCancel(ctx))
}

// Accept takes a grant, and reports false if the worker has it already or it is from a deposed
// dispatcher. Otherwise the lease must end in exactly one Report.
func (h *Holder) Accept(grant leaseholder.Grant) (_ Lease, isNew bool) {
	lease, state := h.leases.accept(grant)
	if lease == nil {
		return Lease{}, false
	}
	if state == leaseholder.Lapsed {
		h.HeartbeatNow() // The task cannot start until the dispatcher has renewed the lease.
	}
	return Lease{&h.leases, lease}, true
}

// Report ends tasks. It does not wait for the dispatcher. Reports that are passed together travel
// together, so the keys that replace them are granted and read together too.
func (h *Holder) Report(reports ...protocol.Report) {
	h.leases.end(reports)
	h.reports.add(reports)
}

// ReportPrefetch tells the dispatcher of free slots now, without waiting for a task to report.
func (h *Holder) ReportPrefetch() { h.reports.due.Send() }

// HeartbeatNow sends the next heartbeat early. Call it when the State has changed.
func (h *Holder) HeartbeatNow() { h.heartbeatDue.Send() }

// HearHello takes the news that a dispatcher has started to lead, or has reconnected.
func (h *Holder) HearHello(hello protocol.Hello) {
	h.leases.update(func(rules *leaseholder.Table) { rules.AcceptEpoch(hello.Epoch, time.Now()) })
	h.helloHeard.Send()
}

// Match selects leases.
type Match func(protocol.Lease) bool

// All is the Match of every lease.
func All(protocol.Lease) bool { return true }

// OfController matches the leases of one controller.
func OfController(name string) Match {
	return func(lease protocol.Lease) bool { return lease.Controller == name }
}

// Revoke gives up the leases that match, which cancels their tasks.
func (h *Holder) Revoke(match Match, cause error) {
	h.leases.update(func(rules *leaseholder.Table) { rules.Revoke(cause, match.held) })
}

// AwaitReleased waits, for at most limit, until the reports of the matching leases are acknowledged.
func (h *Holder) AwaitReleased(ctx context.Context, match Match, limit time.Duration) {
	h.leases.changed.AwaitFor(ctx, limit, func() bool { return !h.leases.holds(match) })
}

// AwaitDeclared waits until the dispatcher has a declaration or a later one, or ctx ends.
func (h *Holder) AwaitDeclared(ctx context.Context, declaration uint64) {
	h.confirmed.answered.Await(ctx, func() bool { return h.confirmed.has(declaration) })
}

// Answered is closed when a heartbeat is next answered.
func (h *Holder) Answered() <-chan struct{} { return h.confirmed.answered.Next() }

// Rejections gives the dispatcher's reasons for giving some controllers no work, or nil.
func (h *Holder) Rejections() error { return h.confirmed.rejections() }
