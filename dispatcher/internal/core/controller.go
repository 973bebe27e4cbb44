package core

import (
	"container/list"
	"slices"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// controller is one work queue. It outlives its workers, until it is forgotten.
type controller struct {
	name string
	// variants has one element for each live build, oldest first, or else the last one to leave.
	variants []*variant
	active   bool

	entries map[protocol.Key]*entry
	queues  [classes]list.List
	counts  map[protocol.KeyState]int
	failing map[*entry]struct{}
	parked  map[protocol.Ref]map[*entry]struct{}
	// parkedAs is why each of those kinds was of no use when a key last parked on it.
	parkedAs map[protocol.Ref]protocol.Reason
	follows  map[protocol.Ref]*follow
	// deleting holds the objects that have a deletionTimestamp.
	deleting keySet
	recent   recent
	picks    uint
	tally    Tally

	// open says that some variant can take any key; gated, that none can because a kind is missing.
	open, gated bool
	releasedAt  time.Time
	releasedBy  string
	// cleared is set once no lease of an earlier leader can be in force unknown to us.
	cleared      bool
	longestLease time.Duration
	fence        protocol.Fence
	keyFences    map[protocol.Key]protocol.Fence
	resyncedAt   time.Time
	// ranSinceResync is kept while scans go on. A key in it has had the run that they ask for.
	ranSinceResync map[protocol.Key]struct{}

	finalizers []string
	unsaved    bool
}

// variant is one build's declaration of a controller.
type variant struct {
	*protocol.Controller
	ctl    *controller
	routes []*route
	seats  []*seat

	kind protocol.Kind // the For kind
	// settling says that the watcher is about to serve some kind. Waiting spares every key a second run.
	open, settling bool
	waitsFor       []protocol.Ref

	claimedSince time.Time
	shared       *sharedKind
	refusal      string
	mine         keySet
	// ownFinalizers are the controller's that no other claimant uses.
	ownFinalizers []string
}

func (c *Core) controller(name string) *controller {
	ctl := c.controllers[name]
	if ctl == nil {
		ctl = &controller{
			name: name, entries: map[protocol.Key]*entry{}, counts: map[protocol.KeyState]int{}, failing: map[*entry]struct{}{},
			parked: map[protocol.Ref]map[*entry]struct{}{}, follows: map[protocol.Ref]*follow{}, deleting: keySet{}, resyncedAt: c.now,
			keyFences: map[protocol.Key]protocol.Fence{}, parkedAs: map[protocol.Ref]protocol.Reason{},
		}
		c.controllers[name], c.ordered = ctl, append(c.ordered, ctl)
	}
	return ctl
}

// newest sets the controller's policies. It is nil for one known only by a handed-over lease.
func (ctl *controller) newest() *variant {
	if len(ctl.variants) == 0 {
		return nil
	}
	return ctl.variants[len(ctl.variants)-1]
}

func (c *Core) addVariant(ctl *controller, spec protocol.Controller, claimedSince time.Time) *variant {
	v := &variant{Controller: &spec, ctl: ctl, mine: keySet{}, claimedSince: claimedSince}
	for i, source := range spec.Sources {
		if source.Role == protocol.For && source.Routed {
			v.routes = append(v.routes, &route{variant: v, Source: protocol.Source{Role: protocol.For, Ref: source.Ref}, silent: true})
		}
		v.routes = append(v.routes, &route{variant: v, Source: source, index: i})
	}
	for _, older := range ctl.variants {
		if sameClaim(older.Claim, spec.Claim) {
			v.claimedSince = earliest(v.claimedSince, older.claimedSince)
		}
	}
	ctl.variants = append(ctl.variants, v)
	ctl.longestLease = max(ctl.longestLease, spec.Lease)
	ctl.unsaved, c.demandStale = true, true
	c.learn(ctl, spec.Finalizers)
	return v
}

// pruneVariants drops the builds that have no worker, keeping the last for the record.
func (c *Core) pruneVariants(ctl *controller) bool {
	before := len(ctl.variants)
	for i := 0; i < len(ctl.variants) && len(ctl.variants) > 1; {
		if v := ctl.variants[i]; len(v.seats) == 0 {
			c.dropRoutes(v)
			ctl.variants = slices.Delete(ctl.variants, i, i+1)
			ctl.unsaved, c.demandStale = true, true
		} else {
			i++
		}
	}
	return len(ctl.variants) < before
}

// refresh binds a controller to its kinds as they are now, and sets its gate.
func (c *Core) refresh(ctl *controller, trace string) {
	open, waiting, attached := false, false, false
	existed := slices.ContainsFunc(ctl.variants, func(v *variant) bool { return v.kind.State.Usable() })
	for _, v := range ctl.variants {
		v.open, v.settling, v.waitsFor = v.refusal == "", false, nil
		for _, r := range v.routes {
			r.kind = c.catalog.Lookup(r.Ref)
			var f *feed
			if v.refusal == "" && (r.Role != protocol.For || v.Claim == nil || slices.Contains(r.kind.Paths, v.Claim.Path)) {
				f = c.feedOf(r.kind)
			}
			attached = c.bind(r, f) || attached
			switch {
			case f != nil:
			case r.kind.State.Usable():
				v.open, v.settling = false, true
			case r.Role.Gates():
				v.open = false
				if r.kind.State != protocol.Unknown && !slices.Contains(v.waitsFor, r.Ref) {
					v.waitsFor = append(v.waitsFor, r.Ref)
				}
			}
		}
		v.kind = v.routes[0].kind
		open, waiting = open || v.open, waiting || len(v.waitsFor) > 0
	}
	if attached {
		c.resync(ctl, trace)
	}
	if existed && ctl.kindAbsent() {
		c.dropLeftovers(ctl)
	}
	c.setGate(ctl, open, !open && waiting, trace)
	c.unpark(ctl, trace)
	for _, f := range ctl.follows {
		c.bindFollow(f, trace)
	}
	c.activate(ctl)
}

// dropLeftovers ends the keys that were woken after their objects had gone, as by a child's
// deletion. They would count as held until the kind came back.
func (c *Core) dropLeftovers(ctl *controller) {
	for _, e := range ctl.entries {
		if !e.gone && e.lease == nil {
			e.dirty, e.retryAt, e.attempts = false, time.Time{}, 0
			c.letGo(e)
			c.settle(e)
		}
	}
}

func (c *Core) setGate(ctl *controller, open, gated bool, trace string) {
	wasGated := ctl.gated
	ctl.open, ctl.gated = open, gated
	if wasGated && !gated {
		ctl.releasedAt, ctl.releasedBy = c.now, trace
	}
	if gated && !wasGated {
		for class := range ctl.queues {
			for element := ctl.queues[class].Front(); element != nil; element = element.Next() {
				c.noteUnsaved(element.Value.(*entry))
			}
		}
	}
}

func (c *Core) refreshAll(trace string) {
	c.arrangeClaims()
	for _, ctl := range c.ordered {
		c.refresh(ctl, trace)
	}
}

// kindAbsent reports whether no object of the controller's kind can exist.
func (ctl *controller) kindAbsent() bool {
	return !slices.ContainsFunc(ctl.variants, func(v *variant) bool { return v.kind.State != protocol.Absent })
}

func (c *Core) sweepControllers() {
	for _, ctl := range c.ordered {
		v := ctl.newest()
		if v == nil {
			continue
		}
		if v.ResyncEvery > 0 && c.now.Sub(ctl.resyncedAt) >= v.ResyncEvery {
			c.resync(ctl, "")
		}
		if !slices.ContainsFunc(ctl.variants, (*variant).scanning) {
			ctl.ranSinceResync = nil
		}
		// Time alone ends a takeover, a route's back-off and a silent worker's hold on a singleton.
		c.activate(ctl)
	}
}

// clear reports whether the controller may grant keys, now that any earlier leader is gone.
func (c *Core) clear(ctl *controller) bool {
	if ctl.cleared {
		return true
	}
	safeAt := c.started
	if c.unknownLeases {
		safeAt = safeAt.Add(ctl.longestLease)
		for _, rival := range ctl.rivals() {
			if at := c.started.Add(rival.longestLease); at.After(safeAt) {
				safeAt = at
			}
		}
	}
	if c.now.Before(safeAt) || c.awaitingHeld() {
		return false
	}
	ctl.cleared = true
	if c.successor {
		ctl.fence = ctl.fence.Later(c.fenceAfter(safeAt))
	}
	return true
}

func (c *Core) awaitingHeld() bool { return !c.restored && c.now.Sub(c.started) < c.heldPatience }

// maxKeyFences bounds the keys that have a fence of their own. Past it, all keys share one.
const maxKeyFences = 4096

// doubt makes a key's next reads prove that they include writes which were never flushed.
func (c *Core) doubt(ctl *controller, key protocol.Key) {
	for _, ctl := range append(ctl.rivals(), ctl) {
		c.requireFence(ctl, key)
	}
}

// requireFence gives a key the next fence. That is issued only when a grant first carries it, so all
// the keys that need a fence until then share it, and the watcher has one fence to pass.
func (c *Core) requireFence(ctl *controller, key protocol.Key) {
	next := protocol.Fence{Epoch: c.epoch, Count: c.fence.Count + 1}
	ctl.keyFences[key] = next
	if len(ctl.keyFences) > maxKeyFences {
		ctl.fence, ctl.keyFences = next, map[protocol.Key]protocol.Fence{}
	}
}

func (c *Core) issueFence(ctl *controller, key protocol.Key) protocol.Fence {
	fence := ctl.fence.Later(ctl.keyFences[key])
	if fence.Compare(c.fence) > 0 {
		c.fence, c.fenceIssuedAt = fence, c.now
	}
	return fence
}

// Remember adds to the finalizers that a controller is known to put on its objects.
func (c *Core) Remember(name string, finalizers []string) {
	if ctl := c.controllers[name]; ctl != nil && c.learn(ctl, finalizers) && ctl.newest() != nil && ctl.newest().Claim != nil {
		c.resync(ctl, "")
	}
}

// maxFinalizers bounds a controller that makes up a name for each object.
const maxFinalizers = 32

func (c *Core) learn(ctl *controller, finalizers []string) (learned bool) {
	for _, finalizer := range finalizers {
		if len(ctl.finalizers) < maxFinalizers && !slices.Contains(ctl.finalizers, finalizer) {
			ctl.finalizers, ctl.unsaved, learned = append(ctl.finalizers, finalizer), true, true
		}
	}
	if learned {
		c.arrangeClaims()
	}
	return learned
}

// Forget retires a controller that no worker runs.
func (c *Core) Forget(name string) protocol.Forgotten {
	ctl := c.controllers[name]
	if ctl == nil || ctl.newest() == nil {
		return protocol.Forgotten{Verdict: protocol.Verdict{Error: "the dispatcher knows no such controller"}}
	}
	for _, w := range c.workers {
		// A worker that has removed the controller starts nothing of it, such as a grant still on its way.
		if w.revision != 0 && w.seats[name] == nil {
			for _, l := range w.leasesWhere(func(l *lease) bool { return l.ctl == ctl }) {
				c.expire(l, false)
			}
		}
	}
	if c.liveWorkers(ctl) > 0 || ctl.counts[protocol.KeyRunning] > 0 {
		return protocol.Forgotten{Running: true, Verdict: protocol.Verdict{Error: "a worker still runs it; stop its workers first"}}
	}
	for _, v := range ctl.variants {
		c.dropRoutes(v)
		for _, s := range v.seats {
			delete(s.worker.seats, name)
			s.worker.revision = 0
		}
	}
	for _, e := range ctl.entries {
		c.setInterests(e, nil, 0)
		*e = entry{ctl: ctl, key: e.key, slot: e.slot, place: e.place, class: e.class, state: e.state}
		c.settle(e)
	}
	answer := protocol.Forgotten{Kind: ctl.newest().kind, Finalizers: ctl.finalizers}
	ctl.variants = nil
	delete(c.controllers, name)
	c.ordered = slices.DeleteFunc(c.ordered, func(other *controller) bool { return other == ctl })
	c.forgotten, c.demandStale = append(c.forgotten, name), true
	c.refreshAll("")
	return answer
}

// keySet is a set that a scan rebuilds in place: each key has the number of the last scan started
// when it was added, so that those which a finished scan did not meet can be swept.
type keySet map[protocol.Key]uint64

func (s keySet) has(key protocol.Key) bool {
	_, ok := s[key]
	return ok
}

func (s keySet) set(key protocol.Key, member bool, scan uint64) {
	if member {
		s[key] = scan
	} else {
		delete(s, key)
	}
}

func (s keySet) sweep(scan uint64) {
	for key, added := range s {
		if added < scan {
			delete(s, key)
		}
	}
}
