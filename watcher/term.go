package watcher

import (
	"context"
	"sync"
	"time"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/election"
	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
)

// streamPatience is how long the very first leader's events wait for their stream to be created.
const streamPatience = time.Second

// lead publishes and answers under a term's epoch, until ctx ends.
func (r *replica) lead(ctx context.Context, term *election.Term) error {
	began := time.Now()
	defer r.term.Store(nil)
	defer r.publisher.endTerm()
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	defer running.Wait()
	defer cancel()

	eventsFound, kindsOutdated := notify.NewSignal(), notify.NewSignal()
	running.Go(func() { r.conn.KeepStream(ctx, bus.StreamEvents, r.streamReplicas, eventsFound.Send) })
	running.Go(func() { r.conn.KeepStream(ctx, bus.StreamKinds, r.streamReplicas, kindsOutdated.Send) })
	first := term.Previous == 0
	if first {
		awaitEventStream(ctx, eventsFound)
	}
	select {
	case <-r.filled:
	case <-ctx.Done():
		return nil
	}

	r.term.Store(term)
	r.publisher.beginTerm(term.Epoch)
	if first {
		r.kinds.confirm() // There is no earlier leader to lag behind.
	}
	stopServing, err := r.conn.ServeWatcher(ctx, term.Epoch, r.maySend, r.publisher, r.objects)
	if err != nil {
		return err
	}
	defer stopServing()
	stopShortcut := r.conn.ServeShortcut(term.Epoch, r.maySend, r.objects)
	defer stopShortcut()
	running.Go(func() { sendPulses(ctx, r.conn, r.publisher) })

	if !first && !r.confirmCatalog(ctx, began, eventsFound) {
		return nil
	}
	return r.keepKindsStored(ctx, term, kindsOutdated)
}

// confirmCatalog waits until the catalog is as new as the cluster was when the term began, and so no
// older than the last leader's. It reports false if ctx ended first. Work goes on meanwhile.
func (r *replica) confirmCatalog(ctx context.Context, began time.Time, eventsFound notify.Signal) bool {
	r.discovery.sooner.Send()
	if !r.crds.catchUp(ctx) || !r.discovery.await(ctx, began) {
		return false
	}
	awaitEventStream(ctx, eventsFound)
	r.kinds.confirm()
	r.publisher.publishPulse()
	return true
}

// awaitEventStream gives JetStream a moment, so that the first events are stored. Work does not
// depend on the stream, so the term goes on without it.
func awaitEventStream(ctx context.Context, found notify.Signal) {
	ctx, cancel := context.WithTimeout(ctx, streamPatience)
	defer cancel()
	found.Await(ctx)
}

// keepKindsStored rewrites the stream of kind records on each signal until ctx ends. It also does so
// when a deposed watcher has written to the stream, and when records may have been lost.
func (r *replica) keepKindsStored(ctx context.Context, term *election.Term, outdated notify.Signal) error {
	stop, err := r.conn.FollowKindRecords(func(record protocol.KindEvent) {
		if record.Epoch < term.Epoch {
			outdated.Send()
		}
	})
	if err != nil {
		return err
	}
	defer stop()
	losses := r.losses()
	storeAll := func() (sent bool) {
		r.kinds.storeAll()
		return r.losses() == losses
	}
	ticker := time.NewTicker(protocol.PulseInterval)
	defer ticker.Stop()
	for {
		select {
		case <-outdated:
		case <-ticker.C:
			if r.losses() == losses || !r.conn.Connected() || !term.Valid() {
				continue
			}
		case <-ctx.Done():
			return nil
		}
		losses = r.losses()
		if err := r.conn.RewriteKinds(ctx, storeAll); err != nil && ctx.Err() == nil {
			r.log.Warn("outdated kind records stay in their stream", "error", err)
		}
	}
}

// sendPulses pulses until ctx ends. It also does so right after a reconnect, so that the other
// roles learn at once that they may have missed something.
func sendPulses(ctx context.Context, conn *bus.Conn, publisher *publisher) {
	ticker := time.NewTicker(protocol.PulseInterval)
	defer ticker.Stop()
	for {
		busChanged := conn.Changed()
		publisher.publishPulse()
		select {
		case <-ticker.C:
		case <-busChanged:
		case <-ctx.Done():
			return
		}
	}
}
