package core

import (
	"slices"

	"github.com/crdbus/crdbus/dispatcher/internal/sources"
)

// placeSingletons finds a worker for each of a controller's singleton groups that has lost its own.
// All the controllers of a group run in that one worker, which is of the newest build that has one.
func (c *Core) placeSingletons(ctl *controller) {
	for _, build := range slices.Backward(ctl.sources.Builds()) {
		if build.Singleton == "" || c.singletonStays(build) {
			continue
		}
		var chosen *replica
		for _, r := range ctl.replicas {
			if r.build == build && r.responsive(c.now) && (chosen == nil || ctl.singletonRank(r) > ctl.singletonRank(chosen)) {
				chosen = r
			}
		}
		if chosen != nil {
			c.singletons[build.Singleton] = chosen.worker.ID
		}
	}
	for _, r := range ctl.replicas {
		if group := r.build.Singleton; group != "" && c.singletons[group] == r.worker.ID && ctl.singleton != r.name() {
			c.moveSingleton(ctl, r)
		}
	}
}

// singletonRank prefers, after a change of leader, the replica that is still running the controller's
// keys, then the one that the checkpoint names, and then any that has served.
func (ctl *controller) singletonRank(r *replica) int {
	switch {
	case r.worker.Load(ctl.name) > 0:
		return 3
	case ctl.singleton == r.name():
		return 2
	case r.worker.Serving:
		return 1
	}
	return 0
}

// name tells a replica from all others, under any leader.
func (r *replica) name() string { return r.worker.ID + " " + r.build.Digest }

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
	// A worker that is known only from the roster has yet to say what it runs.
	runsGroup := w.Declaration == 0 || slices.ContainsFunc(c.controllers.ordered, func(ctl *controller) bool {
		r := ctl.replicaOn(w)
		return r != nil && r.build.Singleton == build.Singleton
	})
	return runsGroup && !w.Draining && w.Alive(build.Lease, c.now)
}

// moveSingleton shows every object to a controller's new replica, since a singleton keeps its state in memory.
func (c *Core) moveSingleton(ctl *controller, to *replica) {
	ctl.singleton = to.name()
	if !to.worker.Serving {
		ctl.queue.RetryAllButKillers(c.now) // A resync would pass over the keys that are in back-off.
	}
	c.resync(ctl, "another replica serves it now", "")
}
