package run

import (
	"sync"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// rememberedKeys is the keys that a singleton controller may have in its store. A resync presents
// only the objects that exist, so these are woken with it, or a missed deletion would stay in the
// store for ever. Its zero value is empty.
type rememberedKeys struct {
	mu   sync.Mutex
	keys map[protocol.Key]struct{}
	// wokenFor is the last resync that the keys were woken for, and waking says that this is under way.
	wokenFor time.Time
	waking   bool
}

func (r *rememberedKeys) add(key protocol.Key) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.keys == nil {
		r.keys = map[protocol.Key]struct{}{}
	}
	r.keys[key] = struct{}{}
}

func (r *rememberedKeys) remove(key protocol.Key) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.keys, key)
}

// startWaking gives the wake-ups for a resync, unless they have been given or the last ones are
// still being sent. If due is set, call endWaking after sending them.
func (r *rememberedKeys) startWaking(resyncedAt time.Time) (wakes []protocol.Wake, due bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.waking || r.wokenFor.Equal(resyncedAt) {
		return nil, false
	}
	r.waking, r.wokenFor = true, resyncedAt
	for key := range r.keys {
		wakes = append(wakes, protocol.Wake{Key: key, Resync: true})
	}
	return wakes, true
}

func (r *rememberedKeys) endWaking() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.waking = false
}
