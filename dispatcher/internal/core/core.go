// Package core decides who reconciles what, and when. It composes three parts that know nothing of each
// other: package sources turns events into keys, package queue orders the keys, and package leases
// knows the workers and what each holds. It guarantees:
//
//   - A key that is woken is granted afterwards, however often it was woken or granted before.
//   - A key has one lease at a time, across leaders, and across controllers that share it by claims.
//   - A key goes only to a build that claims it. If none does, it goes to one that has work to undo.
//   - A change that was missed is replayed from the watcher's history. If that lacks it, a resync follows.
//   - What TakeHeld gives lets a successor run every key that is owed a run, and no other.
//
// It does no I/O and reads no clock: the caller sets the time, passes in messages, and carries out
// what Ready returns. A Core lasts one term, and is not safe for concurrent use.
package core

import (
	"time"

	"github.com/crdbus/crdbus/dispatcher/internal/leases"
	"github.com/crdbus/crdbus/dispatcher/internal/sources"
	"github.com/crdbus/crdbus/internal/kinds"
	"github.com/crdbus/crdbus/internal/protocol"
)

// tickInterval is how often the core looks for what time alone brings about, such as an expired lease.
const tickInterval = 100 * time.Millisecond

// Core is the dispatcher's state.
type Core struct {
	takeover takeover
	loading  loading
	now      time.Time
	// nextTick is when the next tick is due. No key's timer is due before nextTimer, if that is set.
	nextTick, nextTimer time.Time

	// These follow the watcher.
	catalog        kinds.Catalog
	feeds          *sources.Feeds
	undeclared     undeclaredKinds
	demand         protocol.Demand
	demandSentAt   time.Time
	watcherHeardAt time.Time

	controllers controllers
	claims      sources.Claims

	leases *leases.Table
	fences *leases.Fences
	// singletons gives the ID of the worker that runs each singleton group.
	singletons map[string]string
	// blockedBy names, for a lease, the other claimants whose keys wait for it to end.
	blockedBy map[protocol.Token][]string

	suspects suspects
	refused  refusals
	probes   []Probe

	outbox outbox
}

// New starts a term.
func New(term Term, now time.Time) *Core {
	c := &Core{
		now: now, nextTick: now,
		demand:      protocol.Demand{ID: protocol.DemandID{Epoch: term.Epoch}},
		undeclared:  undeclaredKinds{namedAt: map[undeclaredUse]time.Time{}},
		controllers: controllers{byName: map[string]*controller{}},
		leases:      leases.NewTable(term.Epoch), fences: leases.NewFences(term.Epoch), singletons: map[string]string{},
		blockedBy: map[protocol.Token][]string{}, refused: refusals{},
		outbox: outbox{pages: map[uint64]string{}},
	}
	c.feeds = sources.NewFeeds(&c.catalog)
	c.holdScans(true)
	c.beginTakeover(term)
	return c
}

// SetTime gives the time of the inputs that follow. Call it at least at every NextTick: a longer gap
// is taken for a pause of the dispatcher.
func (c *Core) SetTime(now time.Time) {
	if gap := now.Sub(c.now); gap >= ownPause {
		c.excusePause(gap)
	}
	c.now = now
}

// NextTick is when Ready should be called if nothing happens before.
func (c *Core) NextTick() time.Time {
	if !c.nextTimer.IsZero() && c.nextTimer.Before(c.nextTick) {
		return c.nextTimer
	}
	return c.nextTick
}

// Ready fires what is due and grants what it can. Give it the waiting heartbeats first, or it
// may expire leases that they would have renewed.
func (c *Core) Ready() Actions {
	if !c.nextTimer.IsZero() && !c.now.Before(c.nextTimer) {
		c.fireTimers()
	}
	if !c.now.Before(c.nextTick) {
		c.nextTick = c.now.Add(tickInterval)
		c.tickWorkers()
		c.tickSuspects()
		c.tickControllers()
		c.undeclared.expire(c.now)
	}
	for ctl := range c.controllers.takeActive() {
		ctl.queue.FireDue(c.now)
		c.dispatch(ctl)
		c.noteTimer(ctl)
	}
	c.updateDemand()
	return c.outbox.take()
}

func (c *Core) fireTimers() {
	c.nextTimer = time.Time{}
	for _, ctl := range c.controllers.ordered {
		fired := ctl.queue.FireDue(c.now)
		if fired {
			c.controllers.activate(ctl)
		}
		c.noteTimer(ctl)
	}
}

// noteTimer keeps nextTimer true after a change to a controller's queue.
func (c *Core) noteTimer(ctl *controller) {
	if due := ctl.queue.NextDue(); !due.IsZero() && (c.nextTimer.IsZero() || due.Before(c.nextTimer)) {
		c.nextTimer = due
	}
}
