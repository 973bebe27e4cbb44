package core

import (
	"slices"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/routing"
)

const (
	minRouteBackoff = 20 * time.Millisecond
	maxRouteBackoff = 5 * time.Second
	// After routeTries, events whose Go code fails are left for a later resync, so that one object
	// cannot hold up all others.
	routeTries = 3
	minMakeUp  = time.Second
	maxMakeUp  = 5 * time.Minute
)

// route turns one source's events into keys: here if it is plain, in a worker if it is routed.
type route struct {
	protocol.Source
	variant *variant
	index   int
	// A silent route keeps track of the For objects while its routed twin decides which to wake.
	silent bool

	kind protocol.Kind
	// feed lags behind wanted only while its watch is interrupted, or has stopped with changes left to route.
	feed, wanted *feed
	feedKind     protocol.Kind
	cursor       uint64

	// A scan that is under way is finished before the next, so that frequent resyncs starve no key.
	scanning, scanAgain bool
	scanAfter           string
	scanNumber          uint64
	scanTrace           string
	// overtaken holds the keys with an event since the pending page was requested.
	overtaken map[protocol.Key]struct{}

	// A route has one page or one task out at a time.
	page     uint64
	task     *lease
	scanLast bool

	failures  int
	retryAt   time.Time
	lastError string
	missing   []protocol.Ref
	// makeUpAt is when a resync stands in for skipped events. makeUps counts those since a clean scan.
	makeUpAt time.Time
	makeUps  int
}

func (r *route) wakes() bool { return r.Role != protocol.Requires && r.Role != protocol.Reads }

func (v *variant) scanning() bool {
	return slices.ContainsFunc(v.routes, func(r *route) bool { return r.scanning })
}

// interrupted reports whether the route's watch is failing. The list that mends it comes before
// the kind is usable again, and is all that tells of the objects deleted meanwhile.
func (r *route) interrupted() bool {
	return !r.kind.State.Usable() && !r.kind.Missing() && r.kind.UID == r.feedKind.UID
}

// bind moves a route to a feed, or to none, and reports whether the controller needs a resync.
func (c *Core) bind(r *route, f *feed) bool {
	resumed := f != nil && r.wanted != f
	r.wanted = f
	if slices.ContainsFunc(r.missing, func(ref protocol.Ref) bool { return c.catalog.Lookup(ref).State.Usable() }) {
		r.missing = nil
		c.resync(r.variant.ctl, "")
	}
	if r.feed == f {
		r.scanning = r.scanning || (resumed && r.wakes()) // so that a scan that was cut short starts over
		return resumed
	}
	if r.feed != nil && r.feed.watch.Epoch == c.catalog.Position().Epoch && ((r.Routed && r.cursor < r.feed.sequence) || r.interrupted()) {
		r.scanning, r.scanAgain = false, false
		return false
	}
	c.detach(r)
	if f == nil {
		return false
	}
	r.feed, r.feedKind, r.cursor = f, r.kind, f.sequence
	f.routes = append(f.routes, r)
	return true
}

func (c *Core) detach(r *route) {
	if r.feed != nil {
		r.feed.routes = slices.DeleteFunc(r.feed.routes, func(other *route) bool { return other == r })
	}
	delete(c.scans, r.page)
	*r = route{Source: r.Source, variant: r.variant, index: r.index, silent: r.silent, kind: r.kind, wanted: r.wanted}
}

func (c *Core) dropRoutes(v *variant) {
	for _, r := range v.routes {
		c.detach(r)
	}
}

// resync presents every current object to the controller's sources again, at low priority.
func (c *Core) resync(ctl *controller, trace string) {
	ctl.tally.Resyncs++
	ctl.resyncedAt, ctl.ranSinceResync = c.now, map[protocol.Key]struct{}{}
	for _, v := range ctl.variants {
		for _, r := range v.routes {
			if r.feed == nil || r.feed != r.wanted || !r.wakes() {
				continue
			}
			begun := r.scanAfter != "" || r.page != 0 || (r.task != nil && r.task.scan)
			r.scanAgain, r.scanning, r.scanTrace = r.scanning && begun, true, trace
		}
	}
	c.activate(ctl)
}

// advance starts a route's next page or task, if it has one.
func (c *Core) advance(r *route) {
	if !r.makeUpAt.IsZero() && !r.scanning && !c.now.Before(r.makeUpAt) {
		r.makeUpAt = time.Time{}
		c.resync(r.variant.ctl, "")
	}
	if r.feed == nil || r.page != 0 || r.task != nil || c.now.Before(r.retryAt) {
		return
	}
	v := r.variant
	scan, behind := r.scanning && !v.settling, r.Routed && r.cursor < r.feed.sequence
	if !scan && !behind {
		return
	}
	if !r.Routed {
		c.lastScan++
		if r.scanAfter == "" {
			r.scanNumber = c.lastScan
		}
		r.page, r.overtaken, c.scans[c.lastScan] = c.lastScan, map[protocol.Key]struct{}{}, r
		c.actions.Scans = append(c.actions.Scans, Scan{ID: r.page, Request: protocol.KeysRequest{Watch: r.feed.watch, After: r.scanAfter}})
		return
	}
	var chosen *seat
	for _, s := range v.seats {
		if c.mayWork(s) && (chosen == nil || s.lastToken < chosen.lastToken) {
			chosen = s
		}
	}
	if chosen == nil {
		return
	}
	r.task = c.newLease(chosen, protocol.Key{})
	r.task.Routing = true
	r.task.route, r.task.scan = r, scan && (!behind || !r.scanLast)
	r.scanLast = r.task.scan
	c.deliver(chosen.worker, protocol.KindID{}, protocol.Task{Lease: r.task.Lease, Trace: r.scanTrace, Route: &protocol.Route{
		Digest: v.Digest, Source: r.index, Kind: r.feedKind, Watch: r.feed.watch,
		Scan: r.task.scan, AfterKey: r.scanAfter, AfterSequence: r.cursor, Finalizers: v.ownFinalizers,
	}})
}

// Scanned takes the page that a Scan asked for. One that could not be had is passed as refused.
func (c *Core) Scanned(id uint64, page protocol.KeysPage) {
	r := c.scans[id]
	if r == nil {
		return
	}
	delete(c.scans, id)
	overtaken := r.overtaken
	r.page, r.overtaken = 0, nil
	c.activate(r.variant.ctl)
	if page.Refused {
		c.failRoute(r, "")
		return
	}
	for i := range page.Objects {
		if _, stale := overtaken[page.Objects[i].Key]; !stale {
			c.observe(r, &page.Objects[i], nil, protocol.Wake{Resync: true, Version: page.Objects[i].Version(), Trace: r.scanTrace})
		}
	}
	if page.Next == "" && r.Role == protocol.For {
		r.variant.sweep(r.scanNumber)
	}
	r.failures = 0
	r.continueScan(page.Next)
}

func (r *route) continueScan(next string) {
	if r.scanAfter = next; next == "" {
		r.scanning, r.scanAgain = r.scanAgain, false
	}
}

func (c *Core) failRoute(r *route, message string) {
	r.failures++
	r.retryAt, r.lastError = c.now.Add(backoff(minRouteBackoff, maxRouteBackoff, r.failures)), message
}

// routed takes the report of a routing task.
func (c *Core) routed(l *lease, report protocol.Report) {
	r, ctl := l.route, l.ctl
	result := report.Routed
	if result != nil && len(ctl.variants) > 0 {
		for _, w := range result.Wakes {
			c.wakeFrom(r.variant, w)
		}
	}
	if r.task != l {
		return // the route has moved on, and a resync with it
	}
	r.task = nil
	for _, ref := range report.Missing {
		if !slices.Contains(r.missing, ref) {
			r.missing = append(r.missing, ref)
		}
	}
	switch {
	case report.Outcome == protocol.Returned:
	case result == nil || (report.Outcome != protocol.Done && (!result.Presented || (r.makeUps == 0 && r.failures < routeTries-1))):
		c.failRoute(r, report.Error)
	default:
		c.moveOn(r, l.scan, report)
	}
	if c.bind(r, r.wanted) {
		c.resync(ctl, "")
	}
}

// moveOn takes a route past the events of a task.
func (c *Core) moveOn(r *route, scan bool, report protocol.Report) {
	result := report.Routed
	if r.failures = 0; report.Outcome != protocol.Done {
		if r.lastError = report.Error; r.makeUpAt.IsZero() {
			r.makeUps++
			r.makeUpAt = c.now.Add(backoff(minMakeUp, maxMakeUp, r.makeUps))
		}
	}
	if scan {
		if r.continueScan(result.NextKey); result.NextKey == "" && r.makeUpAt.IsZero() {
			r.makeUps = 0
		}
	} else if r.cursor = max(result.Through, r.cursor); result.Resync {
		r.cursor = max(r.cursor, r.feed.sequence)
		c.resync(r.variant.ctl, "")
	}
	if r.makeUps == 0 {
		r.lastError = ""
	}
}

// observe routes one object by a plain source. cause has the fields that all its wake-ups share.
func (c *Core) observe(r *route, object, old *protocol.Object, cause protocol.Wake) {
	v := r.variant
	if !v.Covers(object.Namespace) {
		return
	}
	switch r.Role {
	case protocol.For:
		c.observeOwn(r, object, old, cause)
	case protocol.Owns:
		cause.Gone = false
		c.wakeOwner(v, object, cause)
		if old != nil && old.Owner != object.Owner {
			c.wakeOwner(v, old, cause)
		}
	default:
	}
}

func (c *Core) observeOwn(r *route, object, old *protocol.Object, cause protocol.Wake) {
	v, ctl := r.variant, r.variant.ctl
	wanted := v.Claim == nil || c.observeClaim(v, object, old, cause.Gone)
	ctl.deleting.set(object.Key, object.Deleting && !cause.Gone, c.lastScan)
	if wanted && !r.silent {
		cause.Key, cause.UID, cause.Generation = object.Key, object.UID, object.Generation
		c.wake(ctl, cause)
	} else if e := ctl.entries[object.Key]; e != nil {
		c.identify(e, object.UID, object.Generation, cause.Gone)
		if cause.Gone && !e.dirty && e.lease == nil && e.retryAt.IsZero() {
			c.letGo(e)
		}
		c.settle(e)
	}
}

// letGo ends whatever a key waits for, now that nothing will come of it.
func (c *Core) letGo(e *entry) {
	e.timerAt, e.lastError, e.terminal = time.Time{}, "", false
	c.park(e, nil)
	c.setInterests(e, nil, 0)
}

func (c *Core) wakeOwner(v *variant, child *protocol.Object, cause protocol.Wake) {
	var owned bool
	if cause.Key, owned = child.OwnerKey(v.kind); owned {
		c.wakeFrom(v, cause)
	}
}

// wakeFrom takes a key that one of a variant's sources yielded. Nothing is kept for a kind that has
// no objects, since its arrival causes a resync.
func (c *Core) wakeFrom(v *variant, w protocol.Wake) {
	if v.admits(w) && (w.Gone || !v.ctl.kindAbsent()) {
		c.wake(v.ctl, w)
	}
}

// admits reports whether a key is within the variant's namespaces and claim. A key that its own
// object woke has been checked against the claim already.
func (v *variant) admits(w protocol.Wake) bool {
	return routing.ValidKey(w.Key) && v.Covers(w.Namespace) && (v.Claim == nil || w.UID != "" || w.Name == "" || v.mine.has(w.Key))
}
