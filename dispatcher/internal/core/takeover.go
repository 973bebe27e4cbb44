package core

import (
	"maps"
	"slices"
	"time"

	"github.com/crdbus/crdbus/dispatcher/internal/leases"
	"github.com/crdbus/crdbus/dispatcher/internal/sources"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	// heldPatience is how long work waits for the controllers and checkpoints in HELD.
	heldPatience = 2 * time.Second
	// rollCallTime is how long a new leader allows for every live worker to send a heartbeat. Until then,
	// a build that it has not heard of may claim a key.
	rollCallTime = 2 * time.Second
)

// Term says how a Core came to lead.
type Term struct {
	Epoch uint64
	// Previous is the predecessor's epoch, or zero if there was none.
	Previous uint64
	// PreviousEnds is when every earlier term has surely run out.
	PreviousEnds time.Time
	// Roster is the last that an earlier leader stored. Unless RosterKnown is set, any worker may hold leases.
	Roster      []string
	RosterKnown bool
}

// takeover is what a leader must wait for at the start of its term. A predecessor may still be running,
// so a key is free only once each worker that could hold it has accepted this epoch and listed its
// leases, or has been waited out.
type takeover struct {
	epoch uint64
	// first says that there was no earlier leader.
	first                 bool
	started, previousEnds time.Time
	// listeningSince is started, moved on by any time in which this leader could hear no heartbeat.
	listeningSince time.Time
	// awaited has the entries of the roster's workers that have yet to list their leases. While blind,
	// there is no roster to go by, and any worker may be such a one.
	awaited map[string]*protocol.RosterEntry
	blind   bool
	// narrowedAt is when the wait last ended for some worker, which made no unknown write after that.
	narrowedAt time.Time
	// restored says that the controllers and checkpoints have been read. Work does not wait for that beyond heldDeadline.
	restored     bool
	heldDeadline time.Time
	// allHeard says that the roll call has ended.
	allHeard bool
}

// beginTakeover meets the roster's workers, and adopts the leases that it lists.
func (c *Core) beginTakeover(term Term) {
	entries, err := protocol.DecodeRoster(term.Roster)
	first := term.Previous == 0
	c.takeover = takeover{
		epoch: term.Epoch, first: first, started: c.now, previousEnds: term.PreviousEnds, listeningSince: c.now, narrowedAt: c.now,
		awaited: map[string]*protocol.RosterEntry{}, blind: !first && (!term.RosterKnown || err != nil),
		heldDeadline: c.now.Add(heldPatience), allHeard: first,
	}
	for _, entry := range entries {
		w := c.leases.Inherit(entry, c.now)
		c.takeover.awaited[w.ID] = &entry
		for _, held := range entry.Leases {
			c.adopt(c.controller(held.Controller), w, held)
		}
	}
}

func (t *takeover) awaitingHeld(now time.Time) bool { return !t.restored && now.Before(t.heldDeadline) }

// endRollCall reports true once, when every worker has been heard or the time for that is up.
func (t *takeover) endRollCall(now time.Time) (ended bool) {
	ended = !t.allHeard && (now.Sub(t.listeningSince) >= rollCallTime || (len(t.awaited) == 0 && !t.blind))
	t.allHeard = t.allHeard || ended
	return ended
}

// mayHoldUnknownLeases reports whether a worker may have leases of which only it can tell.
func (t *takeover) mayHoldUnknownLeases(id string) bool {
	entry := t.awaited[id]
	return t.blind || (entry != nil && !entry.Sealed)
}

// stopAwaiting is for a worker that has listed its leases, has left, or has been waited out.
func (c *Core) stopAwaiting(id string) {
	if c.takeover.awaited[id] == nil {
		return
	}
	delete(c.takeover.awaited, id)
	c.takeover.narrowedAt = c.now
	for _, ctl := range c.controllers.ordered {
		c.controllers.activate(ctl)
	}
}

// tickTakeover ends the waits for workers that have not come.
func (c *Core) tickTakeover() {
	t := &c.takeover
	for _, id := range slices.Sorted(maps.Keys(t.awaited)) {
		if c.waitedOut(t.awaited[id]) {
			c.stopAwaiting(id)
		}
	}
	if !t.blind || t.awaitingHeld(c.now) {
		return
	}
	longest := rollCallTime
	for _, ctl := range c.controllers.ordered {
		longest = max(longest, ctl.longestLease)
	}
	if c.now.Sub(t.previousEnds) >= longest && c.now.Sub(t.listeningSince) >= longest {
		t.blind, t.narrowedAt = false, c.now
	}
}

// waitedOut reports whether work can go on without a worker. One that is connected is owed the patience
// of any silent worker. Unless its entry is sealed, an earlier leader may also be renewing its leases,
// on the other side of a split bus, until that term ends.
func (c *Core) waitedOut(entry *protocol.RosterEntry) bool {
	w := c.leases.Worker(entry.Worker)
	overdue := !w.Alive(entry.Lease, c.now) || c.now.Sub(c.takeover.listeningSince) >= protocol.KeptIfSilent(entry.Lease)
	return overdue && (entry.Sealed || c.now.Sub(c.takeover.previousEnds) >= entry.Lease)
}

// completeTakeover reports whether a controller may grant keys, and confirm the leases that it has adopted.
func (c *Core) completeTakeover(ctl *controller) bool {
	if ctl.takenOver {
		return true
	}
	if c.takeover.blind || c.takeover.awaitingHeld(c.now) || len(c.awaitedBy(ctl)) > 0 {
		return false
	}
	ctl.takenOver = true
	if !c.takeover.first {
		// Nobody knows which keys needed a fence under the last leader.
		c.fences.RequireForAll(ctl.name, c.takeover.narrowedAt, c.now)
	}
	return true
}

// awaitedBy lists, in order, the awaited workers that may hold a key of a controller or of its rivals.
func (c *Core) awaitedBy(ctl *controller) (workers []string) {
	newest := ctl.sources.Newest()
	// Nobody can tell whether a controller that has yet to be declared claims the same kind.
	mayBeRival := func(name string) bool {
		return newest != nil && newest.Claim != nil && c.controllers.declared(name) == nil
	}
	needsAll := ctl.dependsOnSilentWorker()
	for id, entry := range c.takeover.awaited {
		if entry.Sealed && !needsAll && (c.takeover.allHeard || c.leases.Worker(id).Disconnected()) {
			continue // Its leases are known, and hold only their own keys.
		}
		if entry.Covers(ctl.name) || slices.ContainsFunc(ctl.sources.Rivals(), entry.Covers) || slices.ContainsFunc(entry.Controllers, mayBeRival) {
			workers = append(workers, id)
		}
	}
	slices.Sort(workers)
	return workers
}

// dependsOnSilentWorker reports whether it matters what a worker runs that has not been heard yet: it may
// be the one replica of a build, or serve a singleton.
func (ctl *controller) dependsOnSilentWorker() bool {
	return slices.ContainsFunc(ctl.sources.Builds(), func(build *sources.Build) bool {
		return build.Singleton != "" || !slices.ContainsFunc(ctl.replicas, func(r *replica) bool { return r.build == build })
	})
}

// adoptListed takes on a lease that a worker lists and the table lacks, unless it must be refused. It takes
// that of an earlier leader, until the key may have been granted again. It also takes one that was lost
// but whose task has not returned, so that no further copy of the task starts.
func (c *Core) adoptListed(w *leases.Worker, listed protocol.HeldLease) {
	ctl := c.controllers.byName[listed.Controller]
	if ctl == nil || listed.Routing() {
		return
	}
	inherited := listed.Token.Epoch < c.takeover.epoch && !ctl.takenOver && c.takeover.mayHoldUnknownLeases(w.ID)
	if inherited || (listed.Cancelled && c.leaseOnObject(ctl, listed.Key) == nil) {
		c.adopt(ctl, w, listed)
	}
}

// adopt does nothing if a later lease covers the same object.
func (c *Core) adopt(ctl *controller, w *leases.Worker, held protocol.HeldLease) {
	if other := c.leaseOnObject(ctl, held.Key); other != nil {
		if !other.YieldsTo(held.Token) {
			return
		}
		c.takeBack(other)
	}
	ctl.queue.Adopt(held.Key)
	c.leases.Adopt(w, held)
}

// leaseOnObject gives the lease that a controller or one of its rivals has on a key, or nil.
func (c *Core) leaseOnObject(ctl *controller, key protocol.Key) *leases.Lease {
	if l := c.leases.OnKey(ctl.name, key); l != nil {
		return l
	}
	return c.rivalLease(ctl, key)
}

// TakeRoster gives the roster that the election's Lease should have, if that has changed. Pass what has
// been stored of it to RosterStored. A blind leader gives none, since a successor would take it for complete.
func (c *Core) TakeRoster() (roster []string, changed bool) {
	if c.takeover.blind {
		return nil, false
	}
	return c.leases.TakeRoster()
}

// RosterStored takes, in order, those entries of the last TakeRoster that any successor is sure to find.
func (c *Core) RosterStored(roster []string) {
	c.leases.RosterStored(roster)
	for _, ctl := range c.controllers.ordered {
		c.controllers.activate(ctl)
	}
}

// StepDown seals the roster, so that the successor need not wait for a worker that goes away meanwhile.
func (c *Core) StepDown() {
	for _, w := range c.leases.Workers() {
		if !c.takeover.mayHoldUnknownLeases(w.ID) {
			c.leases.Seal(w)
		}
	}
}
