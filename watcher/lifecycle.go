package watcher

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/telemetry"
	"github.com/crdbus/crdbus/watcher/internal/catalog"
	"github.com/crdbus/crdbus/watcher/internal/watches"
)

type lifecycleOptions struct {
	epoch   uint64
	feed    protocol.Feed
	watches *watches.Set
	// reconnects counts the times that the connection to the bus has been made again.
	reconnects func() uint64
	// rediscover asks for a round of discovery before the next is due.
	rediscover notify.Signal
	log        *slog.Logger
}

// lifecycle gives the catalog its inputs one at a time, and does what the catalog asks: it starts
// and stops watches, and publishes kind records.
type lifecycle struct {
	opts     lifecycleOptions
	throttle telemetry.Throttle

	// mu is held from an input until its actions are done, which may mean waiting for a busy
	// store. Reads and pulses never take it.
	mu      sync.Mutex
	catalog *catalog.Catalog
	// publishing is false while the catalog is first being filled.
	publishing bool

	// pulseMu keeps a pulse from falling between a change and its events, so that each pulse
	// describes exactly what was published before it. It is taken after mu.
	pulseMu  sync.Mutex
	position protocol.Position
	demand   protocol.DemandID
}

func newLifecycle(opts lifecycleOptions) *lifecycle {
	records := catalog.New(opts.epoch)
	return &lifecycle{opts: opts, catalog: records, position: records.Position()}
}

// change gives the catalog one input, and carries out the actions that follow. It does nothing once
// ctx has ended, because a request that was cancelled says nothing about the cluster.
func (l *lifecycle) change(ctx context.Context, input func(c *catalog.Catalog, now time.Time) catalog.Actions) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if ctx.Err() != nil {
		return
	}
	actions := input(l.catalog, time.Now())
	for _, stop := range actions.Stop {
		l.opts.watches.Stop(stop.Watch, stop.KindGone)
	}
	for _, set := range actions.SetPaths {
		l.opts.watches.SetPaths(set.Watch, set.Paths)
	}
	for _, watch := range actions.SchemaChanged {
		l.opts.watches.SchemaChanged(watch)
	}

	l.pulseMu.Lock()
	defer l.pulseMu.Unlock()
	for _, start := range actions.Start {
		l.startWatch(ctx, start)
	}
	for _, event := range actions.Events {
		l.publish(event)
	}
	l.position = l.catalog.Position()
	l.demand = l.catalog.Demand()
}

func (l *lifecycle) startWatch(ctx context.Context, start catalog.Start) {
	kind := start.Kind.KindID
	l.opts.watches.Start(ctx, watches.Spec{
		Number: start.Watch, Kind: kind, UID: start.Kind.UID, Paths: start.Paths, AnnounceFirstList: start.JustInstalled,
		Report: func(condition protocol.Condition) {
			if condition.Reason == protocol.ReasonNotEstablished {
				// The API server answers 404. If the kind has no CRD, only discovery can show that it is gone.
				l.opts.rediscover.Send()
			}
			l.change(ctx, func(c *catalog.Catalog, now time.Time) catalog.Actions {
				return c.ReportWatch(kind, start.Watch, condition, now)
			})
		},
	})
}

func (l *lifecycle) publish(event protocol.KindEvent) {
	if !l.publishing {
		return
	}
	l.opts.feed.PublishKind(event)
	if l.catalog.WantsGroup(event.Group) && l.throttle.Allow(fmt.Sprint(event.KindID, event.State)) {
		l.opts.log.Info("kind changed", "resource", event.GroupResource().String(), "version", event.Version,
			"state", event.State, "watched", event.Watch != 0, "message", event.Message)
	}
}

// tick stops the watches that nobody has wanted for a while.
func (l *lifecycle) tick(ctx context.Context) { l.change(ctx, (*catalog.Catalog).Tick) }

// beginPublishing tells the feed of every CRD's kinds, and lets later changes through.
func (l *lifecycle) beginPublishing() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.publishing = true
	for _, kind := range l.catalog.Records() {
		if kind.UID != "" {
			l.opts.feed.RepeatKind(l.catalog.Event(kind))
		}
	}
}

// storeAll stores the record of every kind that exists or is wanted.
func (l *lifecycle) storeAll() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, kind := range append(l.catalog.Records(), l.catalog.Missing()...) {
		l.opts.feed.StoreKind(l.catalog.Event(kind))
	}
}

func (l *lifecycle) publishPulse() {
	l.pulseMu.Lock()
	defer l.pulseMu.Unlock()
	l.opts.feed.PublishPulse(l.pulse())
}

// pulse needs either lock, since position and demand change only under both.
func (l *lifecycle) pulse() protocol.Pulse {
	return protocol.Pulse{Catalog: l.position, Demand: l.demand, Reconnects: l.opts.reconnects(), Sequences: l.opts.watches.Sequences()}
}

// Catalog implements protocol.CatalogServer.
func (l *lifecycle) Catalog() protocol.Catalog {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.publishing {
		return protocol.Catalog{}
	}
	return protocol.Catalog{Pulse: l.pulse(), Kinds: l.catalog.Records()}
}

// SetDemand implements protocol.CatalogServer. A demand that comes before the first pulse may be
// ignored, which that pulse then shows to the dispatcher.
func (l *lifecycle) SetDemand(ctx context.Context, demand protocol.Demand) {
	l.opts.watches.HearFence(demand.Fence)
	l.change(ctx, func(c *catalog.Catalog, now time.Time) catalog.Actions {
		if !l.publishing {
			return catalog.Actions{}
		}
		return c.SetDemand(demand, now)
	})
}
