package core

import (
	"github.com/crdbus/crdbus/dispatcher/internal/leases"
	"github.com/crdbus/crdbus/internal/protocol"
)

// noteEvent makes a controller's later tasks read a change, even from a watcher that lags behind the
// one that told of it.
func (c *Core) noteEvent(ctl *controller, event *protocol.Event) {
	c.fences.Floors(ctl.name).Raise(event.GroupResource(), max(event.Object.Version(), event.Through))
}

// noteWrites makes a key's later runs read what a run wrote. The object may go to another claimant
// next, which must see that too.
func (c *Core) noteWrites(ctl *controller, report *protocol.Report) {
	note := func(controller string) {
		c.fences.Floors(controller).RaiseAll(report.Floors)
		for _, resource := range report.Unmarked {
			c.fences.RequireFor(controller, report.Key, resource)
		}
		if report.NeedsFence {
			c.fences.Require(controller, report.Key)
		}
	}
	note(ctl.name)
	for _, rival := range ctl.sources.Rivals() {
		note(rival)
	}
}

// addTask puts a task in a message of grants, with what its reads must reflect.
func (c *Core) addTask(delivery *Delivery, l *leases.Lease, task protocol.Task) {
	delivery.Grants.Floors.RaiseAll(*c.fences.Floors(l.Controller))
	if !l.Routing() {
		task.Fence, task.ResourceFences = c.fences.ForGrant(l.Controller, l.Key, c.now)
	}
	delivery.add(l, task)
}
