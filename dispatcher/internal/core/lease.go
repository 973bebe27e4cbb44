package core

import (
	"maps"
	"slices"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// lease is a grant in force. It covers an entry or a route.
type lease struct {
	protocol.Lease
	worker  *worker
	ctl     *controller
	entry   *entry
	route   *route
	length  time.Duration
	expires time.Time
	// sentWith is the first token of the message that granted it.
	sentWith protocol.Token
	// listed says that the worker is known to have received the grant.
	listed bool
	// provisional leases come from an earlier leader. They are confirmed only when every other
	// lease of that leader has lapsed, since it may have given the key to two workers in turn.
	provisional bool
	// superseded says that the object was replaced while the reconcile ran.
	superseded bool
	fresh      bool
	scan       bool
	eventsSeen uint64
	trace      string
}

func (c *Core) dispatch(ctl *controller) {
	newest := ctl.newest()
	if newest == nil || c.awaitingHeld() {
		return
	}
	cleared := c.clear(ctl)
	for _, v := range ctl.variants {
		if cleared && v.Singleton != "" {
			c.placeSingleton(v)
		}
		for _, r := range v.routes {
			c.advance(r)
		}
	}
	for cleared && (newest.Limit == 0 || ctl.counts[protocol.KeyRunning] < newest.Limit) {
		s := c.freestSeat(ctl)
		if s == nil {
			return
		}
		e := ctl.next(!s.variant.open)
		if e == nil {
			return
		}
		if e.blocked = e.rivalLease() != nil; !e.blocked {
			c.grant(s, e)
		}
		c.settle(e)
	}
}

// freestSeat prefers a seat whose gate is open, then the least loaded, then the longest wait.
func (c *Core) freestSeat(ctl *controller) (best *seat) {
	bestLoad := 0.0
	for _, v := range ctl.variants {
		for _, s := range v.seats {
			w := s.worker
			free, load := v.Concurrency+w.extra[ctl.name]-w.held[ctl.name], float64(w.held[ctl.name])/float64(v.Concurrency)
			if _, offered := w.offers[ctl.name]; !offered || free <= 0 || !c.mayWork(s) {
				continue
			}
			switch {
			case best != nil && best.variant.open != v.open:
				if !v.open {
					continue
				}
			case best != nil && (load > bestLoad || (load == bestLoad && s.lastToken >= best.lastToken)):
				continue
			}
			best, bestLoad = s, load
		}
	}
	return best
}

func (c *Core) grant(s *seat, e *entry) {
	ctl := e.ctl
	l := c.newLease(s, e.key)
	l.fresh, l.eventsSeen = e.fresh, c.eventsSeen
	c.attach(l, e)
	if ctl.ranSinceResync != nil {
		ctl.ranSinceResync[e.key] = struct{}{}
	}
	delivery := c.deliver(s.worker, s.worker.offers[ctl.name], protocol.Task{
		Lease: l.Lease, Attempts: e.attempts, Deleting: e.deleting(), Fence: c.issueFence(ctl, e.key),
	})
	if !e.since.After(ctl.releasedAt) && !ctl.releasedAt.IsZero() {
		e.releasedAt = ctl.releasedAt
		if ctl.releasedBy != "" && !slices.Contains(e.causes, ctl.releasedBy) {
			e.causes = append(e.causes, ctl.releasedBy)
		}
	}
	if len(e.causes) > 0 {
		l.trace = e.causes[0]
	}
	delivery.Waits = append(delivery.Waits, Wait{
		Index: len(delivery.Grants.Tasks) - 1, Since: e.since, Released: e.releasedAt, Causes: e.causes,
	})
	e.dirty, e.causes, e.releasedAt = false, nil, time.Time{}
}

func (c *Core) newLease(s *seat, key protocol.Key) *lease {
	c.lastToken++
	s.lastToken = c.lastToken
	l := &lease{
		Lease:  protocol.Lease{Token: protocol.Token{Epoch: c.epoch, Count: c.lastToken}, Controller: s.variant.Name, Key: key},
		worker: s.worker, ctl: s.variant.ctl, length: s.variant.Lease, expires: s.worker.heardAt.Add(s.variant.Lease),
	}
	s.worker.leases[l.Token] = l
	return l
}

func (c *Core) attach(l *lease, e *entry) {
	l.entry, e.lease = e, l
	l.worker.held[l.Controller]++
}

func (c *Core) deliver(w *worker, kind protocol.KindID, task protocol.Task) *Delivery {
	const maxTasks = 256 // keeps a message of the longest keys under the payload limit
	var delivery *Delivery
	for _, d := range slices.Backward(c.actions.Deliveries) {
		if d.Worker == w.id && d.Kind == kind && len(d.Grants.Tasks) < maxTasks {
			delivery = d
			break
		}
	}
	if delivery == nil {
		delivery = &Delivery{Worker: w.id, Kind: kind, Grants: protocol.Grants{Heartbeat: w.beat, Catalog: c.catalog.Position()}}
		c.actions.Deliveries = append(c.actions.Deliveries, delivery)
	}
	delivery.Grants.Tasks = append(delivery.Grants.Tasks, task)
	w.leases[task.Token].sentWith = delivery.Grants.Tasks[0].Token
	return delivery
}

// release ends a lease, leaving its entry to be settled.
func (c *Core) release(l *lease) {
	delete(l.worker.leases, l.Token)
	c.activate(l.ctl)
	if l.entry == nil {
		return
	}
	l.entry.lease = nil
	if l.worker.held[l.Controller]--; l.worker.held[l.Controller] == 0 {
		delete(l.worker.held, l.Controller)
	}
	for _, rival := range l.ctl.rivals() {
		if e := rival.entries[l.Key]; e != nil && e.blocked {
			e.blocked = false
			c.settle(e)
		}
	}
}

// expire takes a lease back. It counts against the key if the worker may have died of it.
func (c *Core) expire(l *lease, failure bool) {
	l.ctl.tally.LeasesLost++
	report := protocol.Report{Outcome: protocol.Returned, NeedsFence: true}
	if failure {
		report.Outcome, report.Error = protocol.Failed, "the lease expired: its worker stopped answering"
		if l.entry != nil {
			report.Missing, report.Interests = l.entry.missing, l.entry.interestSpecs()
		}
	}
	c.conclude(l, report)
}

func (c *Core) renew(w *worker, listed protocol.Lease, ack *protocol.HeartbeatReply) {
	l := w.leases[listed.Token]
	if l == nil && c.unknownLeases && listed.Token.Epoch < c.epoch && !listed.Routing {
		if w.revision == 0 {
			ack.Pending = append(ack.Pending, listed.Token)
			return
		}
		l = c.adopt(w, listed)
	}
	if l == nil {
		ack.Refused = append(ack.Refused, listed.Token)
		return
	}
	l.listed, l.expires = true, c.now.Add(l.length)
	if l.provisional = l.provisional && !c.clear(l.ctl); l.provisional {
		ack.Pending = append(ack.Pending, listed.Token)
	}
}

// adopt takes on an earlier leader's lease, unless a later one covers the key.
func (c *Core) adopt(w *worker, listed protocol.Lease) *lease {
	ctl := c.controllers[listed.Controller]
	if ctl == nil || ctl.cleared {
		return nil
	}
	e := ctl.entry(listed.Key)
	defer c.settle(e)
	other := e.lease
	if other == nil {
		other = e.rivalLease()
	}
	if other != nil {
		if !other.provisional || other.Token.Compare(listed.Token) > 0 {
			return nil
		}
		c.expire(other, false)
	}
	l := &lease{Lease: listed, worker: w, ctl: ctl, length: ctl.longestLease, provisional: true, fresh: true}
	w.leases[l.Token] = l
	c.attach(l, e)
	return l
}

// Handover lists the leases for a successor. It is of no use, and ok is false, while this leader
// may not know all of its predecessor's.
func (c *Core) Handover() (handover protocol.Handover, ok bool) {
	if c.unknownLeases && (!c.restored || len(c.ordered) == 0 ||
		slices.ContainsFunc(c.ordered, func(ctl *controller) bool { return !ctl.cleared })) {
		return handover, false
	}
	handover = protocol.Handover{Epoch: c.epoch, Singletons: maps.Clone(c.singletons)}
	for _, w := range c.workers {
		for _, l := range w.leasesWhere(func(l *lease) bool { return l.entry != nil }) {
			handover.Leases = append(handover.Leases, protocol.HandedLease{Lease: l.Lease, Worker: w.id, Length: l.length})
		}
	}
	handover.Retrying, handover.Sufficient = c.retrying()
	return handover, true
}

// retrying lists the keys in back-off, unless a successor must read HELD in any case: there are too
// many, or the ages of overlapping claims are needed.
func (c *Core) retrying() (records []protocol.KeyRecord, ok bool) {
	for _, ctl := range c.ordered {
		if slices.ContainsFunc(ctl.variants, func(v *variant) bool { return v.refusal != "" }) {
			return nil, false
		}
	}
	for _, e := range c.timers {
		if e.retryAt.IsZero() {
			continue
		}
		if len(records) == maxHandedRetries {
			return nil, false
		}
		record := e.record()
		record.Error, record.Missing = "", nil // HELD brings these, and the message must stay small
		records = append(records, record)
	}
	return records, c.restored
}

func (c *Core) takeOver(handover protocol.Handover) {
	for group, id := range handover.Singletons {
		c.singletons[group] = c.worker(id).id
	}
	if handover.Sufficient {
		c.heldPatience = handoverPatience
	}
	for i, record := range handover.Retrying {
		c.restoreKey(c.controller(record.Controller).entry(record.Key), &handover.Retrying[i])
	}
	for _, handed := range handover.Leases {
		w, ctl := c.worker(handed.Worker), c.controller(handed.Controller)
		if e := ctl.entry(handed.Key); e.lease == nil {
			l := &lease{Lease: handed.Lease, worker: w, ctl: ctl, length: handed.Length, expires: c.now.Add(handed.Length), fresh: true}
			w.leases[l.Token] = l
			c.attach(l, e)
			c.settle(e)
		}
	}
}
