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
		changed = changed || buildsChanged
	}
	if changed {
		c.refreshAll("")
	}
}

// setReplica makes a worker run a build of a controller, or none if spec is nil. It reports whether the
// controller has gained a build, or their order may have changed.
func (c *Core) setReplica(ctl *controller, w *leases.Worker, spec *protocol.Controller) (buildsChanged bool) {
	old := ctl.replicaOn(w)
	if (old == nil && spec == nil) || (old != nil && spec != nil && old.build.Digest == spec.Digest) {
		return false
	}
	ctl.replicas = slices.DeleteFunc(ctl.replicas, func(r *replica) bool { return r == old })
	if spec != nil {
		var build *sources.Build
		build, buildsChanged = c.build(ctl, spec)
		ctl.replicas = append(ctl.replicas, &replica{worker: w, build: build})
	}
	c.controllers.activate(ctl)
	ctl.unsaved = ctl.unsaved || buildsChanged
	return buildsChanged
}

// build gives the controller's build for a declaration, and adds it if it is new. The sources of a new
// build then ask for the resync that is the rollout's one pass over the keys.
func (c *Core) build(ctl *controller, spec *protocol.Controller) (_ *sources.Build, buildsChanged bool) {
	builds := ctl.sources.Builds()
	if i := slices.IndexFunc(builds, func(b *sources.Build) bool { return b.Digest == spec.Digest }); i >= 0 {
		known := builds[i]
		return known, ctl.sources.Backdate(spec)
	}
	if len(builds) > 0 && !ctl.sources.Checkpointed(spec.Digest) {
		ctl.queue.RetryNow(c.now) // A new build may mend what failed.
	}
	ctl.longestLease = max(ctl.longestLease, spec.Lease)
	return ctl.sources.AddBuild(*spec, c.now), true
}

// removeIdleBuilds removes the builds that no replica runs, but never the last. That one keeps the
// controller's kinds watched, its claim standing and its keys queued until a worker comes.
// A new leader must first have heard from the workers, or it would take a rollout for a rollback.
func (c *Core) removeIdleBuilds(ctl *controller) {
	if len(ctl.sources.Builds()) == 1 {
		return
	}
	for _, build := range slices.Clone(ctl.sources.Builds()) {
		if len(ctl.sources.Builds()) > 1 && !slices.ContainsFunc(ctl.replicas, func(r *replica) bool { return r.build == build }) {
			c.removeBuild(ctl, build)
			ctl.unsaved = true
			c.refreshAll("")
		}
	}
}

// removeBuild hands the keys that a build last ran to the builds that stay.
func (c *Core) removeBuild(ctl *controller, build *sources.Build) {
	superseded := ctl.sources.Superseded(build)
	// A newer build that claims less must now release what carries the controller's finalizer.
	for _, key := range ctl.sources.OnlyClaimedBy(build) {
		ctl.queue.Resync(key, "", c.now)
	}
	ctl.sources.RemoveBuild(build)
	if !superseded && build.Supersedes() {
		ctl.queue.RetryNow(c.now) // This is a rollback, which may mend what failed too.
		c.resync(ctl, "its newest build has left", "")
	}
}

// rolloutProblems says why keys wait although an older build's workers are free.
func (c *Core) rolloutProblems(ctl *controller) []protocol.Problem {
	olderIdle, newerAtWork := false, false
	for _, r := range ctl.replicas {
		if ctl.sources.Superseded(r.build) {
			olderIdle = true
		} else if r.responsive(c.now) {
			newerAtWork = true
		}
	}
	if !olderIdle || newerAtWork {
		return nil
	}
	return []protocol.Problem{{
		Reason:  "NewerBuildAway",
		Message: "the workers of the newest build are silent or shutting down, and an older build gets no keys until they have gone",
	}}
}
