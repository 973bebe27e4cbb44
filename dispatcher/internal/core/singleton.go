package core

import (
	"slices"

	"github.com/crdbus/crdbus/dispatcher/internal/leases"
	"github.com/crdbus/crdbus/dispatcher/internal/sources"
)

// placeSingletons finds a worker for each of a controller's singleton groups that has lost its own.
// All the controllers of a group run in that one worker, which is of the newest build that has one.
func (c *Core) placeSingletons(ctl *controller) {
	for _, build := range slices.Backward(ctl.sources.Builds()) {
		if build.Singleton == "" || c.singletonStays(build) {
			continue
		}
		var chosen *leases.Worker
		for _, r := range ctl.replicas {
			if r.build == build && r.responsive(c.now) && (chosen == nil || (r.worker.Serving && !chosen.Serving)) {
				chosen = r.worker
			}
		}
		if chosen != nil {
			c.moveSingleton(build.Singleton, chosen)
		}
	}
}

// singletonStays reports whether the worker of a build's group still holds a lease, or still runs the group.
func (c *Core) singletonStays(build *sources.Build) bool {
	id, placed := c.singletons[build.Singleton]
	w := c.leases.Worker(id)
	if !placed || w == nil {
		return false
	}
	if !w.Idle() {
		return true
	}
	// A worker that is known only from a handover has yet to say what it runs.
	runsGroup := w.Declaration == 0 || slices.ContainsFunc(c.controllers.ordered, func(ctl *controller) bool {
		r := ctl.replicaOn(w)
		return r != nil && r.build.Singleton == build.Singleton
	})
	return runsGroup && !w.Draining && w.Alive(build.Lease, c.now)
}

// moveSingleton shows every object to the group's new worker, since a singleton keeps its state in memory.
func (c *Core) moveSingleton(group string, to *leases.Worker) {
	c.singletons[group] = to.ID
	for ctl := range c.controllers.allDeclared() {
		if ctl.sources.Newest().Singleton != group {
			continue
		}
		if !to.Serving {
			ctl.queue.RetryNow(c.now) // A resync would pass over the keys that are in back-off.
		}
		c.resync(ctl, "")
	}
}
