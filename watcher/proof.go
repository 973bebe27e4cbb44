package watcher

import (
	"context"
	"time"

	"github.com/crdbus/crdbus/internal/document"
)

const (
	// The API server sends a bookmark two seconds before a watch's time-out.
	bookmarkWatchLength = 3 * time.Second
	catchUpPatience     = 250 * time.Millisecond
	proofInterval       = 100 * time.Millisecond
)

// prove shows, whenever a read doubts it, that the store has every write made before a fence.
// Fences follow writes that nobody could flush: a dead worker's, or one of unknown outcome.
func (r *reflector) prove(ctx context.Context) {
	for {
		select {
		case <-r.doubt:
		case <-ctx.Done():
			return
		}
		if fence := *r.fence.Load(); !r.store.provenThrough(fence) && r.catchUp(ctx) {
			r.store.setProven(fence)
		}
		sleep(ctx, proofInterval)
	}
}

// catchUp reports whether the store reached the API server's present state.
func (r *reflector) catchUp(ctx context.Context) bool {
	now, err := r.api.list(ctx, r.kind, listOptions{limit: pageSize, metadataOnly: true, maxBytes: r.maxKindBytes})
	if err != nil {
		return false
	}
	versions := make(map[string]string, len(now.items))
	for _, item := range now.items {
		object := document.Document(item.Raw).Summary()
		versions[object.String()] = object.ResourceVersion
	}
	// A list's version is the whole cluster's, which a quiet kind's watch does not reach by itself.
	current := func() bool {
		return (now.version > 0 && r.store.version >= now.version) || (now.next == "" && r.store.holdsExactly(versions))
	}
	if r.store.await(ctx, catchUpPatience, current) {
		return true
	}
	r.hurry.Store(true)
	signal(r.interrupt)
	if r.store.await(ctx, 2*bookmarkWatchLength, current) {
		return true
	}
	r.listAgain()
	return false
}
