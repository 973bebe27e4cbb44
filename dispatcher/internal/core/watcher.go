package core

import (
	"github.com/crdbus/crdbus/dispatcher/internal/sources"
	"github.com/crdbus/crdbus/internal/protocol"
)

// NeedsCatalog reports whether the whole catalog should be fetched and passed to Catalog.
func (c *Core) NeedsCatalog() bool { return c.catalog.Behind() }

// Catalog takes every kind record.
func (c *Core) Catalog(catalog protocol.Catalog) {
	before := c.catalog.All()
	newer := c.catalog.Replace(catalog)
	if !newer {
		return
	}
	c.feeds.Start(&catalog)
	c.watcherHeardAt = c.now
	c.refreshAll("")
	for _, kind := range before {
		c.noteIfGone(kind)
	}
}

// KindChanged takes one kind record.
func (c *Core) KindChanged(event protocol.KindEvent) {
	applied := c.catalog.Apply(event)
	if applied {
		c.feeds.KindChanged(event)
		c.refreshAll(event.Trace)
		c.noteIfGone(event.Kind)
	}
}

// noteIfGone tells the keys that follow a kind's CRD if the catalog no longer has the kind.
func (c *Core) noteIfGone(kind protocol.Kind) {
	if kind.Resource == "" || c.catalog.Lookup(kind.Ref()).State != protocol.Absent {
		return
	}
	c.feeds.CRDGone()
	for _, ctl := range c.controllers.ordered {
		ctl.sources.CRDGone(kind.GroupResource().String(), ctl.queue, c.now)
	}
}

// Pulse takes the watcher's sign of life, in order with its events.
func (c *Core) Pulse(pulse protocol.Pulse) {
	if pulse.Catalog.Epoch < c.catalog.Revision().Epoch {
		return
	}
	c.watcherHeardAt = c.now
	c.catalog.Hear(pulse.Catalog)
	if c.demand.ID.Count > 0 && pulse.Demand.Compare(c.demand.ID) < 0 {
		c.sendDemand()
	}
	c.feeds.Pulse(pulse)
	for _, ctl := range c.controllers.ordered {
		ctl.sources.Pulse(&pulse)
		c.controllers.activate(ctl)
	}
}

// Event takes a change to an object.
func (c *Core) Event(event protocol.Event) {
	isNew := c.feeds.Event(&event)
	if !isNew {
		return
	}
	for _, name := range c.feeds.Listeners(event.WatchID()) {
		ctl := c.controllers.byName[name]
		c.noteEvent(ctl, &event)
		ctl.sources.Event(&event, ctl.queue, c.now)
		c.controllers.activate(ctl)
	}
}

// Scanned takes the page that a Scan asked for. One that could not be had is passed as refused.
func (c *Core) Scanned(id uint64, page protocol.KeysPage) {
	ctl := c.controllers.byName[c.outbox.answered(id)]
	if ctl == nil {
		return
	}
	if kind, used := ctl.sources.Scanned(id, page, ctl.queue, c.now); used {
		var newest uint64
		for i := range page.Objects {
			newest = max(newest, page.Objects[i].Version())
		}
		c.fences.Floors(ctl.name).Raise(kind.GroupResource(), newest)
	}
	c.controllers.activate(ctl)
}

// Replayed takes the page that a Replay asked for, or nil if it could not be had.
func (c *Core) Replayed(id uint64, page *protocol.History) {
	ctl := c.controllers.byName[c.outbox.answered(id)]
	if ctl == nil {
		return
	}
	if page != nil {
		for i := range page.Events {
			c.noteEvent(ctl, &page.Events[i])
		}
	}
	resync := ctl.sources.Replayed(id, page, ctl.queue, c.now)
	if resync {
		c.resync(ctl, historyFallsShort, "")
	}
	c.controllers.activate(ctl)
}

func (q requester) AskForHistory(request protocol.HistoryRequest) uint64 {
	return q.core.outbox.askForHistory(q.ctl.name, request)
}

// replayProblems says why changes wait although the controller's kinds are served.
func (c *Core) replayProblems(ctl *controller) (problems []protocol.Problem) {
	for _, kind := range ctl.sources.Replaying(c.now) {
		resource := kind.GroupResource().String()
		problems = append(problems, protocol.Problem{
			Reason: "Replaying", Resource: resource,
			Message: "changes to " + resource + " were missed, and later ones wait until the watcher has given those from its history",
		})
	}
	if c.loading.holdsScans && c.now.Sub(c.takeover.started) > settleTime {
		problems = append(problems, protocol.Problem{
			Reason:  "AwaitingStore",
			Message: "a new dispatcher is waiting for JetStream to tell it what the last one had left to do; if that fails, it resyncs",
		})
	}
	return problems
}

// updateDemand waits for the checkpoints, because a watch that starts without their positions has no
// history from them.
func (c *Core) updateDemand() {
	if c.takeover.awaitingHeld(c.now) {
		return
	}
	wants, changed := c.feeds.Wants(c.controllers.allSources)
	partial := c.loading.holdsScans || !c.takeover.allHeard
	changed = c.undeclared.takeChanged() || changed || partial != c.demand.Partial || c.demand.ID.Count == 0
	if changed {
		c.demand.ID.Count++
		c.demand.Wants, c.demand.Partial = c.undeclared.addTo(wants), partial
	}
	if changed || c.now.Sub(c.demandSentAt) >= protocol.DemandInterval {
		c.sendDemand()
	}
}

// sendDemand includes the latest fence, which any list that the watcher starts afterwards has passed.
func (c *Core) sendDemand() {
	demand := c.demand
	demand.Fence, demand.Wants = c.fences.Issued(), sources.WithPositions(demand.Wants, c.controllers.allSources, c.controllers.storedCheckpoints)
	c.outbox.actions.Demand, c.demandSentAt = &demand, c.now
}
