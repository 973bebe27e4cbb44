package core

import (
	"maps"
	"slices"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// workerMemory is how long a silent worker's build still counts, so that a pause causes no resync.
const workerMemory = 10 * time.Second

type worker struct {
	id string
	// beat is the last heartbeat, and heardAt when it came. A grant expires as if that one listed it.
	beat               uint64
	heardAt, keepUntil time.Time
	revision           uint64
	serving, draining  bool
	unreachable        bool

	seats    map[string]*seat
	offers   map[string]protocol.KindID
	problems map[string][]protocol.Problem
	extra    map[string]int
	leases   map[protocol.Token]*lease
	// held counts the leases on keys, by controller.
	held map[string]int
}

// seat is one worker's part in one controller.
type seat struct {
	worker    *worker
	variant   *variant
	lastToken uint64
}

func (c *Core) worker(id string) *worker {
	w := c.workers[id]
	if w == nil {
		w = &worker{
			id: id, heardAt: c.now, keepUntil: c.now.Add(workerMemory),
			seats: map[string]*seat{}, leases: map[protocol.Token]*lease{}, held: map[string]int{},
		}
		c.workers[id] = w
	}
	return w
}

// Beat takes a heartbeat. Send its acknowledgement only while the term is valid.
func (c *Core) Beat(beat protocol.Heartbeat) protocol.HeartbeatReply {
	w := c.worker(beat.Worker)
	ack := protocol.HeartbeatReply{Epoch: c.epoch, Declaration: w.revision}
	if beat.Sequence <= w.beat {
		for _, listed := range beat.Leases {
			ack.Pending = append(ack.Pending, listed.Token)
		}
		return ack
	}
	w.beat, w.heardAt, w.keepUntil = beat.Sequence, c.now, c.now.Add(workerMemory)
	w.unreachable = false
	w.serving, w.draining, w.offers, w.extra = beat.Serving, beat.Draining, beat.Offers, beat.Prefetch
	w.problems = beat.Problems
	if beat.Leaving {
		c.removeWorker(w, true)
		return ack
	}
	if beat.Declares && beat.Declaration != w.revision {
		w.revision, ack.Declaration = beat.Declaration, beat.Declaration
		c.declare(w, beat.Controllers)
	}
	if beat.DisownsUnlisted {
		c.recallUnlisted(w, beat.Leases)
	}
	for _, listed := range beat.Leases {
		c.renew(w, listed, &ack)
	}
	for _, ctl := range c.ordered {
		s := w.seats[ctl.name]
		if s == nil {
			continue
		}
		c.activate(ctl)
		if s.variant.refusal != "" {
			if ack.Rejected == nil {
				ack.Rejected = map[string]string{}
			}
			ack.Rejected[ctl.name] = s.variant.refusal
		}
		if group := s.variant.Singleton; group != "" && c.singletons[group] == w.id {
			if ack.Resynced == nil {
				ack.Resynced = map[string]time.Time{}
			}
			ack.Resynced[ctl.name] = ctl.resyncedAt
		}
		if _, offered := w.offers[ctl.name]; offered && s.variant.drained() {
			ack.Drained = append(ack.Drained, ctl.name)
		}
	}
	return ack
}

// Undelivered takes back a message of grants that had no subscriber. Its worker gets no more until
// it is heard from, so only the keys that it had before it died wait for their leases.
func (c *Core) Undelivered(first protocol.Token) {
	for _, w := range c.workers {
		if w.leases[first] == nil {
			continue
		}
		w.unreachable = true
		for _, l := range w.leasesWhere(func(l *lease) bool { return l.sentWith == first }) {
			c.conclude(l, protocol.Report{Outcome: protocol.Returned})
		}
	}
}

// recallUnlisted takes back the grants that never reached a worker, and those that it gave up.
func (c *Core) recallUnlisted(w *worker, listed []protocol.Lease) {
	held := make(map[protocol.Token]bool, len(listed))
	for _, l := range listed {
		held[l.Token] = true
	}
	for _, l := range w.leasesWhere(func(l *lease) bool { return !held[l.Token] }) {
		c.expire(l, false)
	}
}

// drained reports whether the variant's kind is gone, with no deletion left to reconcile.
func (v *variant) drained() bool {
	ctl := v.ctl
	if !v.kind.Missing() || ctl.queues[deletions].Len() > 0 || ctl.counts[protocol.KeyRunning] > 0 ||
		slices.ContainsFunc(v.routes, func(r *route) bool { return r.Role == protocol.For && r.feed != nil }) {
		return false
	}
	for e := range ctl.failing {
		if e.gone && !e.retryAt.IsZero() {
			return false
		}
	}
	return true
}

// declare replaces a worker's controllers.
func (c *Core) declare(w *worker, specs []protocol.Controller) {
	before := w.seats
	w.seats = map[string]*seat{}
	var changed []*controller
	for _, spec := range specs {
		if !spec.Valid() || w.seats[spec.Name] != nil {
			continue
		}
		if s := before[spec.Name]; s != nil && s.variant.Digest == spec.Digest {
			w.seats[spec.Name] = s
			delete(before, spec.Name)
			continue
		}
		if ctl := c.controller(spec.Name); c.seat(w, ctl, spec) {
			changed = append(changed, ctl)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(before)) {
		s := before[name]
		s.variant.seats = slices.DeleteFunc(s.variant.seats, func(other *seat) bool { return other == s })
		if c.pruneVariants(s.variant.ctl) {
			changed = append(changed, s.variant.ctl)
		}
	}
	for _, ctl := range changed {
		c.pruneVariants(ctl)
		c.resync(ctl, "")
	}
	if len(changed) > 0 {
		c.refreshAll("")
	}
}

// seat reports whether the worker is the only live one of its build, which is as good as a restart.
func (c *Core) seat(w *worker, ctl *controller, spec protocol.Controller) bool {
	var v *variant
	if i := slices.IndexFunc(ctl.variants, func(v *variant) bool { return v.Digest == spec.Digest }); i >= 0 {
		v = ctl.variants[i]
	} else {
		if len(ctl.variants) > 0 {
			c.retryNow(ctl) // a new build may mend what failed
		}
		v = c.addVariant(ctl, spec, c.now)
	}
	alone := !slices.ContainsFunc(v.seats, c.responsive)
	s := &seat{worker: w, variant: v}
	w.seats[spec.Name], v.seats = s, append(v.seats, s)
	return alone
}

func (c *Core) retryNow(ctl *controller) {
	for _, e := range slices.Clone(c.timers) {
		if e.ctl == ctl && !e.retryAt.IsZero() {
			c.markDirty(e, false, "")
			c.settle(e)
		}
	}
}

// responsive reports whether a grant that follows the worker's last heartbeat would have time to run.
func (c *Core) responsive(s *seat) bool {
	return !s.worker.draining && !s.worker.unreachable && c.now.Sub(s.worker.heardAt) < s.variant.Lease/2
}

func (c *Core) liveWorkers(ctl *controller) (count int) {
	for _, v := range ctl.variants {
		for _, s := range v.seats {
			if c.now.Sub(s.worker.heardAt) < v.Lease {
				count++
			}
		}
	}
	return count
}

func (c *Core) sweepWorkers() {
	for _, id := range slices.Sorted(maps.Keys(c.workers)) {
		w := c.workers[id]
		for _, l := range w.leasesWhere(func(l *lease) bool { return !c.now.Before(l.expires) }) {
			c.expire(l, l.listed || !w.heardAt.After(l.expires.Add(-l.length)))
		}
		if len(w.leases) == 0 && c.now.After(w.keepUntil) {
			c.removeWorker(w, false)
		}
	}
}

func (w *worker) leasesWhere(match func(*lease) bool) (found []*lease) {
	for _, l := range w.leases {
		if match(l) {
			found = append(found, l)
		}
	}
	slices.SortFunc(found, func(a, b *lease) int { return a.Token.Compare(b.Token) })
	return found
}

// removeWorker takes a worker that left on purpose at its word: it will start no further write.
func (c *Core) removeWorker(w *worker, left bool) {
	if left {
		for _, l := range w.leasesWhere(func(*lease) bool { return true }) {
			c.expire(l, false)
		}
	}
	c.declare(w, nil)
	delete(c.workers, w.id)
}

// mayWork reports whether a seat can be given any task now.
func (c *Core) mayWork(s *seat) bool {
	return c.responsive(s) && s.variant.refusal == "" &&
		(s.variant.Singleton == "" || c.singletons[s.variant.Singleton] == s.worker.id)
}

// placeSingleton moves a group to another worker once its own is gone and holds nothing.
func (c *Core) placeSingleton(v *variant) {
	if current := c.workers[c.singletons[v.Singleton]]; current != nil {
		runsGroup := current.revision == 0
		for _, s := range current.seats {
			runsGroup = runsGroup || s.variant.Singleton == v.Singleton
		}
		if len(current.leases) > 0 || (runsGroup && !current.draining && c.now.Sub(current.heardAt) < v.Lease) {
			return
		}
	}
	var chosen *worker
	for _, s := range v.seats {
		if c.responsive(s) && (chosen == nil || (s.worker.serving && !chosen.serving)) {
			chosen = s.worker
		}
	}
	if chosen == nil {
		return
	}
	c.singletons[v.Singleton] = chosen.id
	for _, ctl := range c.ordered {
		if newest := ctl.newest(); newest != nil && newest.Singleton == v.Singleton {
			if !chosen.serving {
				c.retryNow(ctl) // the new worker's memory needs every object
			}
			c.resync(ctl, "")
		}
	}
}
