// Package cache keeps, decoded, what a worker reads again and again. It guarantees:
//
//   - An answer from the cache is one that the watcher would have given at some time that the reader accepts.
//   - A cached object is never handed out, only copies of it.
//   - Its objects and answers take no more than its bound. Its tables add 0.5 MiB, and up to as much for each kind.
//   - It holds nothing that has been read only once, except Secrets and the objects whose updates are routed.
//   - Bringing it up to date costs one request for a kind, whose size is bounded. An object that has
//     not changed is neither sent nor decoded again.
//
// It does no I/O: the caller asks the watcher. It is safe for concurrent use.
package cache

import (
	"hash/maphash"
	"math"
	"reflect"
	"sync"
	"sync/atomic"

	"github.com/maypok86/otter/v2"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crdbus/crdbus/internal/protocol"
)

// entryOverhead is about what an entry costs in the tables that hold it.
const entryOverhead = 300

// Cache holds answers, and the objects that they share.
type Cache struct {
	entries  *otter.Cache[entryKey, *entry]
	maxBytes int64
	seed     maphash.Seed
	door     doorkeeper
	// copyable says, by reflect.Type, whether DeepCopyObject gives that same type.
	copyable sync.Map

	hits, misses atomic.Int64

	mu    sync.RWMutex
	views map[protocol.KindID]*view
}

// entryKey names an answer by its query, an object by its serial, or a Secret's body by its key alone.
// A routed object has a serial but no view.
type entryKey struct {
	view   *view
	goType reflect.Type
	query  queryName
	serial uint64
}

// entry never changes once it is in the cache.
type entry struct {
	bytes int

	// An answer has these. serials are those of its objects, in order.
	answered uint64
	serials  []uint64

	// An object has these.
	key    string
	object runtime.Object

	// A routed object has an object, and the hash of its JSON.
	digest uint64

	// A Secret's body has this.
	secret *Secret
}

func (e *entry) weight() int64 { return int64(entryOverhead + e.bytes) }

// New returns an empty cache that holds at most maxBytes.
func New(maxBytes int64) *Cache {
	return &Cache{
		entries: otter.Must(&otter.Options[entryKey, *entry]{
			MaximumWeight: uint64(maxBytes),
			Weigher:       func(_ entryKey, e *entry) uint32 { return uint32(min(e.weight(), math.MaxUint32)) },
			// Evicting in the caller's goroutine keeps the bound under any load, and leaves nothing running.
			Executor: func(evict func()) { evict() },
		}),
		maxBytes: maxBytes, seed: maphash.MakeSeed(), views: map[protocol.KindID]*view{},
	}
}

// Stats is what metrics show of a cache.
type Stats struct {
	// Hits counts the reads that needed no request, and Misses the others.
	Hits, Misses, Bytes int64
}

// Stats describes the cache as it is now.
func (c *Cache) Stats() Stats {
	return Stats{Hits: c.hits.Load(), Misses: c.misses.Load(), Bytes: int64(c.entries.WeightedSize())}
}

// viewOf gives nil if nothing of the kind has been cached.
func (c *Cache) viewOf(kind *protocol.Kind) *view {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if v := c.views[kind.KindID]; v != nil && v.uid == kind.UID {
		return v
	}
	return nil
}

// viewFor gives the view of the watch that gave an answer, in place of that of any earlier watch. It
// gives nil if a later watch has answered since.
func (c *Cache) viewFor(kind *protocol.Kind, answer *protocol.Answer) *view {
	c.mu.Lock()
	defer c.mu.Unlock()
	known := c.views[kind.KindID]
	switch {
	case known != nil && known.watch == answer.Watch:
		return known
	case known != nil && known.watch.Compare(answer.Watch) > 0:
		return nil
	case known != nil:
		c.forget(known)
	}
	c.views[kind.KindID] = newView(kind.UID, answer)
	return c.views[kind.KindID]
}

func (c *Cache) forget(v *view) {
	for key := range c.entries.Keys() {
		if key.view == v {
			c.entries.Invalidate(key)
		}
	}
}

// canCopy is false for a type that only inherits DeepCopyObject from one that it embeds.
func (c *Cache) canCopy(goType reflect.Type) bool {
	known, ok := c.copyable.Load(goType)
	if !ok {
		empty := reflect.New(goType).Interface().(runtime.Object)
		known = reflect.TypeOf(empty.DeepCopyObject()) == reflect.TypeOf(empty)
		c.copyable.Store(goType, known)
	}
	return known.(bool)
}
