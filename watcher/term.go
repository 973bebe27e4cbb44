package watcher

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/election"
	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/retry"
	"github.com/crdbus/crdbus/watcher/internal/watches"
)

const (
	// firstStreamPatience is how long the first leader's events wait for their stream to be created.
	firstStreamPatience = time.Second
	// laterStreamPatience is the same for every later leader. It is short because the stream nearly
	// always exists by then, and edits are waiting to be reconciled.
	laterStreamPatience = 150 * time.Millisecond
	// tidyInterval is how often unwanted watches are stopped, and aged history is dropped.
	tidyInterval = 500 * time.Millisecond
)

// Lead is one term of Run, for a caller that holds the election itself and then calls Close.
func (w *Watcher) Lead(ctx context.Context, term *election.Term) error {
	conn, log := w.role.Conn, w.role.Log
	feed := conn.WatcherFeed(term.Valid)
	objects := watches.New(watches.Options{
		Epoch: term.Epoch, MaxKindBytes: w.maxKindBytes, Source: w.api.Source, Publisher: feed.ObjectPublisher,
	})
	rediscover := notify.NewSignal()
	kinds := newLifecycle(lifecycleOptions{
		epoch: term.Epoch, feed: feed, watches: objects, reconnects: conn.Reconnects, rediscover: rediscover, log: log,
	})

	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	defer objects.Wait() // This comes last, because the other goroutines can start watches.
	defer running.Wait()
	defer cancel()

	crdsTried, discovered := notify.NewSignal(), notify.NewSignal()
	eventsFound, kindsFound := notify.NewSignal(), notify.NewSignal()
	running.Go(func() { followCRDs(ctx, w.api.CRDSource(), w.maxKindBytes, kinds, log, crdsTried) })
	running.Go(func() { followDiscovery(ctx, w.api, kinds, log, rediscover, discovered) })
	running.Go(func() { conn.KeepStream(ctx, bus.StreamEvents, w.replicas, eventsFound.Send) })
	running.Go(func() { conn.KeepStream(ctx, bus.StreamKinds, w.replicas, kindsFound.Send) })

	awaitEventStream(ctx, term, eventsFound)
	// A catalog that lacked either source would show existing kinds as Absent.
	if !crdsTried.Await(ctx) || !discovered.Await(ctx) {
		return nil
	}
	stopServing, err := conn.ServeWatcher(ctx, term.Valid, kinds, objects)
	if err != nil {
		return err
	}
	defer stopServing()
	stopObserving, err := observe(objects)
	if err != nil {
		return err
	}
	defer stopObserving()

	kinds.beginPublishing()
	running.Go(func() { keepKindsStored(ctx, conn, kinds, log, kindsFound) })
	running.Go(func() {
		for retry.Sleep(ctx, tidyInterval) {
			kinds.tick(ctx)
			objects.Tidy()
		}
	})
	sendPulses(ctx, conn, kinds)
	return nil
}

// awaitEventStream gives JetStream a moment, so that the first events are stored. Work does not
// depend on the stream, so the term goes on without it.
func awaitEventStream(ctx context.Context, term *election.Term, found notify.Signal) {
	patience := laterStreamPatience
	if term.Previous == 0 {
		patience = firstStreamPatience
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	found.Await(ctx)
}

// keepKindsStored rewrites the stream of kind records when the term first finds it, and whenever
// it has been replaced.
func keepKindsStored(ctx context.Context, conn *bus.Conn, kinds *lifecycle, log *slog.Logger, found notify.Signal) {
	for found.Await(ctx) {
		err := conn.RewriteKinds(ctx, kinds.storeAll)
		if err != nil && ctx.Err() == nil {
			log.Warn("outdated kind records stay in their stream", "error", err)
		}
	}
}

// sendPulses pulses until ctx ends. It also does so right after a reconnect, so that the other
// roles learn at once that they may have missed something.
func sendPulses(ctx context.Context, conn *bus.Conn, kinds *lifecycle) {
	ticker := time.NewTicker(protocol.PulseInterval)
	defer ticker.Stop()
	for {
		busChanged := conn.Changed()
		kinds.publishPulse()
		select {
		case <-ticker.C:
		case <-busChanged:
		case <-ctx.Done():
			return
		}
	}
}
