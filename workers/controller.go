package workers

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/internal/protocol"
)

// A controller whose reconciles are quick takes a few keys ahead, to hide the round trip to the
// dispatcher. It gives back any that it has not started within prefetchPatience.
const (
	prefetchBelow    = 50 * time.Millisecond
	prefetchWork     = 4 * time.Millisecond
	prefetchPatience = 200 * time.Millisecond
	maxPrefetch      = 256
)

// controller runs one declaration's tasks in this process.
type controller struct {
	worker     *Worker
	spec       protocol.Controller
	sources    []source
	reconciler reconcile.Reconciler
	timeout    time.Duration
	log        *slog.Logger
	metrics    controllerMetrics

	memory memory

	removing atomic.Bool
	tasks    atomic.Int64

	mu      sync.Mutex
	waiting []*task
	// running may have a key whose lease is lost. It keeps its slot, and its key, until it returns.
	running map[protocol.Key]*task
	runners int
	// ended is the next batch to finish. finishing also counts the batches being flushed.
	ended     []endedTask
	finishing int
	// typical is a moving average of the time that a reconcile takes.
	typical  time.Duration
	ranAt    time.Time
	checking bool
}

func newController(w *Worker, spec protocol.Controller, sources []source, r reconcile.Reconciler, timeout time.Duration) *controller {
	return &controller{
		worker: w, spec: spec, sources: sources, reconciler: r, timeout: timeout,
		log: w.log.With("controller", spec.Name), metrics: w.metrics.of(spec.Name, spec.Concurrency),
		running: map[protocol.Key]*task{}, typical: prefetchBelow,
	}
}

// accept starts a message's tasks. Each of them ends in exactly one call of finish.
func (w *Worker) accept(ctx context.Context, grants protocol.Grants) {
	now, keys := time.Now(), map[*controller][]*task{}
	for _, granted := range grants.Tasks {
		c := w.controller(granted.Controller)
		t := &task{Task: granted, controller: c, catalog: grants.Catalog, arrivedAt: now}
		t.ctx, t.cancel = context.WithCancelCause(ctx)
		if added, lapsed := w.leases.add(t, grants.Heartbeat); !added {
			t.cancel(nil)
			continue
		} else if lapsed {
			signal(w.beatNow)
		}
		if w.tasks.Add(1); c != nil {
			c.tasks.Add(1)
		}
		switch {
		case c == nil || w.draining.Load() || (t.Route == nil && c.removing.Load()):
			w.finish(t, protocol.Report{Outcome: protocol.Returned})
		case t.Route != nil:
			w.serving.Store(true)
			go func() { w.finish(t, c.route(t)) }()
		default:
			w.serving.Store(true)
			keys[c] = append(keys[c], t)
		}
	}
	for c, tasks := range keys {
		if len(tasks) > 1 {
			granted := make([]protocol.Task, len(tasks))
			for i, t := range tasks {
				granted[i] = t.Task
			}
			ahead := w.client.NewReadAhead(c.spec.Sources[0].Ref, granted, grants.Catalog)
			for _, t := range tasks {
				t.ahead = ahead
			}
			go ahead.Fetch(ctx)
		}
		c.enqueue(tasks)
	}
}

func (w *Worker) finish(t *task, report protocol.Report) {
	t.cancel(errTaskEnded)
	report.Lease = t.Lease
	w.reporter.add(report)
	last := t.controller != nil && t.controller.tasks.Add(-1) == 0
	if w.tasks.Add(-1) == 0 || last {
		w.idle.notify()
	}
}

func (c *controller) enqueue(tasks []*task) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.waiting = append(c.waiting, tasks...)
	for range min(len(tasks), c.spec.Concurrency-c.runners) {
		c.runners++
		go c.work()
	}
	c.checkLater()
}

// checkLater needs mu.
func (c *controller) checkLater() {
	if !c.checking && len(c.waiting) > 0 {
		c.checking = true
		time.AfterFunc(prefetchPatience/2, c.returnOverdue)
	}
}

func (c *controller) returnOverdue() {
	c.mu.Lock()
	var overdue []*task
	for len(c.waiting) > 0 && time.Since(c.waiting[0].arrivedAt) > prefetchPatience {
		overdue, c.waiting = append(overdue, c.waiting[0]), c.waiting[1:]
		c.typical = max(c.typical, prefetchBelow)
	}
	c.checking = false
	c.checkLater()
	c.mu.Unlock()
	for _, t := range overdue {
		c.worker.finish(t, protocol.Report{Outcome: protocol.Returned})
	}
}

// work runs waiting keys until there is none.
func (c *controller) work() {
	for t := c.take(); t != nil; t = c.take() {
		began := time.Now()
		s, report := c.reconcile(t)
		if c.spec.Singleton != "" {
			c.memory.note(t.Key, s, report)
		}
		ended := endedTask{t, report, s.Marks()}
		c.mu.Lock()
		delete(c.running, t.Key)
		c.ranAt = time.Now()
		c.typical += (min(c.ranAt.Sub(began), 2*prefetchBelow) - c.typical) / 4
		c.ended, c.finishing = append(c.ended, ended), c.finishing+1
		first, due := len(c.ended) == 1, len(c.ended) >= len(c.waiting)
		c.mu.Unlock()
		if due {
			c.finishEnded()
		} else if first {
			time.AfterFunc(reportLinger, c.finishEnded)
		}
	}
}

func (c *controller) take() *task {
	c.mu.Lock()
	defer c.mu.Unlock()
	i := slices.IndexFunc(c.waiting, func(t *task) bool { return c.running[t.Key] == nil })
	if i < 0 {
		c.runners--
		return nil
	}
	t := c.waiting[i]
	c.waiting, c.running[t.Key] = slices.Delete(c.waiting, i, i+1), t
	return t
}

// extraSlots says, by controller, how many more leases than its concurrency the worker can hold.
func (w *Worker) extraSlots() (extra map[string]int) {
	w.mu.RLock()
	defer w.mu.RUnlock()
	for name, c := range w.controllers {
		if n := c.extraSlots(); n != 0 {
			if extra == nil {
				extra = map[string]int{}
			}
			extra[name] = n
		}
	}
	return extra
}

func (c *controller) extraSlots() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	extra := c.finishing
	for _, t := range c.running {
		if t.ctx.Err() != nil {
			extra--
		}
	}
	// How quick reconciles were before a pause says little of the next ones.
	if c.typical < prefetchBelow && c.spec.Limit == 0 && (len(c.running) > 0 || time.Since(c.ranAt) < reportLinger) {
		extra += min(maxPrefetch, c.spec.Concurrency*max(2, int(prefetchWork/max(c.typical, time.Microsecond))))
	}
	return extra
}
