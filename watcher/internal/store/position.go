package store

import (
	"context"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/crdbus/crdbus/internal/protocol"
)

// ChecksumOf gives one object's part of its kind's checksum.
func ChecksumOf(key, resourceVersion string) protocol.Checksum {
	var room [128]byte // Most keys fit, so nothing is allocated.
	text := append(append(append(room[:0], key...), 0), resourceVersion...)
	return protocol.Checksum(xxhash.Sum64(text)) //nolint:gosec // Any half of the hash will do.
}

// Cursor is how far an asker has come through the kind's changes.
type Cursor struct {
	// Sequence is that of the last change that it has had from this store.
	Sequence uint64
	// Position, unless its version is zero, was reached with another watch. Checksum is the kind's at it.
	Position protocol.Floor
	Checksum protocol.Checksum
	// Past is what the API server said of a position that lies in a gap.
	Past Past
}

// Past says whether a kind had a checksum at a version.
type Past int

// The answers that the API server can give.
const (
	PastUnknown Past = iota // It was not asked, or cannot tell, as after a compaction.
	PastConfirmed
	PastRefuted
)

// verdict says what the history can do for a cursor.
type verdict int

const (
	// exact means that the history has every change that follows the cursor.
	exact verdict = iota
	// inGap means that a list jumped over the position, so the history may lack deletions.
	inGap
	// ahead means that the store has yet to reach the position.
	ahead
	// tooOld means that the history does not reach back so far.
	tooOld
	// foreign means that nothing shows the kind to have been as the asker saw it, since etcd was last restored.
	foreign
)

// AwaitPosition reports whether the store came far enough, within limit, to judge a cursor.
func (s *Store) AwaitPosition(ctx context.Context, limit time.Duration, from Cursor) bool {
	return s.await(ctx, limit, func() bool { return !s.lagsBehind(from) })
}

// InGap reports whether only the API server can tell if a cursor's position is from before a restore of etcd.
func (s *Store) InGap(from Cursor) bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	from.Past = PastConfirmed
	verdict, _ := s.judge(from)
	return verdict == inGap
}

// The methods of Store below need the lock.

// lagsBehind reports whether the store may yet reach a position. It will not if it is as new as the API
// server, and it need not if it has the very objects that the asker saw.
func (s *Store) lagsBehind(from Cursor) bool {
	switch {
	case from.Position.Version <= s.version || s.unordered || s.state == stopped:
		return false
	case s.broken:
		return true
	}
	// A check can succeed on the objects of a list that has yet to move the store's version.
	checked := s.settled.Covers(from.Position) && !s.relisting
	return (s.version == 0 || from.Checksum != s.checksum) && !checked
}

// judge compares a cursor with the history. The asker needs the changes that are above the version that it gives.
func (s *Store) judge(from Cursor) (_ verdict, version uint64) {
	h, position := &s.history, from.Position.Version
	switch {
	case position == 0 && from.Sequence < h.forgotten:
		return tooOld, 0
	case position == 0:
		return exact, 0
	case s.lagsBehind(from):
		return ahead, 0
	case s.version == 0 || (position < h.floor && !h.hasRestore()):
		return tooOld, 0
	case position < h.floor || from.Past == PastRefuted:
		return foreign, 0
	}
	if jumped, found := h.gapAround(position); found {
		return jumped.judge(from)
	}
	position = min(position, s.version)
	if from.Checksum != s.checksumAt(position) {
		return foreign, 0
	}
	return exact, position
}

// judge takes a position that lies in the gap. Two watchers list a kind at different versions, so that is
// common for a quiet kind, which was then the same at the position as at one end of the gap.
func (g gap) judge(from Cursor) (_ verdict, version uint64) {
	switch {
	case from.Checksum == g.checksumTo:
		return exact, g.to
	case from.Checksum == g.checksumFrom && g.from != 0:
		return exact, g.from
	case g.from == 0 && from.Past == PastUnknown:
		// The gap precedes the store's first list, so a restore in it would have left no trace here.
		return foreign, 0
	}
	return inGap, from.Position.Version
}

// checksumAt takes a version that the history reaches, and that lies in no gap.
func (s *Store) checksumAt(version uint64) protocol.Checksum {
	for _, next := range s.history.after(s.history.lastBreak, version) {
		return next.checksumBefore
	}
	return s.checksum
}

// hasRestore reports whether the history still has what the store published after it learned of a restore.
func (h *history) hasRestore() bool { return h.restoredAfter != nil && *h.restoredAfter >= h.forgotten }

// rewind gives the sequence from which an asker with a foreign position should go on. A resync shows it no
// deletion, so it gets those that the history has: of the last restore, and of the changes above its position.
func (h *history) rewind(position uint64) uint64 {
	sequence := h.sequence()
	if h.hasRestore() {
		sequence = *h.restoredAfter
	}
	for sequence > h.forgotten && h.changes[sequence-h.forgotten-1].version > position {
		sequence--
	}
	return sequence
}
