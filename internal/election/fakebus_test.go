package election

import (
	"context"
	"slices"
	"sync"

	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
)

// network is a NATS cluster that can be split into numbered sides, for tests on a fake clock.
type network struct {
	mu    sync.Mutex
	ports []*port
	// workers gives each worker's side.
	workers map[string]int
}

// wiring is the state of one candidate's connection.
type wiring struct {
	side int
	// down is a closed connection. A silent one is open, and passes nothing. A refused one lacks permissions.
	down, silent, refused bool
}

// port is one candidate's connection. The network's lock guards it.
type port struct {
	network  *network
	identity string
	changed  notify.Broadcast

	wiring     wiring
	reconnects uint64
	// hear is nil unless the candidate is serving.
	hear func(protocol.Announcement)
}

func (n *network) connect(identity string, w wiring) *port {
	n.mu.Lock()
	defer n.mu.Unlock()
	p := &port{network: n, identity: identity, wiring: w}
	n.ports = append(n.ports, p)
	return p
}

func (n *network) placeWorkers(sides map[string]int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.workers = sides
}

func (p *port) rewire(w wiring) {
	defer p.changed.Notify()
	p.network.mu.Lock()
	defer p.network.mu.Unlock()
	if p.wiring.down && !w.down {
		p.reconnects++
	}
	p.wiring = w
}

func (p *port) getWiring() wiring {
	p.network.mu.Lock()
	defer p.network.mu.Unlock()
	return p.wiring
}

func (p *port) works() bool { return p.wiring == wiring{side: p.wiring.side} }

// workers lists those that the candidate can reach.
func (p *port) workers() (reached []string) {
	p.network.mu.Lock()
	defer p.network.mu.Unlock()
	for worker, side := range p.network.workers {
		if p.works() && side == p.wiring.side {
			reached = append(reached, worker)
		}
	}
	return reached
}

func (p *port) Serve(ctx context.Context, hear func(protocol.Announcement)) {
	p.setHear(hear)
	<-ctx.Done()
	p.setHear(nil)
}

func (p *port) setHear(hear func(protocol.Announcement)) {
	p.network.mu.Lock()
	defer p.network.mu.Unlock()
	p.hear = hear
}

func (p *port) Announce(announcement protocol.Announcement) {
	p.network.mu.Lock()
	defer p.network.mu.Unlock()
	for _, other := range p.network.ports {
		if p.works() && other.works() && other.wiring.side == p.wiring.side && other.hear != nil {
			other.hear(announcement)
		}
	}
}

func (p *port) Echo(context.Context) error {
	switch w := p.getWiring(); {
	case w.down || w.silent:
		return protocol.ErrBusDown
	case w.refused:
		return protocol.ErrProbesRefused
	}
	return nil
}

func (p *port) Probe(ctx context.Context, identity string) (protocol.Presence, error) {
	if err := p.Echo(ctx); err != nil {
		return protocol.Silent, err
	}
	p.network.mu.Lock()
	defer p.network.mu.Unlock()
	other := p.network.ports[slices.IndexFunc(p.network.ports, func(other *port) bool { return other.identity == identity })]
	switch {
	case other.hear == nil || other.wiring.down || other.wiring.refused || other.wiring.side != p.wiring.side:
		return protocol.Disconnected, nil
	case other.wiring.silent:
		return protocol.Silent, nil
	}
	return protocol.Answered, nil
}

func (p *port) ReachesWork(_ context.Context, tally protocol.Tally) bool {
	for _, worker := range p.workers() {
		tally.Count(worker)
	}
	return tally.Enough()
}

func (p *port) Connected() bool          { return !p.getWiring().down }
func (p *port) Changed() <-chan struct{} { return p.changed.Next() }

func (p *port) Reconnects() uint64 {
	p.network.mu.Lock()
	defer p.network.mu.Unlock()
	return p.reconnects
}
