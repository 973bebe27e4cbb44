package core

import (
	"cmp"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/crdbus/crdbus/internal/protocol"
)

// feed is the events of one watch.
type feed struct {
	watch    protocol.WatchID
	sequence uint64
	// lastEvent is the core's count of events when this feed last had one.
	lastEvent uint64
	routes    []*route
	follows   []*follow
}

// feedAt starts a feed at a sequence, unless it is known. What came before is covered by the
// resync that binding to it causes.
func (c *Core) feedAt(watch protocol.WatchID, sequence uint64) *feed {
	f := c.feeds[watch]
	if f == nil {
		f = &feed{watch: watch, sequence: sequence}
		c.feeds[watch] = f
	}
	return f
}

// feedOf is nil unless the watcher serves the kind.
func (c *Core) feedOf(kind protocol.Kind) *feed {
	if kind.Watch == 0 || !kind.State.Usable() {
		return nil
	}
	return c.feedAt(protocol.WatchID{Epoch: c.catalog.Position().Epoch, Count: kind.Watch}, 0)
}

// NeedsCatalog reports whether the whole catalog should be fetched and passed to Catalog.
func (c *Core) NeedsCatalog() bool { return c.catalog.Behind() }

// Catalog takes every kind record.
func (c *Core) Catalog(catalog protocol.Catalog) {
	if !c.catalog.Replace(catalog) {
		return
	}
	for number, sequence := range catalog.Sequences {
		c.feedAt(protocol.WatchID{Epoch: catalog.Catalog.Epoch, Count: number}, sequence)
	}
	c.watcherHeardAt = c.now
	c.refreshAll("")
}

// KindChanged takes one kind record.
func (c *Core) KindChanged(event protocol.KindEvent) {
	if c.catalog.Apply(event) {
		c.refreshAll(event.Trace)
	}
}

// Pulse takes the watcher's heartbeat, in order with its events.
func (c *Core) Pulse(pulse protocol.Pulse) {
	epoch := pulse.Catalog.Epoch
	if epoch < c.catalog.Position().Epoch {
		return
	}
	c.watcherHeardAt = c.now
	c.catalog.Hear(pulse.Catalog)
	if pulse.Demand.Compare(c.demand.ID) < 0 && c.demand.ID.Count > 0 {
		c.sendDemand()
	}
	for _, number := range slices.Sorted(maps.Keys(pulse.Sequences)) {
		sequence := pulse.Sequences[number]
		if f := c.feedAt(protocol.WatchID{Epoch: epoch, Count: number}, sequence); sequence > f.sequence {
			f.sequence = sequence
			c.gap(f)
		}
	}
	maps.DeleteFunc(c.feeds, func(watch protocol.WatchID, f *feed) bool {
		_, live := pulse.Sequences[watch.Count]
		return len(f.routes)+len(f.follows) == 0 && (watch.Epoch != epoch || !live)
	})
}

// Event takes a change to an object.
func (c *Core) Event(event protocol.Event) {
	f := c.feedAt(event.WatchID(), event.Sequence-1)
	if event.Sequence <= f.sequence {
		return
	}
	missed := event.Sequence != f.sequence+1
	c.eventsSeen++
	f.sequence, f.lastEvent = event.Sequence, c.eventsSeen
	if missed {
		c.gap(f)
	}
	for _, r := range f.routes {
		if r.Routed {
			c.activate(r.variant.ctl)
			continue
		}
		if r.overtaken != nil {
			r.overtaken[event.Object.Key] = struct{}{}
		}
		c.observe(r, &event.Object, event.Old, protocol.Wake{Gone: event.Type == protocol.Deleted, Trace: event.Trace})
	}
	for _, follow := range f.follows {
		c.wakeInterested(follow, &event.Object, event.Trace)
		if event.Old != nil {
			c.wakeInterested(follow, event.Old, event.Trace)
		}
	}
}

func (c *Core) gap(f *feed) {
	c.eventsSeen++
	f.lastEvent = c.eventsSeen
	for _, r := range f.routes {
		if r.wakes() {
			c.resync(r.variant.ctl, "")
		}
	}
	for _, follow := range f.follows {
		c.wakeFollowers(follow, "")
	}
}

func (c *Core) updateDemand() {
	c.demandStale = false
	paths := map[protocol.Ref][]string{}
	want := func(ref protocol.Ref, more ...string) { paths[ref] = append(paths[ref], more...) }
	for _, ctl := range c.ordered {
		for _, v := range ctl.variants {
			for _, source := range v.Sources {
				want(source.Ref)
			}
			if v.Claim != nil {
				want(v.Sources[0].Ref, v.Claim.Path)
			}
		}
		for ref := range ctl.follows {
			want(ref)
		}
	}
	wants := make([]protocol.Want, 0, len(paths))
	for _, ref := range slices.SortedFunc(maps.Keys(paths), compareRefs) {
		wants = append(wants, protocol.Want{Ref: ref, Paths: slices.Compact(slices.Sorted(slices.Values(paths[ref])))})
	}
	if !reflect.DeepEqual(wants, c.demand.Wants) {
		c.demand.ID.Count++
		c.demand.Wants = wants
		c.sendDemand()
	}
}

func (c *Core) sendDemand() {
	demand := c.demand
	demand.Fence = c.fence
	c.actions.Demand = &demand
}

func compareRefs(a, b protocol.Ref) int {
	return cmp.Or(strings.Compare(a.Group, b.Group), strings.Compare(a.Kind, b.Kind),
		strings.Compare(a.Resource, b.Resource), strings.Compare(a.Version, b.Version))
}
