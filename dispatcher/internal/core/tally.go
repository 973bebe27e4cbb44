package core

import (
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Tally counts what has happened to a controller in this term.
type Tally struct {
	// Adds counts keys that became due, and Retries the reconciles that left a back-off or a timer.
	Adds, Retries       int64
	LeasesLost, Resyncs int64
}

// Measure is what metrics show of a controller.
type Measure struct {
	protocol.ControllerStatus
	Tally
	// OldestHeld is how long the first of its gated or parked keys has waited.
	OldestHeld time.Duration
}

// Measures describes every controller. Unlike Status, it visits each held key.
func (c *Core) Measures() (measures []Measure) {
	for _, ctl := range c.ordered {
		if ctl.newest() != nil {
			measures = append(measures, Measure{c.describe(ctl), ctl.tally, c.now.Sub(c.heldSince(ctl))})
		}
	}
	return measures
}

func (c *Core) heldSince(ctl *controller) time.Time {
	since := c.now
	if ctl.gated || len(ctl.parked) > 0 {
		for _, e := range ctl.entries {
			if e.gated() || e.state == protocol.KeyParked {
				since = earliest(since, e.since)
			}
		}
	}
	return since
}
