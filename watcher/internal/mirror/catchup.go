package mirror

import (
	"context"
	"maps"
	"math"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/crdbus/crdbus/watcher/internal/store"
)

const (
	versionListPage = 500
	// comparedAtOnce is the size of the largest kind whose metadata can be read sooner than a bookmark comes.
	comparedAtOnce = 10_000
	// usualLag is how long the watch has to bring the store up to date, before more requests are made.
	usualLag = 25 * time.Millisecond
	// longestLag is how long the watch has to deliver a change that is known of, before the kind is listed again.
	longestLag     = 10 * time.Second
	untilCancelled = time.Duration(math.MaxInt64)
	// The API server sends a bookmark two seconds before a watch ends, so a watch of this length
	// gets one after a second.
	bookmarkWatchLength = 3 * time.Second
)

// catchUp waits until the store is as new as the API server was when the call began, and reports
// whether it got there. It leaves the kind's watch alone, so that no event is held up.
//
// A consistent list gives the version to reach. That is the whole cluster's, so the watch of a quiet
// kind may never get there. Two things can then show that the store lacks nothing: a bookmark, which
// takes a second or two and which some kinds never get, and the rest of the list's metadata, which
// takes long if the kind is large or the API server slow. Whichever comes first will do.
func (m *Mirror) catchUp(ctx context.Context) bool {
	reached, large := m.store.Version(), m.store.Len() > comparedAtOnce
	first, err := m.source.VersionList(ctx, versionListPage, "")
	if err != nil {
		return false
	}
	if first.Version < reached {
		m.requests.askForList() // etcd has been restored.
		return false
	}
	if m.store.AwaitVersionList(ctx, usualLag, first) {
		return true
	}

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var caughtUp, lagging atomic.Bool
	await := func(versions store.VersionList, known bool) {
		if !known {
			return
		}
		if m.store.AwaitVersionList(ctx, longestLag, versions) {
			caughtUp.Store(true)
		} else {
			lagging.Store(true)
		}
		cancel()
	}
	var running sync.WaitGroup
	running.Go(func() {
		if m.store.AwaitVersionList(ctx, untilCancelled, first) {
			caughtUp.Store(true)
			cancel()
		}
	})
	var bookmarking sync.WaitGroup
	bookmarking.Go(func() { await(m.lastChangeUpTo(ctx, first)) })
	if large {
		bookmarking.Wait()
	}
	await(m.completeVersionList(ctx, first))
	bookmarking.Wait()
	cancel()
	running.Wait()

	if !caughtUp.Load() && lagging.Load() && !m.store.Relisting() {
		m.requests.askForList()
	}
	return caughtUp.Load()
}

// lastChangeUpTo opens a short watch beside the store's own. If a bookmark shows that it has come as
// far as a list, the version of the last change before it is all that the store has to reach.
func (m *Mirror) lastChangeUpTo(ctx context.Context, list store.VersionList) (_ store.VersionList, known bool) {
	last := m.store.Version()
	if last == 0 || list.Complete {
		return store.VersionList{}, false
	}
	stream, err := m.source.Watch(ctx, strconv.FormatUint(last, 10), bookmarkWatchLength)
	if err != nil {
		return store.VersionList{}, false
	}
	defer stream.Close()
	for {
		eventType, doc, err := stream.Next()
		if err != nil {
			return store.VersionList{}, false
		}
		version := doc.Summary().Version()
		if eventType != watch.Bookmark && version <= list.Version {
			last = version
		}
		if version >= list.Version {
			return store.VersionList{Version: last}, true
		}
	}
}

// completeVersionList reads the pages that follow the first.
func (m *Mirror) completeVersionList(ctx context.Context, first store.VersionList) (_ store.VersionList, known bool) {
	whole := store.VersionList{Version: first.Version, Objects: maps.Clone(first.Objects), Complete: true}
	for next := first.Next; next != ""; {
		if ctx.Err() != nil {
			return store.VersionList{}, false
		}
		page, err := m.source.VersionList(ctx, versionListPage, next)
		if err != nil {
			return store.VersionList{}, false
		}
		maps.Copy(whole.Objects, page.Objects)
		next = page.Next
	}
	return whole, true
}
