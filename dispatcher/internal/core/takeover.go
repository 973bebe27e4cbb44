package core

import (
	"time"

	"github.com/crdbus/crdbus/dispatcher/internal/leases"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	// heldPatience is how long work waits for HELD to be read. Starting without it only cuts back-offs short.
	heldPatience = 2 * time.Second
	// handoverPatience replaces it after a handover that lists every key in back-off.
	handoverPatience = 200 * time.Millisecond
	maxHandedRetries = 256
	// rollCallTime is how long a new leader allows for every live worker to send a heartbeat. Until then,
	// a build that it has not heard of may claim a key.
	rollCallTime = 2 * time.Second
)

// Term says how a Core came to lead.
type Term struct {
	Epoch uint64
	// Previous is the predecessor's epoch, or zero if there was none.
	Previous uint64
	// Handover is used only if it is the predecessor's.
	Handover protocol.Handover
}

// predecessor says how the last term ended.
type predecessor uint8

const (
	none       predecessor = iota
	handedOver             // It listed its leases.
	crashed                // It may have left leases that only their workers know of.
)

// takeover is what a leader must wait for at the start of its term.
type takeover struct {
	epoch       uint64
	predecessor predecessor
	started     time.Time
	// restored says that HELD has been read. Work does not wait for that beyond heldDeadline.
	restored     bool
	heldDeadline time.Time
	// allHeard says that the roll call has ended.
	allHeard bool
}

func newTakeover(term Term, now time.Time) takeover {
	t := takeover{epoch: term.Epoch, started: now, heldDeadline: now.Add(heldPatience)}
	switch term.Previous {
	case 0:
		t.predecessor, t.allHeard = none, true
	case term.Handover.Epoch:
		t.predecessor = handedOver
		if term.Handover.Sufficient {
			t.heldDeadline = now.Add(handoverPatience)
		}
	default:
		t.predecessor = crashed
	}
	return t
}

func (t *takeover) awaitingHeld(now time.Time) bool { return !t.restored && now.Before(t.heldDeadline) }

// endRollCall reports true once, when the time for the roll call is up.
func (t *takeover) endRollCall(now time.Time) (ended bool) {
	ended = !t.allHeard && now.Sub(t.started) >= rollCallTime
	t.allHeard = t.allHeard || ended
	return ended
}

// mayAdopt reports whether a lease could be one that an earlier leader left on a key.
func (t *takeover) mayAdopt(l protocol.Lease) bool {
	return t.predecessor == crashed && l.Token.Epoch < t.epoch && !l.Routing()
}

// completeTakeover reports whether a controller may grant keys. After a crash it may not until every
// lease that nobody has listed has run out, whether its own or that of another claimant of its kind.
func (c *Core) completeTakeover(ctl *controller) bool {
	if ctl.takenOver {
		return true
	}
	safeAt := c.takeover.started
	if c.takeover.predecessor == crashed {
		longest := ctl.longestLease
		for _, rival := range ctl.sources.Rivals() {
			longest = max(longest, c.controllers.byName[rival].longestLease)
		}
		safeAt = safeAt.Add(longest)
	}
	if c.now.Before(safeAt) || c.takeover.awaitingHeld(c.now) {
		return false
	}
	ctl.takenOver = true
	if c.takeover.predecessor != none {
		// Nobody knows which keys needed a fence under the last leader.
		c.fences.RequireForAll(ctl.name, safeAt, c.now)
	}
	return true
}

// adopt takes on a lease of a leader that crashed. It gives nil if a later lease covers the same
// object, or if it is too late because the key may have been granted again.
func (c *Core) adopt(w *leases.Worker, listed protocol.Lease) *leases.Lease {
	ctl := c.controllers.byName[listed.Controller]
	if ctl == nil || ctl.takenOver {
		return nil
	}
	other := c.leases.OnKey(ctl.name, listed.Key)
	if other == nil {
		other = c.rivalLease(ctl, listed.Key)
	}
	if other != nil {
		if !other.YieldsTo(listed.Token) {
			return nil
		}
		c.takeBack(other)
	}
	ctl.queue.Adopt(listed.Key)
	return c.leases.Adopt(w, listed, ctl.longestLease, c.now)
}
