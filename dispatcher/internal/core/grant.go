package core

import (
	"slices"
	"time"

	"github.com/crdbus/crdbus/dispatcher/internal/leases"
	"github.com/crdbus/crdbus/dispatcher/internal/queue"
	"github.com/crdbus/crdbus/dispatcher/internal/sources"
	"github.com/crdbus/crdbus/internal/protocol"
)

// dispatch sends whatever a controller can send now. Scans and routing tasks write nothing, so they
// need not wait for the takeover.
func (c *Core) dispatch(ctl *controller) {
	if ctl.sources.Newest() == nil || c.takeover.awaitingHeld(c.now) {
		return
	}
	takenOver := c.completeTakeover(ctl)
	if takenOver {
		c.removeIdleBuilds(ctl)
		c.placeSingletons(ctl)
	}
	repairsDue := ctl.sources.TakeRepairs(c.now)
	if repairsDue {
		c.resync(ctl, "a predicate or handler failed", "")
	}
	if ctl.resyncReason != "" && ctl.sources.Resyncing() {
		c.outbox.actions.Resyncs = append(c.outbox.actions.Resyncs, Resync{ctl.name, ctl.resyncReason})
	}
	ctl.resyncReason = ""
	ctl.sources.Advance(requester{c, ctl}, c.now)
	if takenOver {
		c.grantKeys(ctl)
	}
}

// grantKeys chooses a key, and then a replica that may have it, until either runs out. Each lane of the
// queue is named after the audience that its keys wait for.
func (c *Core) grantKeys(ctl *controller) {
	roomIn := func(lane queue.Lane) queue.Room { return roomOf(c.freestReplica(ctl, sources.Audience(lane))) }
	limit := ctl.sources.Newest().Limit
	for limit == 0 || ctl.queue.Running() < limit {
		turn, ok := ctl.queue.Next(roomIn)
		if !ok {
			return
		}
		c.place(ctl, turn)
	}
}

// place grants a key whose turn it is, or else takes it out of the way of the keys behind it.
func (c *Core) place(ctl *controller, turn queue.Turn) {
	audience, wanted := c.audience(ctl, turn)
	if !wanted {
		ctl.queue.Drop(turn.Key)
		ctl.sources.Unfollow(turn.Key)
		return
	}
	r := c.freestReplica(ctl, audience)
	// Next has made sure of room in the key's own lane.
	if lane := queue.Lane(audience); lane != turn.Lane && (r == nil || (!r.build.Open() && !turn.Deleting)) {
		ctl.queue.MoveAside(turn.Key, lane)
		return
	}
	if rival := c.rivalLease(ctl, turn.Key); rival != nil {
		ctl.queue.Block(turn.Key)
		c.blockedBy[rival.Token] = append(c.blockedBy[rival.Token], ctl.name)
		return
	}
	suspect := ctl.queue.Suspect(turn.Key)
	if suspect {
		r = c.freestReplicaWhere(ctl, audience, c.suspects.admits)
		if r == nil || (!r.build.Open() && !turn.Deleting) {
			c.suspects.setAside(ctl, turn.Key)
			return
		}
	}
	attempts, wait := ctl.queue.Start(turn.Key)
	l := c.grant(r, protocol.LeaseOn(ctl.name, turn.Key))
	if suspect {
		c.suspects.running = append(c.suspects.running, l)
	}
	l.EventsSeen = c.feeds.EventsSeen()
	delivery := c.outbox.deliveryTo(r.worker, r.worker.Offers[ctl.name], c.catalog.Revision())
	c.addTask(delivery, l, protocol.Task{Attempts: attempts, Deleting: turn.Deleting})
	delivery.Waits = append(delivery.Waits, wait)
}

func (c *Core) audience(ctl *controller, turn queue.Turn) (_ sources.Audience, wanted bool) {
	return ctl.sources.Audience(sources.Candidate{Key: turn.Key, Claimed: turn.Claimed, Gone: turn.Gone}, c.takeover.allHeard)
}

func (c *Core) grant(r *replica, subject protocol.Lease) *leases.Lease {
	l := c.leases.Grant(r.worker, subject, r.build.Lease)
	r.lastGrant = l.Token
	return l
}

// rivalLease gives the lease that another claimant has on an object, or nil. A key with no name stands
// for no object, so each controller has its own.
func (c *Core) rivalLease(ctl *controller, key protocol.Key) *leases.Lease {
	if key.Name == "" {
		return nil
	}
	for _, rival := range ctl.sources.Rivals() {
		if l := c.leases.OnKey(rival, key); l != nil {
			return l
		}
	}
	return nil
}

// freestReplica gives the best replica of an audience that has room for a key, or nil.
func (c *Core) freestReplica(ctl *controller, audience sources.Audience) *replica {
	return c.freestReplicaWhere(ctl, audience, func(*leases.Worker) bool { return true })
}

func (c *Core) freestReplicaWhere(ctl *controller, audience sources.Audience, suits func(*leases.Worker) bool) (best *replica) {
	for _, r := range ctl.replicas {
		if suits(r.worker) && ctl.sources.Includes(audience, r.build) && r.worker.HasRoom(ctl.name, r.build.Concurrency) && c.mayWork(r) && (best == nil || r.freerThan(best)) {
			best = r
		}
	}
	return best
}

// freerThan prefers an open gate, then the smaller share of its concurrency in use, then the longer wait.
func (r *replica) freerThan(other *replica) bool {
	if r.build.Open() != other.build.Open() {
		return r.build.Open()
	}
	if load, otherLoad := r.load(), other.load(); load != otherLoad {
		return load < otherLoad
	}
	return r.lastGrant.Compare(other.lastGrant) < 0
}

func (r *replica) load() float64 {
	return float64(r.worker.Load(r.build.Name)) / float64(r.build.Concurrency)
}

func (r *replica) responsive(now time.Time) bool { return r.worker.Responsive(r.build.Lease, now) }

// mayWork reports whether a replica can be given any task now.
func (c *Core) mayWork(r *replica) bool {
	group := r.build.Singleton
	return r.responsive(c.now) && r.build.Refusal() == "" && (group == "" || c.singletons[group] == r.worker.ID)
}

func roomOf(r *replica) queue.Room {
	switch {
	case r == nil:
		return queue.NoRoom
	case r.build.Open():
		return queue.RoomForAny
	}
	return queue.RoomForDeletions
}

// requester sends the requests of one controller's sources. It lasts for one call of Advance.
type requester struct {
	core *Core
	ctl  *controller
}

func (q requester) AskForPage(request protocol.KeysRequest) uint64 {
	return q.core.outbox.askForPage(q.ctl.name, request)
}

func (q requester) Routers(build *sources.Build) (count int) {
	for _, r := range q.ctl.replicas {
		if r.build == build && q.core.mayWork(r) {
			count++
		}
	}
	return count
}

// GrantRouting chooses the replica that has waited longest. A routing task takes none of its concurrency.
func (q requester) GrantRouting(build *sources.Build, route protocol.RoutingTask, trace string, beside []protocol.Token) (_ protocol.Token, granted bool) {
	c := q.core
	var chosen *replica
	for _, r := range q.ctl.replicas {
		busy := slices.ContainsFunc(beside, func(token protocol.Token) bool { return r.worker.Lease(token) != nil })
		if r.build == build && !busy && c.mayWork(r) && (chosen == nil || r.lastGrant.Compare(chosen.lastGrant) < 0) {
			chosen = r
		}
	}
	if chosen == nil {
		return protocol.Token{}, false
	}
	l := c.grant(chosen, protocol.Lease{Controller: q.ctl.name})
	delivery := c.outbox.deliveryTo(chosen.worker, protocol.KindID{}, c.catalog.Revision())
	c.addTask(delivery, l, protocol.Task{Route: &route, Trace: trace})
	return l.Token, true
}
