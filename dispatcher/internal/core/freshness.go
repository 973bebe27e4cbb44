package core

import (
	"github.com/crdbus/crdbus/internal/protocol"
)

// requireFence follows writes that the watcher may not have seen. The object may go to another claimant
// next, which must see them too.
func (c *Core) requireFence(ctl *controller, key protocol.Key) {
	c.fences.Require(ctl.name, key)
	for _, rival := range ctl.sources.Rivals() {
		c.fences.Require(rival, key)
	}
}
