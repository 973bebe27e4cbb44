package core

import (
	"cmp"
	"slices"
)

const maxRecent = 256

// recent has the keys of a resync whose objects changed last. The edits that the resync makes up
// for are among them, and must not wait behind every object that did not change.
type recent struct {
	// keys is in order of version. Some may have left the queue of resyncs since.
	keys []recentKey
	// yield gives every other turn to the queue's front, so that frequent resyncs starve no key.
	yield bool
}

type recentKey struct {
	entry   *entry
	version uint64
}

func (r *recent) add(e *entry, version uint64) {
	i, _ := slices.BinarySearchFunc(r.keys, version, func(k recentKey, version uint64) int { return cmp.Compare(k.version, version) })
	if version == 0 || (i == 0 && len(r.keys) == maxRecent) {
		return
	}
	if r.keys = slices.Insert(r.keys, i, recentKey{e, version}); len(r.keys) > maxRecent {
		r.keys = slices.Delete(r.keys, 0, 1)
	}
}

// takeOr gives the resync whose turn it is.
func (r *recent) takeOr(front *entry) *entry {
	for !r.yield && len(r.keys) > 0 {
		last := len(r.keys) - 1
		e := r.keys[last].entry
		if r.keys = slices.Delete(r.keys, last, last+1); e.place != nil && e.class == resyncs {
			r.yield = true
			return e
		}
	}
	r.yield = false
	return front
}
