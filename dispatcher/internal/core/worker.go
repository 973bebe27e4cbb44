package core

import (
	"time"

	"github.com/crdbus/crdbus/dispatcher/internal/leases"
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

func (c *Core) liveWorkers(ctl *controller) (count int) {
	for _, r := range ctl.replicas {
		if r.worker.Alive(r.build.Lease, c.now) {
			count++
		}
	}
	return count
}
