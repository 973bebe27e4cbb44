package cache

import "sync/atomic"

// doorkeeper remembers, roughly and for a while, which reads have been made. Only one that is made
// again gets into the cache, so a single pass over a large kind leaves nothing there.
type doorkeeper struct{ fingerprints [1 << 17]atomic.Uint32 }

// seenBefore notes a read by its hash, and reports whether it had been noted.
func (d *doorkeeper) seenBefore(hash uint64) bool {
	fingerprint := uint32(hash>>32) | 1
	return d.fingerprints[hash%uint64(len(d.fingerprints))].Swap(fingerprint) == fingerprint
}
