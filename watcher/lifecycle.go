package watcher

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/telemetry"
	"github.com/crdbus/crdbus/watcher/internal/catalog"
	"github.com/crdbus/crdbus/watcher/internal/watches"
)

type lifecycleOptions struct {
	publisher *publisher
	watches   *watches.Set
	// rediscover asks for a round of discovery before the next is due.
	rediscover notify.Signal
	log        *slog.Logger
}

// lifecycle gives the catalog its inputs one at a time, and does what the catalog asks: it starts
// and stops watches, and gives kind records to the publisher.
type lifecycle struct {
	opts     lifecycleOptions
	throttle telemetry.Throttle
	// listing repeats the catalog's Listing, for callers that must not wait for the lock.
	listing atomic.Pointer[[]string]

	// mu is held from an input until its actions are done, which may mean waiting for a busy
	// store. Requests and pulses never take it.
	mu      sync.Mutex
	catalog *catalog.Catalog
}

func newLifecycle(opts lifecycleOptions) *lifecycle {
	l := &lifecycle{opts: opts, catalog: catalog.New()}
	l.listing.Store(new([]string))
	return l
}

// change gives the catalog one input, and carries out the actions that follow. It does nothing once
// ctx has ended, because a request that was cancelled says nothing about the cluster.
func (l *lifecycle) change(ctx context.Context, input func(c *catalog.Catalog, now time.Time) catalog.Actions) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if ctx.Err() != nil {
		return
	}
	now := time.Now()
	actions := input(l.catalog, now)
	for _, stop := range actions.Stop {
		l.opts.watches.Stop(stop.Watch, stop.KindGone)
	}
	for _, set := range actions.SetPaths {
		l.opts.watches.SetPaths(set.Watch, set.Paths)
	}
	for _, watch := range actions.SchemaChanged {
		l.opts.watches.SchemaChanged(watch)
	}

	l.listing.Store(new(l.catalog.Listing(now)))
	startWatches := func() {
		for _, start := range actions.Start {
			l.startWatch(ctx, start)
		}
	}
	if published := l.opts.publisher.change(startWatches, actions.Events, l.catalog.Demand()); published {
		for _, event := range actions.Events {
			l.log(event)
		}
	}
}

func (l *lifecycle) startWatch(ctx context.Context, start catalog.Start) {
	kind := start.Kind.KindID
	l.opts.watches.Start(ctx, watches.Spec{
		Number: start.Watch, Kind: start.Kind, Paths: start.Paths, AnnounceFirstList: start.JustInstalled, Since: start.Since,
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

func (l *lifecycle) log(event protocol.KindEvent) {
	if l.catalog.WantsGroup(event.Group) && l.throttle.Allow(fmt.Sprint(event.KindID, event.State)) {
		l.opts.log.Info("kind changed", "resource", event.GroupResource().String(), "version", event.Version,
			"state", event.State, "watched", event.Watch != 0, "message", event.Message)
	}
}

// tick stops the watches that nobody has wanted for a while.
func (l *lifecycle) tick(ctx context.Context) { l.change(ctx, (*catalog.Catalog).Tick) }

// setDemand starts and stops watches. Those that it starts end with ctx at the latest.
func (l *lifecycle) setDemand(ctx context.Context, demand protocol.Demand) {
	l.opts.watches.HearFence(demand.Fence)
	l.change(ctx, func(c *catalog.Catalog, now time.Time) catalog.Actions { return c.SetDemand(demand, now) })
}

// confirm ends the time for which a term's catalog is provisional. The feed has been told nothing of
// kinds until now, so it gets the record of each that has a CRD or is missing.
func (l *lifecycle) confirm() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.opts.publisher.confirm()
	custom := slices.DeleteFunc(l.catalog.Records(), func(kind protocol.Kind) bool { return kind.UID == "" })
	l.repeat(custom, protocol.Feed.RepeatKind)
	// A kind that was wanted before the CRDs had been listed has had no event, and so no line in the log.
	for _, kind := range l.catalog.Missing() {
		l.log(l.catalog.Event(kind))
	}
}

// storeAll stores the record of every kind that exists or is wanted.
func (l *lifecycle) storeAll() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.repeat(l.catalog.Records(), protocol.Feed.StoreKind)
}

// repeat sends some records, and those of the missing kinds. It needs the lock.
func (l *lifecycle) repeat(records []protocol.Kind, send func(protocol.Feed, protocol.KindEvent)) {
	var events []protocol.KindEvent
	for _, kind := range append(records, l.catalog.Missing()...) {
		events = append(events, l.catalog.Event(kind))
	}
	l.opts.publisher.repeat(events, send)
}
