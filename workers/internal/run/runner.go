// Package run runs a worker's tasks. A task is either a key to reconcile, or some events to put
// through a source's predicates and handler. It guarantees:
//
//   - Every grant ends in exactly one report, and its Go code starts only under a lease in force.
//   - A controller reconciles at most its concurrency of keys at once, besides a few that are hung.
//   - It never runs one key twice at once, even while a reconcile that has lost its lease has yet to return.
//   - A reconcile is reported only once the watcher has seen its writes, or else with a request for
//     a fence. Its slot is free meanwhile, and a key that waits for a fence has none yet.
//   - A panic in the user's code ends nothing but its own reconcile or event.
//   - No Secret is requested from the API server if its metadata shows that it can wake nothing.
package run

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.opentelemetry.io/otel/attribute"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/routing"
	"github.com/crdbus/crdbus/workers/internal/catalog"
	"github.com/crdbus/crdbus/workers/internal/client"
	"github.com/crdbus/crdbus/workers/internal/lease"
	"github.com/crdbus/crdbus/workers/internal/scope"
)

// partingTimeout bounds each last wait of a worker or controller that stops: for cancelled tasks to
// return, and for reports to be acknowledged.
const partingTimeout = time.Second

var errRemoved = errors.New("the controller was removed")

// Options names what a Runner works with. Every field is required.
type Options struct {
	Leases     *lease.Holder
	Client     *client.Client
	Catalog    *catalog.Copy
	Scope      scope.Scope
	Watcher    protocol.Watcher
	Dispatcher protocol.Dispatcher
	Log        *slog.Logger
	// ShouldLog reports whether a fault that repeats should be logged this time.
	ShouldLog func(fault string) bool
	// SpanAttributes describes, for a trace, how the keys of a kind reach this worker.
	SpanAttributes func(protocol.KindID) []attribute.KeyValue
}

// Runner holds a worker's controllers, and hands each grant to the one that it names. It is safe for concurrent use.
type Runner struct {
	opts     Options
	metrics  metrics
	activity activity
	// serving says that a task has been taken on.
	serving atomic.Bool

	// mu is held for reading while grants are accepted. Whoever changes a phase therefore knows that
	// every task accepted in the old phase has been counted.
	mu          sync.RWMutex
	phase       phase
	controllers map[string]*controller
	// declaration counts the changes to controllers.
	declaration uint64
}

// phase says whether a Runner, or one of its controllers, takes new work. It never goes back.
type phase int

const (
	working  phase = iota
	stopping       // The tasks that it has go on, and new ones are given back.
)

// New makes a Runner with no controllers.
func New(opts Options) (*Runner, error) {
	metrics, err := newMetrics()
	if err != nil {
		return nil, err
	}
	return &Runner{opts: opts, metrics: metrics, controllers: map[string]*controller{}, declaration: 1}, nil
}

// Add declares a controller.
func (r *Runner) Add(definition Definition) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	spec := &definition.Spec
	if r.controllers[spec.Name] != nil {
		return fmt.Errorf("controller %q: this worker has one of that name; Remove it first", spec.Name)
	}
	kind := spec.Sources[0].Ref
	for _, other := range r.controllers {
		if reason := routing.Overlap(spec, &other.spec, kind.String()); reason != "" && other.spec.Sources[0].Ref == kind {
			return fmt.Errorf("%s; change one claim", reason)
		}
	}
	r.controllers[spec.Name] = newController(definition, r.opts, r.metrics, &r.activity)
	r.redeclareLocked()
	return nil
}

// redeclareLocked tells the client and the dispatcher that the set of controllers has changed.
func (r *Runner) redeclareLocked() {
	var kinds []protocol.Ref
	for _, c := range r.controllers {
		for _, source := range c.spec.Sources {
			kinds = append(kinds, source.Ref)
		}
	}
	r.opts.Client.Declare(kinds)
	r.declaration++
	r.opts.Leases.HeartbeatNow()
}

func (r *Runner) controller(name string) *controller {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.controllers[name]
}

// Remove stops a controller and waits for its tasks. If ctx ends first, they are cancelled.
func (r *Runner) Remove(ctx context.Context, name string) error {
	c := r.controller(name)
	if c == nil {
		return errors.New("this worker has none of that name")
	}
	r.stop(&c.phase)
	finished := c.tasks.awaitZero(ctx)

	r.mu.Lock()
	// A concurrent Remove may have been first, and the name may belong to a new controller by now.
	if r.controllers[name] == c {
		if !finished {
			r.opts.Leases.Revoke(lease.OfController(name), errRemoved)
		}
		delete(r.controllers, name)
		r.redeclareLocked()
	}
	r.mu.Unlock()
	if !finished {
		return fmt.Errorf("its reconciles were cancelled: %w", ctx.Err())
	}
	// The last reports may name finalizers, which a Forget that follows should list.
	r.opts.Leases.AwaitReleased(ctx, lease.OfController(name), partingTimeout)
	return nil
}

// stop moves the Runner's phase or a controller's to stopping, and tells the dispatcher.
func (r *Runner) stop(which *phase) {
	r.mu.Lock()
	*which = stopping
	r.mu.Unlock()
	r.opts.Leases.HeartbeatNow()
}

// Accept starts the tasks of a message. They, and every goroutine that serves them, end with ctx.
func (r *Runner) Accept(ctx context.Context, grants protocol.Grants) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	now, keys := time.Now(), map[*controller][]*task{}
	for _, granted := range grants.Tasks {
		c := r.controllers[granted.Controller]
		var length time.Duration // The lease of an unknown controller permits nothing.
		if c != nil {
			length = c.spec.Lease
		}
		t := &task{Task: granted, revision: grants.Catalog, floors: grants.Floors, arrivedAt: now}
		if !t.hold(ctx, r.opts.Leases, grants.Heartbeat, length) {
			continue
		}
		// A controller that is being removed still takes routing tasks. Withdrawing its offer stops only
		// keys, so the dispatcher would grant a returned routing task again.
		if c == nil || r.phase == stopping || (c.phase == stopping && t.Route == nil) {
			r.opts.Leases.Report(t.end(returned))
			continue
		}
		r.serving.Store(true)
		if t.Route != nil {
			c.startRouting(t)
		} else {
			keys[c] = append(keys[c], t)
		}
	}
	for c, tasks := range keys {
		c.startReconciles(ctx, tasks)
	}
}

// Drain stops taking work, and returns once the tasks have ended and been reported. It cancels
// those that take longer than timeout, and does not wait long for them to notice.
func (r *Runner) Drain(ctx context.Context, timeout time.Duration) {
	r.stop(&r.phase)
	if !r.activity.tasks.awaitZeroFor(ctx, timeout) {
		r.opts.Log.Warn("cancelling the reconciles that did not finish in time", "timeout", timeout)
		r.opts.Leases.Revoke(lease.All, lease.ErrShuttingDown)
		r.activity.tasks.awaitZeroFor(ctx, partingTimeout)
	}
	r.opts.Leases.AwaitReleased(ctx, lease.All, partingTimeout)
}

// Wait returns once the Runner's goroutines have ended. Call it after Drain, when the context that
// Accept was given has ended. It cannot wait for user code that ignores its context.
func (r *Runner) Wait() { r.activity.wait() }

// State implements lease.Work.
func (r *Runner) State() lease.State {
	r.mu.RLock()
	defer r.mu.RUnlock()
	state := lease.State{Declaration: r.declaration, Serving: r.serving.Load(), Draining: r.phase == stopping}
	state.Undeclared = r.opts.Client.UndeclaredKinds()
	for _, name := range slices.Sorted(maps.Keys(r.controllers)) {
		c := r.controllers[name]
		state.Controllers = append(state.Controllers, lease.Controller{Spec: c.spec, Removing: c.phase == stopping, Waits: r.opts.Client.Waits(name)})
	}
	return state
}

// Prefetch implements lease.Work.
func (r *Runner) Prefetch() (prefetch map[string]int) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	for name, c := range r.controllers {
		if count := c.prefetch(); count != 0 {
			if prefetch == nil {
				prefetch = map[string]int{}
			}
			prefetch[name] = count
		}
	}
	return prefetch
}

// Hung implements lease.Work.
func (r *Runner) Hung(hung protocol.Lease) {
	if c := r.controller(hung.Controller); c != nil && c.slots.vacate(hung) {
		c.opts.Log.Warn("a reconcile goes on although its context has ended; other keys get its slot", "namespace", hung.Key.Namespace, "name", hung.Key.Name)
		r.opts.Leases.ReportPrefetch()
	}
}

// Resynced implements lease.Work.
func (r *Runner) Resynced(ctx context.Context, name string, at time.Time) {
	if c := r.controller(name); c != nil {
		c.wakeRemembered(ctx, at)
	}
}
