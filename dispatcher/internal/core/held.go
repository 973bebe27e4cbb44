package core

import (
	"github.com/crdbus/crdbus/internal/protocol"
)

// TakeHeld gives the changes that HELD needs, with at most limit keys, and counts them as written.
// Write each result before taking the next.
func (c *Core) TakeHeld(limit int) (change protocol.Stored) {
	all := &c.controllers
	change.Forgotten, all.forgotten = all.forgotten, nil
	for ctl := range all.allDeclared() {
		if ctl.unsaved {
			ctl.unsaved = false
			change.Controllers = append(change.Controllers, ctl.sources.Record())
		}
	}
	// The controllers take turns at going first, so that a busy one cannot keep the others unsaved.
	for i := 0; i < len(all.ordered) && len(change.Keys) < limit; i++ {
		all.savedLast = (all.savedLast + 1) % len(all.ordered)
		change.Keys = all.ordered[all.savedLast].queue.TakeUnsaved(change.Keys, limit)
	}
	return change
}

// HeldLost says that HELD is empty again, so that everything must be written anew.
func (c *Core) HeldLost() {
	for _, ctl := range c.controllers.ordered {
		ctl.unsaved = true
		ctl.queue.MarkAllUnsaved()
	}
}

// Restore takes what earlier leaders left in HELD. What this one has learned meanwhile stands.
func (c *Core) Restore(stored protocol.Stored) {
	c.takeover.restored = true
	for i := range stored.Controllers {
		record := &stored.Controllers[i]
		if !record.Valid() {
			continue
		}
		ctl := c.controller(record.Name)
		ctl.longestLease = max(ctl.longestLease, record.Lease)
		added := ctl.sources.Restore(record)
		ctl.unsaved = ctl.unsaved || added
	}
	c.refreshAll("")
	for i := range stored.Keys {
		if ctl := c.controllers.declared(stored.Keys[i].Controller); ctl != nil {
			ctl.queue.Restore(&stored.Keys[i], c.now)
		}
	}
}
