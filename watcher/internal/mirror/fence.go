package mirror

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/retry"
)

const (
	// Two checks of a store are as far apart as the first one took, within these bounds. Fences that
	// come close together then share a check, and a large kind is not read without a break.
	shortestCheckInterval, longestCheckInterval = 100 * time.Millisecond, time.Second
	// floorPatience is how long the watch has to reach a read's floor, before the store is checked instead.
	floorPatience = 100 * time.Millisecond
	// getCheckPatience is how long a Get waits for a check. It is shorter than a List's wait,
	// because the API server answers a Get cheaply.
	getCheckPatience = 250 * time.Millisecond
	// failurePatience is how long checks may fail before readers are told not to wait for one.
	failurePatience = 15 * time.Second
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

// checks is what reads have asked of the goroutine that checks the store against the API server.
type checks struct {
	needed notify.Signal
	// failing says that no check has succeeded for failurePatience.
	failing atomic.Bool

	mu    sync.Mutex
	floor protocol.Floor
}

func (c *checks) ask(floor protocol.Floor) {
	c.mu.Lock()
	c.floor = c.floor.Join(floor)
	c.mu.Unlock()
	c.needed.Send()
}

func (c *checks) highestFloor() protocol.Floor {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.floor
}

// Read answers from the store, after a bounded wait for the writes that the read's mark, floor and
// fence stand for. If it takes a check to know that the store has them, Read wakes checkStore.
func (m *Mirror) Read(ctx context.Context, read *protocol.Read, matcher document.Matcher) (protocol.Answer, []string) {
	if m.store.HasPassed(read.Fence) {
		m.store.AwaitFresh(ctx, floorPatience, read)
	}
	patience := protocol.MaxWatcherWait - floorPatience
	if m.store.NeedsCheck(read.Fence, read.Floor) {
		m.fence.Hear(read.Fence)
		m.checks.ask(read.Floor)
		if read.IsGet() {
			patience = getCheckPatience
		}
	}
	m.store.AwaitFresh(ctx, patience, read)
	answer, bodies := m.store.Read(read, matcher)
	if answer.Refused {
		answer.Delay = m.store.DelayOf(read)
		if answer.Delay == protocol.DelayCatchingUp && m.checks.failing.Load() {
			answer.Delay = ""
		}
	}
	return answer, bodies
}

// checkStore passes the latest fence and settles the highest floor whenever a read needs that. A kind
// that nobody reads therefore costs the API server nothing, however many fences are issued.
func (m *Mirror) checkStore(ctx context.Context) {
	var failingSince time.Time
	for m.checks.needed.Await(ctx) {
		began, fence, floor := time.Now(), m.fence.Get(), m.checks.highestFloor()
		if !m.store.NeedsCheck(fence, floor) {
			m.checks.failing.Store(false)
			failingSince = time.Time{}
			continue
		}
		if m.catchUp(ctx) {
			m.store.SettleFloor(floor)
			m.store.PassFence(fence)
			failingSince = time.Time{}
		} else if failingSince.IsZero() {
			failingSince = began
		}
		began = cmp.Or(failingSince, began)
		m.checks.failing.Store(!failingSince.IsZero() && time.Since(failingSince) > failurePatience)
		retry.Sleep(ctx, min(max(time.Since(began), shortestCheckInterval), longestCheckInterval))
	}
}
