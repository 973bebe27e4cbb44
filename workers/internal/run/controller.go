package run

import (
	"context"
	"log/slog"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/retry"
	"github.com/crdbus/crdbus/workers/internal/client"
	"github.com/crdbus/crdbus/workers/internal/writes"
)

// slowFlush is how long a flush may leave slots idle before the worker asks the dispatcher for more
// keys. Most flushes end, and their reports ask anyway, before such a request could be answered.
const slowFlush = 4 * time.Millisecond

// Definition is a controller's declaration together with its Go code.
type Definition struct {
	Spec protocol.Controller
	// Sources matches Spec.Sources, element for element.
	Sources    []Source
	Reconciler reconcile.Reconciler
	// Timeout, unless zero, bounds each reconcile.
	Timeout time.Duration
}

// controller takes one declaration's tasks from their arrival to their report.
type controller struct {
	spec       protocol.Controller
	opts       Options
	activity   *activity
	reconciler reconciler
	router     router

	phase      phase // The Runner's mu guards it.
	tasks      counter
	slots      slots
	remembered rememberedKeys
}

func newController(definition Definition, opts Options, metrics metrics, activity *activity) *controller {
	spec := definition.Spec
	opts.Log = opts.Log.With(slog.String("controller", spec.Name))
	return &controller{
		spec: spec, opts: opts, activity: activity, slots: newSlots(spec),
		router: router{opts: opts, spec: spec, sources: definition.Sources},
		reconciler: reconciler{
			opts: opts, spec: spec, user: definition.Reconciler, timeout: definition.Timeout, metrics: metrics.of(spec.Name, spec.Concurrency),
		},
	}
}

// takeOn counts tasks, each of which must have its report passed to finish.
func (c *controller) takeOn(count int) {
	c.tasks.add(count)
	c.activity.tasks.add(count)
}

func (c *controller) finish(reports ...protocol.Report) {
	c.opts.Leases.Report(reports...)
	for range reports {
		c.tasks.done()
		c.activity.tasks.done()
	}
}

// startRouting needs no slot, since the dispatcher grants a worker one routing task of a source at a time.
func (c *controller) startRouting(t *task) {
	c.takeOn(1)
	c.activity.userCode.start(func() { c.finish(t.end(c.router.run(t))) })
}

// startReconciles queues keys that were granted together.
func (c *controller) startReconciles(ctx context.Context, tasks []*task) {
	c.takeOn(len(tasks))
	ready := tasks[:0]
	for _, t := range tasks {
		if kinds := c.opts.Client.FencedKinds(&t.Task); len(kinds) > 0 {
			c.queueAfterFences(ctx, t, kinds)
		} else {
			ready = append(ready, t)
		}
	}
	if len(ready) > 0 {
		c.queue(ctx, ready)
	}
}

// queueAfterFences lets a key wait for its fences outside the slots, and asks for another key meanwhile.
func (c *controller) queueAfterFences(ctx context.Context, t *task, kinds []protocol.Kind) {
	c.slots.countFenced(1)
	c.opts.Leases.ReportPrefetch()
	c.activity.helpers.start(func() {
		c.opts.Client.AwaitFences(t.ctx, &t.Task, kinds)
		c.slots.countFenced(-1)
		t.arrivedAt = time.Now()
		c.queue(ctx, []*task{t})
	})
}

// prefetch is how many more leases than its concurrency the controller wants. While its reconciles
// wait for a kind it wants none at all, so that its keys stay in the dispatcher's queue.
func (c *controller) prefetch() int {
	if c.opts.Client.Stalled(c.spec.Name) {
		return -c.spec.Concurrency
	}
	return c.slots.prefetch()
}

func (c *controller) queue(ctx context.Context, tasks []*task) {
	if len(tasks) > 1 {
		c.readAhead(ctx, tasks)
	}
	loops, mustWatch := c.slots.add(tasks)
	for range loops {
		c.activity.userCode.start(func() { c.reconcileWaiting(ctx) })
	}
	if mustWatch {
		c.activity.helpers.start(func() { c.returnOverdue(ctx) })
	}
}

// readAhead fetches the keys' objects in one request, since nearly every reconcile starts by
// reading its own.
func (c *controller) readAhead(ctx context.Context, tasks []*task) {
	granted := make([]protocol.Task, len(tasks))
	for i, t := range tasks {
		granted[i] = t.Task
	}
	read := c.opts.Client.NewReadAhead(c.spec.Sources[0].Ref, granted, tasks[0].revision, tasks[0].floors)
	for _, t := range tasks {
		t.readAhead = read
	}
	c.activity.helpers.start(func() { read.Fetch(ctx) })
}

// returnOverdue gives back the keys that wait too long for a slot, until none waits.
func (c *controller) returnOverdue(ctx context.Context) {
	for anyWaits := true; anyWaits && retry.Sleep(ctx, prefetchPatience/2); {
		var overdue []*task
		overdue, anyWaits = c.slots.takeOverdue()
		for _, t := range overdue {
			c.finish(t.end(returned))
		}
	}
}

// reconcileWaiting fills one slot until no waiting key can start.
func (c *controller) reconcileWaiting(ctx context.Context) {
	for t := c.slots.next(); t != nil; t = c.slots.next() {
		began := time.Now()
		report, journal := c.reconciler.run(t)
		ended := endedTask{task: t, report: report}
		if journal != nil {
			// That wait is the round trip which prefetching hides. Counted as work, it would shrink the prefetch.
			began = began.Add(journal.BatchWait())
			ended.marks = journal.Marks()
			c.remember(t.Key, report, journal)
		}
		switch state, batch := c.slots.end(ended, began); state {
		case batchDue:
			c.reportBatch(ctx)
		case batchOpened:
			c.activity.helpers.start(func() {
				if retry.Sleep(ctx, reportLinger) && c.slots.isOpen(batch) {
					c.reportBatch(ctx)
				}
			})
		case batchGrowing:
		}
	}
}

// reportBatch reports the ended tasks once the watcher has seen their writes. It does not block.
func (c *controller) reportBatch(ctx context.Context) {
	batch, starved := c.slots.takeBatch()
	if len(batch) == 0 {
		return // Another goroutine was quicker.
	}
	var marks []protocol.Mark
	for i := range batch {
		marks = writes.Merge(marks, batch[i].marks)
	}
	if len(marks) == 0 {
		c.finishBatch(batch, nil)
		return
	}
	c.activity.helpers.start(func() {
		if starved {
			offer := time.AfterFunc(slowFlush, c.opts.Leases.ReportPrefetch)
			defer offer.Stop()
		}
		floors := c.opts.Client.Flush(ctx, marks, batch[0].report.Trace)
		c.finishBatch(batch, floors)
	})
}

// finishBatch reports a batch with the floors that its flush gave.
func (c *controller) finishBatch(batch []endedTask, floors protocol.Floors) {
	c.slots.reported(len(batch))
	reports := make([]protocol.Report, len(batch))
	for i, ended := range batch {
		for _, mark := range ended.marks {
			if resource := mark.GroupResource(); floors.Of(resource) == 0 {
				ended.report.Unmarked = append(ended.report.Unmarked, resource)
			}
		}
		reports[i] = ended.task.end(ended.report)
	}
	reports[0].Floors = floors // Reports arrive in order, so the first speaks for all.
	c.finish(reports...)
}

// remember notes which keys a singleton controller may have in its store.
func (c *controller) remember(key protocol.Key, report protocol.Report, journal *client.Journal) {
	switch {
	case c.spec.Singleton == "":
	case report.Outcome == protocol.Done && journal.ObjectGone():
		c.remembered.remove(key)
	default:
		c.remembered.add(key)
	}
}

// wakeRemembered wakes a singleton's remembered keys, once for each resync.
func (c *controller) wakeRemembered(ctx context.Context, resyncedAt time.Time) {
	wakes, due := c.remembered.startWaking(resyncedAt)
	if !due {
		return
	}
	c.activity.helpers.start(func() {
		defer c.remembered.endWaking()
		_ = sendWakes(ctx, c.opts.Dispatcher, protocol.Wakes{Controller: c.spec.Name, Wakes: wakes}) // It fails only when the worker ends.
	})
}
