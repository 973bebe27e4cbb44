package mirror

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/retry"
)

const (
	// versionListObjects is the size of the largest kind that can pass a fence with no bookmark.
	versionListObjects = 500
	// catchUpPatience is how long the open watch has to bring the store up to date by itself.
	catchUpPatience = 250 * time.Millisecond
	// bookmarkPatience is how long a short watch then has, before the kind is listed again.
	bookmarkPatience = 2 * bookmarkWatchLength
	// fenceInterval is the least time between two checks, so that fences which come close
	// together share one request.
	fenceInterval = 100 * time.Millisecond
	// getFencePatience is how long a Get waits for its fence. It is shorter than a List's wait,
	// because the API server answers a Get cheaply.
	getFencePatience = 500 * time.Millisecond
)

// LatestFence is the latest fence that a process has heard of. A consistent list that starts now
// has every write that it stands for. The zero value is ready for concurrent use.
type LatestFence struct {
	fence atomic.Pointer[protocol.Fence]
}

// Get returns the zero Fence until one has been heard.
func (l *LatestFence) Get() protocol.Fence {
	if fence := l.fence.Load(); fence != nil {
		return *fence
	}
	return protocol.Fence{}
}

// Hear keeps a fence if it is the latest.
func (l *LatestFence) Hear(fence protocol.Fence) {
	for {
		known := l.fence.Load()
		if known != nil && known.Compare(fence) >= 0 {
			return
		}
		if l.fence.CompareAndSwap(known, new(fence)) {
			return
		}
	}
}

// Read answers from the store, after a bounded wait for the writes that the read's mark and fence
// stand for. If the store has not passed that fence, Read wakes passFences.
func (m *Mirror) Read(ctx context.Context, read *protocol.Read, matcher document.Matcher) (protocol.Answer, []string) {
	patience := protocol.MaxWatcherWait
	if !m.store.HasPassed(read.Fence) {
		m.fence.Hear(read.Fence)
		m.fenceNeeded.Send()
		if read.IsGet() {
			patience = getFencePatience
		}
	}
	m.store.AwaitFresh(ctx, patience, read)
	return m.store.Read(read, matcher)
}

// passFences passes the latest fence whenever a read needs that. A kind that nobody reads
// therefore costs the API server nothing, however many fences are issued.
func (m *Mirror) passFences(ctx context.Context) {
	for m.fenceNeeded.Await(ctx) {
		fence := m.fence.Get()
		if !m.store.HasPassed(fence) && m.catchUp(ctx) {
			m.store.PassFence(fence)
		}
		retry.Sleep(ctx, fenceInterval)
	}
}

// catchUp waits until the store is as new as the API server was when the call began, and reports
// whether it got there. It gives the open watch a moment, and then asks for a bookmark. If that fails
// too, it asks for a new list and reports false: the store passes the fence when it takes that list.
func (m *Mirror) catchUp(ctx context.Context) bool {
	versions, err := m.source.VersionList(ctx, versionListObjects, "")
	if err != nil {
		return false
	}
	if m.store.AwaitVersionList(ctx, catchUpPatience, versions) {
		return true
	}
	m.requests.askForBookmark()
	if m.store.AwaitVersionList(ctx, bookmarkPatience, versions) {
		return true
	}
	m.requests.askForList()
	return false
}
