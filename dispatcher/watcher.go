package dispatcher

import (
	"context"
	"sync"

	"github.com/crdbus/crdbus/dispatcher/internal/core"
	"github.com/crdbus/crdbus/internal/protocol"
)

// watcherRequests asks the watcher for things without holding up the loop, and passes the answers to the
// core. Only the loop calls its methods, or touches its fields.
type watcherRequests struct {
	watcher protocol.Watcher
	state   *sharedCore
	running sync.WaitGroup

	fetchingCatalog bool
	// awaitingPulse is set from a request for the catalog until it succeeds or a pulse comes, so that a
	// watcher which is away is not asked over and over.
	awaitingPulse bool
}

func (w *watcherRequests) hearPulse() { w.awaitingPulse = false }

// fetchCatalog does nothing if it is too soon to ask again.
func (w *watcherRequests) fetchCatalog(ctx context.Context) {
	if w.fetchingCatalog || w.awaitingPulse {
		return
	}
	w.fetchingCatalog, w.awaitingPulse = true, true
	w.running.Go(func() {
		catalog, err := w.watcher.Catalog(ctx)
		w.state.call(ctx, func() {
			w.fetchingCatalog = false
			if err == nil {
				w.awaitingPulse = false
				w.state.core.Catalog(catalog)
			}
		})
	})
}

func (w *watcherRequests) fetchPage(ctx context.Context, scan core.Scan) {
	w.running.Go(func() {
		page, err := w.watcher.Keys(ctx, scan.Request)
		page.Refused = page.Refused || err != nil
		w.state.call(ctx, func() { w.state.core.Scanned(scan.ID, page) })
	})
}

func (w *watcherRequests) fetchHistory(ctx context.Context, replay core.Replay) {
	w.running.Go(func() {
		var page *protocol.History
		if history, err := w.watcher.History(ctx, replay.Request); err == nil {
			page = &history
		}
		w.state.call(ctx, func() { w.state.core.Replayed(replay.ID, page) })
	})
}

// wait returns once every request has ended, as each does when its context ends.
func (w *watcherRequests) wait() { w.running.Wait() }
