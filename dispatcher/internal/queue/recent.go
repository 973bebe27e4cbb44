package queue

import (
	"cmp"
	"slices"
)

const maxRecent = 256

// recent has the keys of a resync whose objects changed last. If the resync follows lost events, the
// edits that were missed are among these, and should not wait behind every object that did not change.
type recent struct {
	// keys is in order of resourceVersion. Some may have left the line of resyncs since they were added.
	keys []recentKey
	// frontsTurn gives every other turn to the front of the line, so that frequent resyncs starve no key.
	frontsTurn bool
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
	r.keys = slices.Insert(r.keys, i, recentKey{e, version})
	if len(r.keys) > maxRecent {
		r.keys = slices.Delete(r.keys, 0, 1)
	}
}

// takeOr gives the entry that changed last, or the front of its line if it is the front's turn.
func (r *recent) takeOr(front *entry) *entry {
	for !r.frontsTurn && len(r.keys) > 0 {
		last := len(r.keys) - 1
		e := r.keys[last].entry
		r.keys = slices.Delete(r.keys, last, last+1)
		if e.place.lane == front.place.lane && e.place.class == resyncs {
			r.frontsTurn = true
			return e
		}
	}
	r.frontsTurn = false
	return front
}
