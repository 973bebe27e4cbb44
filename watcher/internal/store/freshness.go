package store

import (
	"context"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Version is the resourceVersion up to which the store has every change.
func (s *Store) Version() uint64 {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.version
}

// HasPassed reports whether the store is known to have every write that fence stands for.
func (s *Store) HasPassed(fence protocol.Fence) bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.hasPassed(fence)
}

// NeedsCheck reports whether only a check against the API server can show that the store has what a
// fence and a floor stand for. While the kind is being listed, that list may yet show it.
func (s *Store) NeedsCheck(fence protocol.Fence, floor protocol.Floor) bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.isWatched() && (!s.hasPassed(fence) || !s.hasReached(floor))
}

// SettleFloor records that the store is as new as the API server was after a read had named floor.
func (s *Store) SettleFloor(floor protocol.Floor) {
	s.update(func() { s.settled = s.settled.Join(floor) })
}

// Relisting reports whether a list of the kind is under way.
func (s *Store) Relisting() bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.relisting
}

// AwaitFresh waits until the store has the writes that a read's mark, floor and fence stand for. It
// does not wait for a list, which may take far longer than a request may.
func (s *Store) AwaitFresh(ctx context.Context, limit time.Duration, read *protocol.Read) {
	s.await(ctx, limit, func() bool { return !s.isOpenTo(read) || s.relisting || s.canAnswer(read) })
}

// DelayOf says what a read that was refused is waiting for. It is "" for a mark that the watch has not
// brought, since the store may never recognise it: it remembers only so many deletions.
func (s *Store) DelayOf(read *protocol.Read) protocol.Delay {
	s.mu.RLock()
	defer s.mu.RUnlock()
	switch {
	case !s.isOpenTo(read) || s.relisting:
		return protocol.DelayListing
	case s.unconfirmed:
		return protocol.DelayNoWatcher
	case !s.hasSeen(read.Mark):
		return ""
	}
	return protocol.DelayCatchingUp
}

// AwaitMark waits up to limit for the writes of a mark, and gives the version at which the store has
// them. A store that needs a list first is not waited for, and gives zero.
func (s *Store) AwaitMark(ctx context.Context, limit time.Duration, mark protocol.Mark) (version uint64, inTime bool) {
	inTime = s.await(ctx, limit, func() bool {
		seen := s.state == serving && s.hasSeen(mark)
		if seen {
			version = s.version
		}
		return seen || !s.isWatched()
	})
	return version, inTime
}

// VersionList is what a consistent list, or one page of it, shows of a kind, without any bodies.
type VersionList struct {
	// Version is the resourceVersion of the list.
	Version uint64
	// Objects maps each key on the page to its resourceVersion.
	Objects map[string]string
	// Complete says that the page holds the whole kind.
	Complete bool
	// Next asks for the following page. It is empty on the last one.
	Next string
}

// AwaitVersionList reports whether the store became as new as a version list in time.
//
// A list's version is that of the whole cluster, which the watch of a quiet kind reaches only
// through a bookmark. So a store that holds exactly the listed objects counts as new enough too.
func (s *Store) AwaitVersionList(ctx context.Context, limit time.Duration, versions VersionList) bool {
	return s.await(ctx, limit, func() bool {
		return (versions.Version > 0 && s.version >= versions.Version) || (versions.Complete && s.holdsExactly(versions.Objects))
	})
}

// await reports whether done, which runs under the read lock, came true in time.
func (s *Store) await(ctx context.Context, limit time.Duration, done func() bool) bool {
	return s.changed.AwaitFor(ctx, limit, func() bool {
		s.mu.RLock()
		defer s.mu.RUnlock()
		return done()
	})
}

// The functions below need the lock.

// isOpenTo reports whether the store takes this read at all, whatever its mark and fence. After a
// schema change it takes only scans, until the kind has been listed again.
func (s *Store) isOpenTo(read *protocol.Read) bool {
	return s.state == serving && (read.Scan || s.listedSchema >= s.expectedSchema)
}

// canAnswer reports whether an answer would include every write that the read names.
func (s *Store) canAnswer(read *protocol.Read) bool {
	return s.isOpenTo(read) && s.hasSeen(read.Mark) && s.hasReached(read.Floor) && s.hasPassed(read.Fence)
}

// hasSeen compares versions instead of looking for each write's event, because a write that
// changes nothing makes no event. That comparison means nothing if etcd may have been restored.
func (s *Store) hasSeen(mark protocol.Mark) bool {
	return (mark.Version == 0 || (s.version >= mark.Version && !s.unconfirmed)) && s.deletions.hasAll(mark.Gone)
}

func (s *Store) hasReached(floor protocol.Floor) bool {
	return s.version >= floor.Version || s.settled.Covers(floor)
}

// isWatched reports whether the store's next change will come from a watch, and not from a list.
func (s *Store) isWatched() bool { return s.state == serving && !s.relisting }

func (s *Store) hasPassed(fence protocol.Fence) bool { return s.fence.Compare(fence) >= 0 }

func (s *Store) holdsExactly(versions map[string]string) bool {
	if s.objects.len() != len(versions) {
		return false
	}
	for o := range s.objects.byKey.all() {
		if versions[o.key] != o.doc.Summary().ResourceVersion {
			return false
		}
	}
	return true
}
