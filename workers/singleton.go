package workers

import (
	"context"
	"sync"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
	busclient "github.com/crdbus/crdbus/workers/internal/client"
)

// memory is the keys that a singleton controller may have in its store. A resync presents only the
// objects that exist, so these are woken with it, or a missed deletion would stay in the store.
type memory struct {
	mu         sync.Mutex
	keys       map[protocol.Key]struct{}
	recalledAt time.Time
	recalling  bool
}

// note takes a finished reconcile.
func (m *memory) note(key protocol.Key, s *busclient.Journal, report protocol.Report) {
	gone := s.ObjectGone()
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.keys == nil {
		m.keys = map[protocol.Key]struct{}{}
	}
	if m.keys[key] = struct{}{}; gone && report.Outcome == protocol.Done {
		delete(m.keys, key)
	}
}

// recall wakes the remembered keys, once for each resync.
func (c *controller) recall(ctx context.Context, resyncedAt time.Time) {
	m := &c.memory
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.recalling || m.recalledAt.Equal(resyncedAt) {
		return
	}
	m.recalling, m.recalledAt = true, resyncedAt
	wakes := make([]protocol.Wake, 0, len(m.keys))
	for key := range m.keys {
		wakes = append(wakes, protocol.Wake{Key: key, Resync: true})
	}
	go func() {
		_ = c.wake(ctx, wakes) // fails only when the worker ends
		m.mu.Lock()
		defer m.mu.Unlock()
		m.recalling = false
	}()
}
