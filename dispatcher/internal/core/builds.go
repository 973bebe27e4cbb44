package core

import (
	"slices"

	"github.com/crdbus/crdbus/dispatcher/internal/leases"
	"github.com/crdbus/crdbus/dispatcher/internal/sources"
	"github.com/crdbus/crdbus/internal/protocol"
)

// declare replaces a worker's controllers.
func (c *Core) declare(w *leases.Worker, specs []protocol.Controller) {
	declared := map[string]*protocol.Controller{}
	for i := range specs {
		if spec := &specs[i]; spec.Valid() && declared[spec.Name] == nil {
			declared[spec.Name] = spec
			c.controller(spec.Name)
		}
	}
	changed := false
	for _, ctl := range c.controllers.ordered {
		buildsChanged := c.setReplica(ctl, w, declared[ctl.name])
		if buildsChanged {
			c.resync(ctl, "")
			changed = true
		}
	}
	if changed {
		c.refreshAll("")
	}
}

// setReplica makes a worker run a build of a controller, or none if spec is nil. It reports whether a
// build has started or stopped. The first responsive replica of a build counts as its start.
func (c *Core) setReplica(ctl *controller, w *leases.Worker, spec *protocol.Controller) (buildsChanged bool) {
	old := ctl.replicaOn(w)
	if (old == nil && spec == nil) || (old != nil && spec != nil && old.build.Digest == spec.Digest) {
		return false
	}
	ctl.replicas = slices.DeleteFunc(ctl.replicas, func(r *replica) bool { return r == old })
	started := false
	if spec != nil {
		build := c.build(ctl, spec)
		started = !slices.ContainsFunc(ctl.replicas, func(r *replica) bool { return r.build == build && r.responsive(c.now) })
		ctl.replicas = append(ctl.replicas, &replica{worker: w, build: build})
	}
	stopped := ctl.removeIdleBuilds()
	return started || stopped
}

// build gives the controller's build for a declaration, and adds it if it is new.
func (c *Core) build(ctl *controller, spec *protocol.Controller) *sources.Build {
	builds := ctl.sources.Builds()
	if i := slices.IndexFunc(builds, func(b *sources.Build) bool { return b.Digest == spec.Digest }); i >= 0 {
		return builds[i]
	}
	if len(builds) > 0 {
		ctl.queue.RetryNow(c.now) // A new build may mend what failed.
	}
	ctl.longestLease = max(ctl.longestLease, spec.Lease)
	ctl.unsaved = true
	return ctl.sources.AddBuild(*spec, c.now)
}

// removeIdleBuilds removes the builds that no replica runs, but never the last. That one keeps the
// controller's kinds watched, its claim standing and its keys queued until a worker comes.
func (ctl *controller) removeIdleBuilds() (removed bool) {
	for _, build := range slices.Clone(ctl.sources.Builds()) {
		if len(ctl.sources.Builds()) > 1 && !slices.ContainsFunc(ctl.replicas, func(r *replica) bool { return r.build == build }) {
			ctl.sources.RemoveBuild(build)
			ctl.unsaved, removed = true, true
		}
	}
	return removed
}
