// Package core decides who reconciles what, and when. It does no I/O and reads no clock: the
// caller sets the time, feeds it messages, and carries out what Ready returns. It guarantees:
//
//   - A key that is woken is granted afterwards, however often it was woken or granted before.
//   - A key has one lease at a time, across leaders, and across controllers that share it by claims.
//   - Whatever may have been missed is made up for by a resync.
//   - Every waiting key has a record in HELD, or is about to be given one by TakeHeld.
//
// A Core lasts one term, and is not safe for concurrent use.
package core

import (
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/kinds"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	sweepInterval = 100 * time.Millisecond
	// restorePatience is how long work waits for HELD. Without it, only back-off starts over.
	restorePatience = 2 * time.Second
	// handoverPatience replaces it after a handover that has the back-off, of at most maxHandedRetries keys.
	handoverPatience = 200 * time.Millisecond
	maxHandedRetries = 256
)

// Term says how a Core came to lead.
type Term struct {
	Epoch uint64
	// Previous is the predecessor's epoch, or zero if there was none.
	Previous uint64
	// Handover is used only if it is the predecessor's.
	Handover protocol.Handover
}

// Actions is what the caller must do.
type Actions struct {
	Deliveries []*Delivery
	Scans      []Scan
	Demand     *protocol.Demand
}

// Delivery is one message of grants: keys of Kind, or routing tasks if Kind is zero.
type Delivery struct {
	Worker string
	Kind   protocol.KindID
	Grants protocol.Grants
	// Waits has an element for each key.
	Waits []Wait
}

// Wait tells how the task at Index came to be granted.
type Wait struct {
	Index int
	Since time.Time
	// Released is when a missing kind let the key go, or zero if none held it.
	Released time.Time
	// Causes are the traces of the events merged into the task, the first being its parent.
	Causes []string
}

// Queued is when the key began to wait for a worker.
func (w Wait) Queued() time.Time {
	if w.Released.After(w.Since) {
		return w.Released
	}
	return w.Since
}

// Scan asks for a page of keys, to be passed to Scanned with its ID.
type Scan struct {
	ID      uint64
	Request protocol.KeysRequest
}

// Core is the dispatcher's state.
type Core struct {
	epoch          uint64
	successor      bool
	started, now   time.Time
	nextSweep      time.Time
	actions        Actions
	lastToken      uint64
	lastScan       uint64
	eventsSeen     uint64
	restored       bool
	heldPatience   time.Duration
	unknownLeases  bool // the predecessor may have left leases that nobody told us of
	fence          protocol.Fence
	fenceIssuedAt  time.Time
	catalog        kinds.Catalog
	watcherHeardAt time.Time
	demand         protocol.Demand
	demandStale    bool

	controllers map[string]*controller
	// ordered keeps decisions independent of map order.
	ordered []*controller
	// active lists the controllers that may have something to grant.
	active     []*controller
	workers    map[string]*worker
	singletons map[string]string // group to worker
	shared     map[schema.GroupResource]*sharedKind
	feeds      map[protocol.WatchID]*feed
	scans      map[uint64]*route
	timers     timers

	unsaved   []*entry
	forgotten []string
}

// New starts a term.
func New(term Term, now time.Time) *Core {
	c := &Core{
		epoch: term.Epoch, successor: term.Previous != 0, started: now, now: now, nextSweep: now, heldPatience: restorePatience,
		fence:       protocol.Fence{Epoch: term.Epoch},
		demand:      protocol.Demand{ID: protocol.DemandID{Epoch: term.Epoch}},
		controllers: map[string]*controller{}, workers: map[string]*worker{}, singletons: map[string]string{},
		shared: map[schema.GroupResource]*sharedKind{}, feeds: map[protocol.WatchID]*feed{}, scans: map[uint64]*route{},
	}
	if c.successor && term.Handover.Epoch == term.Previous {
		c.takeOver(term.Handover)
	} else {
		c.unknownLeases = c.successor
	}
	return c
}

// SetTime gives the time of the inputs that follow.
func (c *Core) SetTime(now time.Time) { c.now = now }

// NextTick is when Ready should be called if nothing happens before.
func (c *Core) NextTick() time.Time {
	if len(c.timers) > 0 {
		return earliest(c.timers[0].due(), c.nextSweep)
	}
	return c.nextSweep
}

// Ready fires what is due and grants what it can. Give it the waiting heartbeats first, or it
// may expire leases that they would have renewed.
func (c *Core) Ready() Actions {
	for len(c.timers) > 0 && !c.timers[0].due().After(c.now) {
		c.fire(c.timers[0])
	}
	if !c.now.Before(c.nextSweep) {
		c.nextSweep = c.now.Add(sweepInterval)
		c.sweepWorkers()
		c.sweepControllers()
	}
	for i := 0; i < len(c.active); i++ { //nolint:intrange // dispatching can add to the list
		ctl := c.active[i]
		ctl.active = false
		c.dispatch(ctl)
	}
	c.active = c.active[:0]
	if c.demandStale {
		c.updateDemand()
	}
	actions := c.actions
	c.actions = Actions{}
	return actions
}

// Reconnected says that the bus was out of reach. Workers could not renew meanwhile, and events
// may have been lost.
func (c *Core) Reconnected() {
	for _, w := range c.workers {
		w.keepUntil = c.now.Add(workerMemory)
		for _, l := range w.leases {
			l.expires = c.now.Add(l.length)
		}
	}
	for _, ctl := range c.ordered {
		c.resync(ctl, "")
	}
}

func (c *Core) activate(ctl *controller) {
	if !ctl.active {
		ctl.active = true
		c.active = append(c.active, ctl)
	}
}

// fenceAfter returns a fence that was issued no earlier than t. Sharing one saves the watcher proofs.
func (c *Core) fenceAfter(t time.Time) protocol.Fence {
	if !c.fenceIssuedAt.After(t) {
		c.fence.Count++
		c.fenceIssuedAt = c.now
	}
	return c.fence
}

// earliest treats the zero time as never.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || (!b.IsZero() && b.Before(a)) {
		return b
	}
	return a
}
