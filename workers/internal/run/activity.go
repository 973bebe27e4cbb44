package run

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/crdbus/crdbus/internal/notify"
)

// activity counts what all of a worker's controllers have under way, removed ones included.
type activity struct {
	// tasks counts those that were taken on and have not been reported.
	tasks counter
	// userCode counts the goroutines that run reconcilers and handlers, and helpers all the others.
	userCode, helpers counter
}

// wait returns when every goroutine has ended, unless a task is stuck in the user's code.
func (a *activity) wait() {
	a.helpers.awaitZero(context.Background())
	if a.tasks.isZero() {
		a.userCode.awaitZero(context.Background())
	}
}

// counter is like a sync.WaitGroup, but a wait can be given up, and the count may rise during one.
type counter struct {
	count       atomic.Int64
	reachedZero notify.Broadcast
}

func (c *counter) add(n int) { c.count.Add(int64(n)) }

func (c *counter) done() {
	if c.count.Add(-1) == 0 {
		c.reachedZero.Notify()
	}
}

// start runs f in a goroutine, which is counted until f returns.
func (c *counter) start(f func()) {
	c.add(1)
	go func() {
		defer c.done()
		f()
	}()
}

func (c *counter) isZero() bool { return c.count.Load() == 0 }

func (c *counter) awaitZero(ctx context.Context) bool { return c.reachedZero.Await(ctx, c.isZero) }

func (c *counter) awaitZeroFor(ctx context.Context, limit time.Duration) bool {
	return c.reachedZero.AwaitFor(ctx, limit, c.isZero)
}
