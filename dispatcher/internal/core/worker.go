package core

import (
	"time"

	"github.com/crdbus/crdbus/dispatcher/internal/leases"
	"github.com/crdbus/crdbus/internal/protocol"
)

// Heartbeat takes a worker's heartbeat. Send the reply only while the term is valid, and only if the
// heartbeat's epoch is no later than this one.
func (c *Core) Heartbeat(heartbeat protocol.Heartbeat) protocol.HeartbeatReply {
	reply := protocol.HeartbeatReply{Epoch: c.takeover.epoch, Protocol: protocol.Revision}
	if heartbeat.Protocol != protocol.Revision {
		c.refused.refuse(&heartbeat, &reply, c.now)
		return reply
	}
	w := c.leases.Meet(heartbeat.Worker, c.now)
	reply.Declaration = w.Declaration
	inOrder := c.leases.Hear(w, &heartbeat, c.now)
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
	var declared []protocol.Controller
	if heartbeat.Declares && heartbeat.Declaration != w.Declaration {
		w.Declaration, reply.Declaration, declared = heartbeat.Declaration, heartbeat.Declaration, heartbeat.Controllers
		c.declare(w, declared)
	}
	c.leases.Enrol(w, declared, c.now)
	c.undeclared.hear(heartbeat.Undeclared, c.now)
	c.takeLeases(w, &heartbeat, &reply)
	for _, ctl := range c.controllers.ordered {
		if r := ctl.replicaOn(w); r != nil {
			c.controllers.activate(ctl)
			c.tellReplica(ctl, r, &reply)
		}
	}
	return reply
}

// takeLeases renews or adopts the leases that a heartbeat lists, and says in the reply which of them it does not confirm.
func (c *Core) takeLeases(w *leases.Worker, heartbeat *protocol.Heartbeat, reply *protocol.HeartbeatReply) {
	if heartbeat.DisownsUnlisted {
		for _, l := range w.Unlisted(heartbeat.Leases) {
			c.takeBack(l)
		}
	}
	// A lease's controller may be unknown until the worker has declared it.
	undeclared := w.Declaration == 0
	for _, listed := range heartbeat.Leases {
		if l := w.Lease(listed.Token); l != nil {
			w.Renew(l, listed)
		} else if !undeclared {
			c.adoptListed(w, listed)
		}
	}
	if w.Following() && !undeclared {
		c.stopAwaiting(w.ID)
	}
	for _, listed := range heartbeat.Leases {
		switch l := w.Lease(listed.Token); {
		case l == nil && (!undeclared || !c.takeover.mayHoldUnknownLeases(w.ID)):
			reply.Refused = append(reply.Refused, listed.Token)
		case l == nil || !c.confirm(w, l):
			reply.Pending = append(reply.Pending, listed.Token)
		}
	}
}

// confirm reports whether a worker may be told to go on writing under a lease.
func (c *Core) confirm(w *leases.Worker, l *leases.Lease) bool {
	if l.Routing() {
		return true
	}
	if l.Provisional() && c.completeTakeover(c.controllers.byName[l.Controller]) {
		l.Settle()
	}
	return !l.Provisional() && w.Following() && w.Enrolled(l.Controller)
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
	// What an earlier leader stored may yet show that deletions are owed.
	if _, offered := r.worker.Offers[ctl.name]; offered && c.loading.done && r.build.KindGone() && ctl.queue.Drained() {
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
