package core

import (
	"slices"
	"time"

	"github.com/crdbus/crdbus/dispatcher/internal/leases"
	"github.com/crdbus/crdbus/dispatcher/internal/sources"
	"github.com/crdbus/crdbus/internal/protocol"
)

// Heartbeat takes a worker's heartbeat. Send the reply only while the term is valid.
func (c *Core) Heartbeat(heartbeat protocol.Heartbeat) protocol.HeartbeatReply {
	w := c.leases.Meet(heartbeat.Worker, c.now)
	reply := protocol.HeartbeatReply{Epoch: c.takeover.epoch, Declaration: w.Declaration}
	inOrder := w.Hear(&heartbeat, c.now)
	if !inOrder {
		for _, listed := range heartbeat.Leases {
			reply.Pending = append(reply.Pending, listed.Token)
		}
		return reply
	}
	if heartbeat.Leaving {
		c.removeWorker(w)
		return reply
	}
	if heartbeat.Declares && heartbeat.Declaration != w.Declaration {
		w.Declaration, reply.Declaration = heartbeat.Declaration, heartbeat.Declaration
		c.declare(w, heartbeat.Controllers)
	}
	if heartbeat.DisownsUnlisted {
		for _, l := range w.Unlisted(heartbeat.Leases) {
			c.takeBack(l)
		}
	}
	for _, listed := range heartbeat.Leases {
		c.renew(w, listed, &reply)
	}
	for _, ctl := range c.controllers.ordered {
		if r := ctl.replicaOn(w); r != nil {
			c.controllers.activate(ctl)
			c.tellReplica(ctl, r, &reply)
		}
	}
	return reply
}

func (c *Core) renew(w *leases.Worker, listed protocol.Lease, reply *protocol.HeartbeatReply) {
	l := w.Lease(listed.Token)
	if l == nil && c.takeover.mayAdopt(listed) {
		if w.Declaration == 0 {
			// The lease's controller may be unknown until this worker has declared it.
			reply.Pending = append(reply.Pending, listed.Token)
			return
		}
		l = c.adopt(w, listed)
	}
	if l == nil {
		reply.Refused = append(reply.Refused, listed.Token)
		return
	}
	takenOver := true
	if c.takeover.mayAdopt(l.Lease) {
		takenOver = c.completeTakeover(c.controllers.byName[l.Controller])
	}
	confirmed := l.Renew(takenOver, c.now)
	if !confirmed {
		reply.Pending = append(reply.Pending, listed.Token)
	}
}

// tellReplica adds to a reply what the worker needs to know of one of its controllers.
func (c *Core) tellReplica(ctl *controller, r *replica, reply *protocol.HeartbeatReply) {
	if refusal := r.build.Refusal(); refusal != "" {
		if reply.Rejected == nil {
			reply.Rejected = map[string]string{}
		}
		reply.Rejected[ctl.name] = refusal
	}
	if group := r.build.Singleton; group != "" && c.singletons[group] == r.worker.ID {
		if reply.Resynced == nil {
			reply.Resynced = map[string]time.Time{}
		}
		reply.Resynced[ctl.name] = ctl.resyncedAt
	}
	if _, offered := r.worker.Offers[ctl.name]; offered && r.build.KindGone() && ctl.queue.Drained() {
		reply.Drained = append(reply.Drained, ctl.name)
	}
}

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

func (c *Core) liveWorkers(ctl *controller) (count int) {
	for _, r := range ctl.replicas {
		if r.worker.Alive(r.build.Lease, c.now) {
			count++
		}
	}
	return count
}

func (c *Core) sweepWorkers() {
	for _, w := range c.leases.Workers() {
		for _, l := range w.Expired(c.now) {
			if w.MayHaveStarted(l) {
				c.expire(l)
			} else {
				c.takeBack(l)
			}
		}
		if w.Gone(c.now) {
			c.removeWorker(w)
		}
	}
}

// removeWorker is for a worker that holds nothing, or has said that it will start no further write.
func (c *Core) removeWorker(w *leases.Worker) {
	for _, l := range w.Leases() {
		c.takeBack(l)
	}
	c.declare(w, nil)
	c.leases.Remove(w)
}
