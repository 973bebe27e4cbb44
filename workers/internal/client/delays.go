package client

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v4"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/retry"
)

const (
	// watcherPatience is how long a List waits for a watcher that is away. It outlasts an election,
	// and the pauses and outages of the bus that cancel no reconcile.
	watcherPatience = 15 * time.Second
	// newWatcherPatience is how long a new watcher has to say that it is listing a kind.
	newWatcherPatience = 3 * time.Second
	// These bound the pause before a delayed read is made again.
	firstReadRetry, longestReadRetry = 10 * time.Millisecond, 200 * time.Millisecond
	// noticeableDelay is how long a read has waited before status shows it.
	noticeableDelay = time.Second
)

// delayedRead is one read's wait for the watcher. Call end when it is over.
type delayedRead struct {
	watcher *watcherSource
	began   time.Time
	pauses  backoff.BackOff
	// permit is nil unless a running task makes the read.
	permit Permit
	// waiter is counted in the watcher's waiters while its delay is set.
	waiter waiter
}

// waiter is what is told of the reads that wait.
type waiter struct {
	controller string
	resource   schema.GroupResource
	delay      protocol.Delay
	inSlot     bool
}

// diagnose says why a read that got no answer should wait, or "" if the API server must answer it.
// It brings kind up to date for the next try.
func (d *delayedRead) diagnose(kind *protocol.Kind, refusal protocol.Delay) protocol.Delay {
	record, current := d.watcher.catalog.Lookup(protocol.RefOf(kind.GroupVersionKind()))
	heardAt, replacedAt := d.watcher.catalog.Contact()
	switch {
	case heardAt.IsZero() || d.watcher.stopped.Load():
		return ""
	case record.KindID != kind.KindID || (kind.UID != "" && record.UID != kind.UID) || record.Missing():
		return ""
	case record.Reason == protocol.ReasonUnreachable, !current && (record.Watch != 0 || record.Reason == protocol.ReasonListing):
		return protocol.DelayNoWatcher
	case record.Reason == protocol.ReasonListing:
		return protocol.DelayListing
	case record.Watch != 0:
		*kind = record
		return refusal
	case record.State.Usable() && time.Since(replacedAt) < newWatcherPatience:
		return protocol.DelayListing
	}
	return ""
}

// overdue reports whether the read should turn to the API server after all. A watcher that is at work
// is waited for as long as it takes, because the API server would answer a worker no sooner.
func (d *delayedRead) overdue(ctx context.Context, delay protocol.Delay) bool {
	waited := time.Since(d.began)
	if deadline, ok := ctx.Deadline(); ok && waited >= time.Until(deadline) {
		return true // The caller needs the other half of its time for the API server.
	}
	heardAt, _ := d.watcher.catalog.Contact()
	return delay == protocol.DelayNoWatcher && max(waited, time.Since(heardAt)) >= watcherPatience
}

// expect counts the read as waiting for a reason.
func (d *delayedRead) expect(delay protocol.Delay) {
	if delay != d.waiter.delay {
		previous := d.waiter
		d.waiter.delay = delay
		d.watcher.waiters.replace(previous, d.waiter, d.began)
	}
}

// pause waits until the next try. It fails if ctx ends first, or the task loses its lease.
func (d *delayedRead) pause(ctx context.Context, delay protocol.Delay) error {
	d.expect(delay)
	if d.pauses == nil {
		d.pauses = retry.Schedule(firstReadRetry, longestReadRetry)
	}
	sleep := func() { retry.Sleep(ctx, d.pauses.NextBackOff()) }
	if d.permit == nil {
		sleep()
		return ctx.Err()
	}
	// The outage that keeps the watcher away may keep the dispatcher away too, and must not cancel the task.
	return cmp.Or(d.permit.Idle(ctx, sleep), ctx.Err())
}

func (d *delayedRead) end() {
	if d.waiter.delay != "" {
		d.watcher.waiters.replace(d.waiter, waiter{}, d.began)
	}
}

// waiters counts the reads that wait. It is safe for concurrent use.
type waiters struct {
	// changed, unless nil, is called when a sort of waiter appears or disappears.
	changed func()

	mu     sync.Mutex
	groups map[waiter]waiterGroup
}

type waiterGroup struct {
	count int
	since time.Time
}

// replace counts a read as one sort of waiter instead of another. One with no delay is not counted.
func (w *waiters) replace(previous, next waiter, since time.Time) {
	w.mu.Lock()
	changed := false
	if group := w.groups[previous]; group.count > 1 {
		w.groups[previous] = waiterGroup{group.count - 1, group.since}
	} else if group.count == 1 {
		delete(w.groups, previous)
		changed = true
	}
	if next.delay != "" {
		group := w.groups[next]
		w.groups[next] = waiterGroup{group.count + 1, cmp.Or(group.since, since)}
		changed = changed || group.count == 0
	}
	w.mu.Unlock()
	if changed && w.changed != nil {
		w.changed()
	}
}

// Stalled reports whether one of a controller's reconciles waits for a kind that the watcher cannot
// serve to anyone. More of its keys would only fill slots to wait as well.
func (c *Client) Stalled(controller string) bool {
	w := &c.watcher.waiters
	w.mu.Lock()
	defer w.mu.Unlock()
	for waiter := range w.groups {
		if waiter.controller == controller && waiter.inSlot && waiter.delay != protocol.DelayCatchingUp {
			return true
		}
	}
	return false
}

// Waits says, for status, why a controller's tasks have been waiting for the watcher.
func (c *Client) Waits(controller string) (problems []protocol.Problem) {
	w := &c.watcher.waiters
	w.mu.Lock()
	defer w.mu.Unlock()
	for waiter, group := range w.groups {
		if waiter.controller == controller && time.Since(group.since) >= noticeableDelay {
			problems = append(problems, waiter.problem())
		}
	}
	slices.SortFunc(problems, func(a, b protocol.Problem) int { return cmp.Compare(a.Message, b.Message) })
	return slices.Compact(problems)
}

func (w waiter) problem() protocol.Problem {
	problem := protocol.Problem{Reason: string(w.delay), Resource: w.resource.String()}
	switch w.delay {
	case protocol.DelayListing:
		problem.Message = "Lists of " + problem.Resource + " wait while the watcher lists the kind"
	case protocol.DelayCatchingUp:
		problem.Message = "some keys wait while the watcher makes sure that it has every earlier write to " + problem.Resource
	default:
		problem.Message = "Lists of " + problem.Resource + " wait for the watcher, which does not answer or cannot reach the API server"
		problem.Remedy = "check the watcher's log, and run a second watcher as a standby"
	}
	return problem
}
