package watcher

import (
	"slices"
	"sync"

	"github.com/crdbus/crdbus/internal/kinds"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/watcher/internal/watches"
)

// publisher is what the other roles see of the catalog. It keeps the records on a standby too, and
// publishes them during a term. It never waits for a store, so neither does a pulse or a new term.
type publisher struct {
	feed    protocol.Feed
	watches *watches.Set
	// losses rises whenever messages may have been lost.
	losses func() uint64

	// mu keeps a pulse from falling between a change and its events, so that each pulse describes
	// exactly what was published before it.
	mu      sync.Mutex
	records kinds.Catalog
	demand  protocol.DemandID
	// epoch is zero between terms.
	epoch uint64
	// confirmed is false from the start of a term until the records are known not to lag behind the
	// last leader's.
	confirmed bool
}

func newPublisher(feed protocol.Feed, watched *watches.Set, losses func() uint64) *publisher {
	return &publisher{feed: feed, watches: watched, losses: losses, records: kinds.Empty()}
}

// beginTerm publishes objects' events from now on, and makes the catalog provisional.
func (p *publisher) beginTerm(epoch uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.epoch = epoch
	p.confirmed = false
	p.watches.SetEpoch(epoch)
}

func (p *publisher) endTerm() { p.beginTerm(0) }

// confirm publishes kinds' events from now on.
func (p *publisher) confirm() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.confirmed = true
}

// change calls startWatches and takes the catalog's events, with no pulse in between. It reports
// whether it published the events.
func (p *publisher) change(startWatches func(), events []protocol.KindEvent, demand protocol.DemandID) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	startWatches()
	p.demand = demand
	for _, event := range events {
		if event.Revision != 0 {
			p.records.Apply(event)
			event.Revision = p.revision().Count
		}
		if p.confirmed {
			event.Epoch = p.epoch
			if event.Removed {
				event.LastWatch, event.LastSequence = p.watches.EndOf(event.Kind)
			}
			p.feed.PublishKind(event)
		}
	}
	// A pulse makes the other roles fetch a provisional catalog, and gives a watch's first position.
	isNews := func(event protocol.KindEvent) bool { return !p.confirmed || event.Watch != 0 }
	if p.epoch != 0 && slices.ContainsFunc(events, isNews) {
		p.feed.PublishPulse(p.pulse())
	}
	return p.confirmed
}

// repeat gives send the events that change nothing, under the term's epoch.
func (p *publisher) repeat(events []protocol.KindEvent, send func(protocol.Feed, protocol.KindEvent)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, event := range events {
		event.Epoch = p.epoch
		send(p.feed, event)
	}
}

func (p *publisher) publishPulse() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.feed.PublishPulse(p.pulse())
}

// Catalog implements protocol.CatalogServer.
func (p *publisher) Catalog() protocol.Catalog {
	p.mu.Lock()
	defer p.mu.Unlock()
	return protocol.Catalog{Pulse: p.pulse(), Kinds: p.records.All(), Removed: p.watches.Removed(), Provisional: !p.confirmed}
}

// The functions below need the lock.

func (p *publisher) pulse() protocol.Pulse {
	pulse := p.watches.Progress()
	pulse.Catalog, pulse.Demand, pulse.Reconnects = p.revision(), p.demand, p.losses()
	return pulse
}

// revision counts the confirmation as a change with no event, so that every copy is fetched again.
func (p *publisher) revision() protocol.CatalogRevision {
	revision := protocol.CatalogRevision{Epoch: p.epoch, Count: p.records.Revision().Count}
	if p.confirmed {
		revision.Count++
	}
	return revision
}
