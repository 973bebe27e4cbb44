package core

import (
	"maps"
	"slices"

	"github.com/crdbus/crdbus/dispatcher/internal/sources"
	"github.com/crdbus/crdbus/internal/protocol"
)

// Handover lists the leases for a successor. ok is false while this leader may not know all of its own
// predecessor's, since the successor would take the list for complete.
func (c *Core) Handover() (handover protocol.Handover, ok bool) {
	all := c.controllers.ordered
	if c.takeover.predecessor == crashed &&
		(!c.takeover.restored || len(all) == 0 || slices.ContainsFunc(all, func(ctl *controller) bool { return !ctl.takenOver })) {
		return handover, false
	}
	handover = protocol.Handover{Epoch: c.takeover.epoch, Leases: c.leases.HandOver(), Singletons: maps.Clone(c.singletons)}
	handover.Retrying, handover.Sufficient = c.retrying()
	return handover, true
}

// retrying lists the keys in back-off. complete is false if a successor must wait for HELD in any case,
// because there are too many of them, or because it needs the ages of claims that overlap.
func (c *Core) retrying() (records []protocol.KeyRecord, complete bool) {
	for _, ctl := range c.controllers.ordered {
		if slices.ContainsFunc(ctl.sources.Builds(), func(b *sources.Build) bool { return b.Refusal() != "" }) {
			return nil, false
		}
		for record := range ctl.queue.Retrying() {
			if len(records) == maxHandedRetries {
				return nil, false
			}
			record.Error, record.Missing = "", nil // HELD will bring these, and the message must stay small.
			records = append(records, record)
		}
	}
	return records, c.takeover.restored
}

// inherit takes the predecessor's handover.
func (c *Core) inherit(handover *protocol.Handover) {
	for group, id := range handover.Singletons {
		c.leases.Meet(id, c.now)
		c.singletons[group] = id
	}
	for i := range handover.Retrying {
		record := &handover.Retrying[i]
		ctl := c.controller(record.Controller)
		ctl.queue.Restore(record, c.now)
		c.controllers.activate(ctl)
	}
	for _, handed := range handover.Leases {
		inherited := c.leases.Inherit(handed, c.now)
		if inherited {
			c.controller(handed.Controller).queue.Adopt(handed.Key)
		}
	}
}
