// Package memo is a cache with a fixed budget. The least recently used entries go first, so a
// caller must be able to work out any entry again.
package memo

import (
	"sync"

	"k8s.io/utils/lru"
)

// entryOverhead stands for an entry's key and bookkeeping, in bytes.
const entryOverhead = 256

// Cache is safe for concurrent use.
type Cache[K comparable, V any] struct {
	mu      sync.Mutex
	entries *lru.Cache
	free    int
}

type entry[V any] struct {
	value V
	size  int
}

// New returns a cache that holds about budget bytes.
func New[K comparable, V any](budget int) *Cache[K, V] {
	c := &Cache[K, V]{free: budget}
	c.entries = lru.NewWithEvictionFunc(0, func(_ lru.Key, evicted any) { c.free += evicted.(entry[V]).size })
	return c
}

// Get returns the value stored under key.
func (c *Cache[K, V]) Get(key K) (value V, ok bool) {
	if stored, ok := c.entries.Get(key); ok {
		return stored.(entry[V]).value, true
	}
	return value, false
}

// Put stores a value that refers to size bytes.
func (c *Cache[K, V]) Put(key K, value V, size int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	size += entryOverhead
	c.entries.Remove(key)
	c.entries.Add(key, entry[V]{value, size})
	for c.free -= size; c.free < 0; {
		c.entries.RemoveOldest()
	}
}
