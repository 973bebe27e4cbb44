package core

import (
	"github.com/crdbus/crdbus/internal/protocol"
)

// NeedsCatalog reports whether the whole catalog should be fetched and passed to Catalog.
func (c *Core) NeedsCatalog() bool { return c.catalog.Behind() }

// Catalog takes every kind record.
func (c *Core) Catalog(catalog protocol.Catalog) {
	newer := c.catalog.Replace(catalog)
	if !newer {
		return
	}
	c.feeds.Start(catalog.Pulse)
	c.watcherHeardAt = c.now
	c.refreshAll("")
}

// KindChanged takes one kind record.
func (c *Core) KindChanged(event protocol.KindEvent) {
	applied := c.catalog.Apply(event)
	if applied {
		c.refreshAll(event.Trace)
	}
}

// Pulse takes the watcher's sign of life, in order with its events.
func (c *Core) Pulse(pulse protocol.Pulse) {
	if pulse.Catalog.Epoch < c.catalog.Position().Epoch {
		return
	}
	c.watcherHeardAt = c.now
	c.catalog.Hear(pulse.Catalog)
	if c.demand.ID.Count > 0 && pulse.Demand.Compare(c.demand.ID) < 0 {
		c.sendDemand()
	}
	for _, watch := range c.feeds.Pulse(pulse) {
		c.gap(watch)
	}
}

// Event takes a change to an object.
func (c *Core) Event(event protocol.Event) {
	isNew, gap := c.feeds.Event(&event)
	if !isNew {
		return
	}
	if gap {
		c.gap(event.WatchID())
	}
	for _, name := range c.feeds.Listeners(event.WatchID()) {
		ctl := c.controllers.byName[name]
		c.noteEvent(ctl, &event)
		ctl.sources.Event(&event, ctl.queue, c.now)
		c.controllers.activate(ctl)
	}
}

func (c *Core) gap(watch protocol.WatchID) {
	for _, name := range c.feeds.Listeners(watch) {
		ctl := c.controllers.byName[name]
		resync := ctl.sources.Gap(watch, ctl.queue, c.now)
		if resync {
			c.resync(ctl, "")
		}
		c.controllers.activate(ctl)
	}
}

// Scanned takes the page that a Scan asked for. One that could not be had is passed as refused.
func (c *Core) Scanned(id uint64, page protocol.KeysPage) {
	ctl := c.controllers.byName[c.outbox.pages[id]]
	delete(c.outbox.pages, id)
	if ctl != nil {
		ctl.sources.Scanned(id, page, ctl.queue, c.now)
		c.controllers.activate(ctl)
	}
}

func (c *Core) updateDemand() {
	wants, changed := c.feeds.Wants(c.controllers.allSources)
	if changed {
		c.demand.ID.Count++
		c.demand.Wants = wants
		c.sendDemand()
	}
}

// sendDemand includes the latest fence, which any list that the watcher starts afterwards has passed.
func (c *Core) sendDemand() {
	demand := c.demand
	demand.Fence = c.fences.Issued()
	c.outbox.actions.Demand = &demand
}
