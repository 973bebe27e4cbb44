package store

import (
	"iter"
	"slices"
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
	changeOverhead = 104
	maxGaps        = 64
	// restoreDoubt is how long after a restore of etcd no position is trusted. A position from
	// before the restore looks like any other, and may be above all that this store had seen.
	restoreDoubt = time.Minute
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

// Gap is the stretch of resourceVersions that a list jumped over. The store knows how the kind was
// at both ends, but not in between, where another watcher may have published a position.
type Gap struct {
	from uint64
	// To is the list's version, and Objects counts its objects.
	To      uint64
	Objects int
	// Newest is the highest resourceVersion among them.
	Newest uint64
	// sequence is the store's when the list ended.
	sequence uint64
}

// history remembers changes, oldest first, within a bound on their age and on their size.
type history struct {
	// changes has one entry for each sequence after forgotten.
	changes   []change
	forgotten uint64
	bytes     int
	// floor is the lowest position after which the history names every object that has changed.
	floor         uint64
	doubtfulUntil time.Time
	gaps          []Gap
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
		h.raiseFloor(h.changes[0].version)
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

func (h *history) addGap(gap Gap) {
	gap.sequence = h.sequence()
	h.gaps = append(h.gaps, gap)
	if len(h.gaps) > maxGaps {
		h.raiseFloor(h.gaps[0].To)
		h.gaps = h.gaps[1:]
	}
}

// cursor is how far an asker has come: it needs the changes that are above both numbers.
type cursor struct{ sequence, version uint64 }

// isNew reports whether the asker has only a position, which it reached with another watch.
func (c cursor) isNew() bool { return c.sequence == 0 && c.version != 0 }

// gapAround finds the gap in which an asker's position lies, unless the asker has got past it.
func (h *history) gapAround(c cursor) (Gap, bool) {
	i := slices.IndexFunc(h.gaps, func(g Gap) bool { return g.from < c.version && c.version < g.To && c.sequence <= g.sequence })
	if i < 0 {
		return Gap{}, false
	}
	return h.gaps[i], true
}

// reaches reports whether the history has what follows a cursor, at least up to the next break.
func (h *history) reaches(c cursor) bool {
	if c.isNew() {
		return c.version >= h.floor && !time.Now().Before(h.doubtfulUntil)
	}
	if c.sequence < h.forgotten {
		return c.version != 0 && c.version >= h.floor
	}
	return c.sequence >= h.sequence() || !h.changes[c.sequence-h.forgotten].isBreak()
}

// after yields the changes that follow a cursor, with their sequences. That includes the breaks,
// but a new asker whom the history reaches is past them all.
func (h *history) after(c cursor) iter.Seq2[uint64, *change] {
	return func(yield func(uint64, *change) bool) {
		for i := max(c.sequence, h.forgotten) - h.forgotten; i < uint64(len(h.changes)); i++ {
			next := &h.changes[i]
			needed := c.version == 0 || next.version > c.version || (next.isBreak() && !c.isNew())
			if needed && !yield(h.forgotten+i+1, next) {
				return
			}
		}
	}
}
