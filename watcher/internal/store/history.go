package store

import (
	"iter"
	"time"
	"unique"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	// historyLifetime is how long a dispatcher can be away and still be told what changed.
	historyLifetime = time.Hour
	// maxHistoryBytes has room for about four changes of each of 100,000 objects. It counts an
	// outline once for each change, although the changes of one object mostly share theirs.
	maxHistoryBytes = 128 << 20
	// changeOverhead is the size of a change without its outlines.
	changeOverhead = 112
	maxGaps        = 64
)

// change is one event without its bodies. One with no type is a break: it was never announced,
// and stands for changes that nobody can name.
type change struct {
	eventType protocol.EventType
	at        time.Time
	// version is a resourceVersion at or before which the change happened.
	version uint64
	// watched says that a watch reported the change, so that all earlier ones precede it.
	watched bool
	// These are the checksums of the store's objects before and after the change.
	checksumBefore, checksum protocol.Checksum

	resourceVersion string
	generation      int64
	outliner        *document.Outliner
	// oldOutline is zero unless the event described the old object.
	outline, oldOutline unique.Handle[document.Document]
}

func (c *change) isBreak() bool { return c.eventType == "" }

func (c *change) hasOld() bool { return c.oldOutline != unique.Handle[document.Document]{} }

func (c *change) size() int {
	size := changeOverhead
	if !c.isBreak() {
		size += len(c.outline.Value())
	}
	if c.hasOld() {
		size += len(c.oldOutline.Value())
	}
	return size
}

// gap is the stretch of resourceVersions that a list jumped over. The store knows how the kind was
// at both ends, but not in between, where another watcher may have published a position.
type gap struct {
	from, to                 uint64
	checksumFrom, checksumTo protocol.Checksum
}

// history remembers changes, oldest first, within a bound on their age and on their size.
type history struct {
	// changes has one entry for each sequence after forgotten.
	changes   []change
	forgotten uint64
	bytes     int
	// lastBreak is a sequence, or zero. The versions of the changes up to it may have another meaning than
	// those that follow, so floor and gaps describe only the latter.
	lastBreak uint64
	// floor is the lowest position after which the history names every object that has changed.
	floor uint64
	gaps  []gap
	// restoredAfter is the sequence at which the store last learned of a restore of etcd, or nil.
	restoredAfter *uint64
}

// sequence is the number of the last change.
func (h *history) sequence() uint64 { return h.forgotten + uint64(len(h.changes)) }

func (h *history) add(c change) {
	h.changes = append(h.changes, c)
	h.bytes += c.size()
	h.expire(c.at)
}

func (h *history) expire(now time.Time) {
	for len(h.changes) > 0 && (h.bytes > maxHistoryBytes || now.Sub(h.changes[0].at) > historyLifetime) {
		if h.forgotten >= h.lastBreak {
			h.raiseFloor(h.changes[0].version)
		}
		h.bytes -= h.changes[0].size()
		h.changes[0] = change{} // The slice's array would otherwise keep the outlines alive.
		h.changes = h.changes[1:]
		h.forgotten++
	}
	if len(h.changes) == 0 {
		h.changes = nil
	}
}

func (h *history) raiseFloor(version uint64) { h.floor = max(h.floor, version) }

// addBreak ends a list that could not tell all that changed. newest is the highest version of its objects.
func (h *history) addBreak(version uint64, checksum protocol.Checksum, newest uint64) {
	h.lastBreak, h.floor, h.gaps = h.sequence()+1, newest, nil
	h.add(change{at: time.Now(), version: version, checksum: checksum})
}

func (h *history) addGap(added gap) {
	h.gaps = append(h.gaps, added)
	if len(h.gaps) > maxGaps {
		h.raiseFloor(h.gaps[0].to)
		h.gaps = h.gaps[1:]
	}
}

func (h *history) gapAround(version uint64) (_ gap, found bool) {
	for _, g := range h.gaps {
		if g.from < version && version < g.to {
			return g, true
		}
	}
	return gap{}, false
}

// after yields the changes that are above both a sequence and a version, with their sequences. A version
// of zero leaves none out.
func (h *history) after(sequence, version uint64) iter.Seq2[uint64, *change] {
	return func(yield func(uint64, *change) bool) {
		for i := max(sequence, h.forgotten) - h.forgotten; i < uint64(len(h.changes)); i++ {
			next := &h.changes[i]
			if (version == 0 || next.version > version) && !yield(h.forgotten+i+1, next) {
				return
			}
		}
	}
}
