package core

import (
	"github.com/crdbus/crdbus/dispatcher/internal/leases"
	"github.com/crdbus/crdbus/dispatcher/internal/queue"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/routing"
)

// Wake takes keys that no event or report carried.
func (c *Core) Wake(wakes protocol.Wakes) protocol.Verdict {
	ctl := c.controllers.declared(wakes.Controller)
	if ctl == nil {
		return unknownController
	}
	c.fences.Floors(ctl.name).RaiseAll(wakes.Floors)
	for _, wake := range wakes.Wakes {
		if wakes.Keep && routing.ValidKey(wake.Key) {
			// The caller may know of a write that the watcher has yet to see. That holds even if no claim
			// admits the key now, since the write may be what brings the object into one.
			c.fences.Require(ctl.name, wake.Key)
		}
		switch wake, admitted := ctl.sources.Admit(wake); {
		case !admitted:
		case wakes.Keep:
			ctl.queue.WakeDurably(wake, c.now)
		default:
			ctl.queue.Wake(wake, c.now)
		}
	}
	c.controllers.activate(ctl)
	return protocol.Verdict{}
}

// Reports ends tasks, and says whether to acknowledge them. A report that comes twice, or after its
// lease has ended, changes nothing but floors and fences.
func (c *Core) Reports(reports protocol.Reports) bool {
	w := c.leases.Worker(reports.Worker)
	if (w == nil || w.Declaration == 0) && c.takeover.mayHoldUnknownLeases(reports.Worker) {
		return false // The worker's heartbeat must come first, since it may get these leases adopted.
	}
	if w == nil {
		w = &leases.Worker{} // It was given up for dead or refused, so it holds nothing.
	}
	w.Prefetch = reports.Prefetch
	for name := range w.Prefetch {
		if ctl := c.controllers.byName[name]; ctl != nil {
			c.controllers.activate(ctl)
		}
	}
	for i := range reports.Reports {
		report := &reports.Reports[i]
		if l := w.Lease(report.Token); l != nil {
			c.conclude(l, report)
		} else if ctl := c.controllers.byName[report.Controller]; ctl != nil && !report.Routing() {
			c.noteWrites(ctl, report)
		}
	}
	return true
}

// conclude is the one way in which a lease ends.
func (c *Core) conclude(l *leases.Lease, report *protocol.Report) {
	c.leases.End(l)
	report.Lease = l.Lease
	ctl := c.controllers.byName[l.Controller]
	if ctl == nil {
		return // A routing task has outlived its forgotten controller.
	}
	c.controllers.activate(ctl)
	if !l.Routing() {
		c.concludeRun(ctl, l, report)
		return
	}
	c.fences.Floors(ctl.name).RaiseAll(report.Floors)
	resync := ctl.sources.Routed(report, ctl.queue, c.now)
	if resync {
		c.resync(ctl, historyFallsShort, "")
	}
}

func (c *Core) concludeRun(ctl *controller, l *leases.Lease, report *protocol.Report) {
	c.unblock(l)
	c.noteWrites(ctl, report)
	c.learn(ctl, report.Finalizers)
	newest := ctl.sources.Newest()
	if report.Outcome == protocol.Returned || newest == nil {
		ctl.queue.Return(l.Key, c.now)
		return
	}
	policy := queue.Policy{MinBackoff: newest.MinBackoff, MaxBackoff: newest.MaxBackoff, NoTimer: report.After > 0 && !ctl.sources.MayWant(l.Key)}
	counted := ctl.queue.Finish(report, policy, c.now)
	if !counted {
		return
	}
	missedEvents := ctl.sources.Follow(l.Key, report.Interests, l.EventsSeen)
	if missedEvents {
		ctl.queue.WakeUnlessRetrying(l.Key, c.now)
	}
}

// unblock puts the keys that waited for a lease back in line, whether or not their controllers are still rivals.
func (c *Core) unblock(l *leases.Lease) {
	for _, name := range c.blockedBy[l.Token] {
		if ctl := c.controllers.byName[name]; ctl != nil {
			ctl.queue.Unblock(l.Key)
			c.controllers.activate(ctl)
		}
	}
	delete(c.blockedBy, l.Token)
}
