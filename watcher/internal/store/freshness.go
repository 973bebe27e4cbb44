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

// AwaitFresh waits until the store has the writes that a read's mark and fence stand for. It returns
// at once if the store would refuse the read anyway, as it does while the kind is being listed: the
// API server can answer sooner than that list would end.
func (s *Store) AwaitFresh(ctx context.Context, limit time.Duration, read *protocol.Read) {
	s.await(ctx, limit, func() bool { return !s.isOpenTo(read) || s.canAnswer(read) })
}

// AwaitMark waits up to limit for the writes of a mark, and gives the version at which the store has
// them. A store that does not serve is not waited for, and gives zero.
func (s *Store) AwaitMark(ctx context.Context, limit time.Duration, mark protocol.Mark) (version uint64, inTime bool) {
	inTime = s.await(ctx, limit, func() bool {
		if s.state != serving {
			return true
		}
		seen := s.hasSeen(mark)
		if seen {
			version = s.version
		}
		return seen
	})
	return version, inTime
}

// VersionList is what the first page of a consistent list shows of a kind, without any bodies.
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
	return s.isOpenTo(read) && s.hasSeen(read.Mark) && s.version >= read.Floor.Version && s.hasPassed(read.Fence)
}

// hasSeen compares versions instead of looking for each write's event, because a write that
// changes nothing makes no event.
func (s *Store) hasSeen(mark protocol.Mark) bool {
	return s.version >= mark.Version && s.deletions.hasAll(mark.Gone)
}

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
