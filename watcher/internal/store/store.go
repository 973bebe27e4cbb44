// Package store holds one kind's objects, with their indexes and their history. It does no
// I/O and starts no goroutine. It guarantees:
//
//   - A change is stored before it is announced, so a read that follows an event sees it.
//   - Events are numbered and announced in order. A list makes events only of its differences.
//   - The numbers jump only where nobody can tell what changed, as after a restore of etcd.
//   - The history names every object that changed after a sequence or a position, or says that it cannot.
//     That includes a position at which the kind had another checksum.
//   - A read is refused, never stale, if the store lacks a write that the read's mark, floor or fence stands for.
//   - A long list holds up neither changes nor other reads.
package store

import (
	"math"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
)

// state says whether a store can answer reads. It normally goes from outdated through filling to
// serving, and back to outdated when a failure has lasted too long to ride out.
type state int

const (
	// outdated means that nothing will be served before a list that has yet to start.
	outdated state = iota
	// filling means that a list has started, and the objects are not yet known to be current.
	filling
	// serving means that a watch keeps the objects current, or will again after a break or a list.
	serving
	// stopped is final. The objects are gone, and only the history can still be read.
	stopped
)

// object is one version of an object. It never changes, so it can be read without the lock.
type object struct {
	key string
	doc document.Document
	// serial tells this version from all others. A resourceVersion cannot, because a new schema
	// changes an object's content and keeps its resourceVersion.
	serial uint64
	// checksum is the object's part of the kind's.
	checksum protocol.Checksum
}

// Options describes a store.
type Options struct {
	Kind protocol.KindID
	// Custom says that the kind has a CRD, so that a new schema can change the content of an object
	// whose resourceVersion stays the same.
	Custom bool
	// AnnounceFirstList makes an event of each object in the first list. That is right for a kind
	// that has only now been installed, because its objects are new to everyone.
	AnnounceFirstList bool
	// Paths are the fields that events and keys carry.
	Paths []string
	// Announce receives each event with the object's last body, and returns the trace context to
	// keep with the change. It runs under the store's lock, so it must not call the store.
	Announce func(protocol.Event, document.Document) (trace string)
}

// Store holds one kind's objects. It is safe for concurrent use.
type Store struct {
	kind     protocol.KindID
	custom   bool
	announce func(protocol.Event, document.Document) string

	changed notify.Broadcast
	// totals repeats some of the fields below, for callers that must not wait for the lock.
	totals struct {
		objects, bytes atomic.Int64
		// mu is held only to copy progress.
		mu       sync.Mutex
		progress Progress
	}

	mu        sync.RWMutex
	state     state
	stoppedAt time.Time
	// announcing is false while the next list only fills the store, and makes no events.
	announcing bool
	// broken says that the next list cannot tell all that changed, so a jump in the numbers follows it.
	broken bool
	// relisting says that the watch has ended for a list, and listed is what that has brought so far.
	relisting bool
	listed    listProgress
	outliner  *document.Outliner

	objects   objectSet
	history   history
	deletions deletions
	// recentBodies has the bodies of all recent changes. lastBodies has those of deletions for
	// longer, because no current object can stand in for them.
	recentBodies, lastBodies bodyLog

	// version is the resourceVersion up to which the store has every change, or zero if none is known.
	version uint64
	// checksum is the kind's at version. That of objects differs from it while a list is under way.
	checksum protocol.Checksum
	// unordered says that the kind's resourceVersions are not numbers, so version stays zero.
	unordered bool
	// unconfirmed says that the API server has been out of reach, and may have been restored meanwhile.
	// A write may then have a resourceVersion below version, and yet not be in the store.
	unconfirmed bool
	// fence is the latest fence that the store has passed.
	fence protocol.Fence
	// settled covers the floors that the store need not reach, because a check has shown that it lacks nothing.
	settled protocol.Floor
	// The bodies may lack fields while listedSchema is below expectedSchema.
	expectedSchema, listedSchema uint64
}

// New makes an empty store, which refuses reads until it has been filled and Serve is called.
func New(opts Options) *Store {
	return &Store{
		kind: opts.Kind, custom: opts.Custom, announce: opts.Announce,
		announcing: opts.AnnounceFirstList, outliner: document.NewOutliner(opts.Paths), objects: newObjectSet(),
		recentBodies: bodyLog{lifetime: bodyLifetime}, lastBodies: bodyLog{lifetime: historyLifetime},
	}
}

// update runs change under the lock and wakes those who wait. A stopped store no longer changes.
func (s *Store) update(change func()) {
	defer s.changed.Notify()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.state == stopped {
		return
	}
	change()
	s.totals.mu.Lock()
	s.totals.progress = Progress{Sequence: s.history.sequence(), Version: s.version, Checksum: s.checksum}
	s.totals.mu.Unlock()
	s.totals.objects.Store(int64(s.objects.len()))
	s.totals.bytes.Store(s.objects.bytes)
}

// BeginList must be called before a list is requested. From then on AwaitMark waits, because the
// list may be too early to include a write. A store that serves goes on doing so.
func (s *Store) BeginList() {
	s.update(func() {
		if s.state == outdated {
			s.state = filling
		}
		s.relisting = true
	})
}

// SetUnconfirmed says whether the API server may have been restored since the store last heard from it.
func (s *Store) SetUnconfirmed(unconfirmed bool) { s.update(func() { s.unconfirmed = unconfirmed }) }

// Serve lets the store answer reads, now that a watch keeps it current.
func (s *Store) Serve() { s.update(func() { s.state = serving }) }

// Outdate makes the store refuse reads. The caller must list again before it calls Serve.
func (s *Store) Outdate() { s.update(func() { s.state = outdated }) }

// Stop ends the store for good. If the kind itself is gone, the objects that remain were deleted
// with it, and Stop announces that.
func (s *Store) Stop(kindGone bool) {
	s.update(func() {
		if kindGone {
			for o := range s.objects.byKey.snapshot().all() {
				// These deletions have no resourceVersion, and follow every position.
				s.remove(o, o.doc, origin{version: math.MaxUint64, quiet: !s.announcing})
			}
		}
		s.objects.clear()
		s.state = stopped
		s.stoppedAt = time.Now()
	})
}

// Discard frees the objects without announcing them as deleted. The next list makes no events
// either, but only a jump in their numbers.
func (s *Store) Discard() {
	s.update(func() {
		s.objects.clear()
		s.announcing = false
		s.broken = true
		s.version = 0
	})
}

// Put stores an object that a watch reported as added or modified.
func (s *Store) Put(doc document.Document) {
	summary := doc.Summary()
	s.update(func() {
		s.version = s.versionOf(summary)
		s.put(s.objects.get(summary.String()), summary, doc, origin{version: s.version, watched: true})
		s.checksum = s.objects.checksum
	})
}

// Delete removes an object that a watch reported as deleted. doc is its last state.
func (s *Store) Delete(doc document.Document) {
	summary := doc.Summary()
	s.update(func() {
		s.version = s.versionOf(summary)
		if old := s.objects.get(summary.String()); old != nil {
			s.remove(old, doc, origin{version: s.version, watched: true})
		}
		s.checksum = s.objects.checksum
	})
}

// Advance takes a watch's bookmark, which says that nothing else changed up to version.
func (s *Store) Advance(version uint64) {
	s.update(func() {
		if !s.unordered {
			s.version = max(s.version, version)
		}
	})
}

// SetPaths changes the fields that events and keys carry.
func (s *Store) SetPaths(paths []string) {
	s.update(func() { s.outliner = document.NewOutliner(paths) })
}

// PassFence records that the store has every write that fence stands for.
func (s *Store) PassFence(fence protocol.Fence) {
	s.update(func() { s.fence = s.fence.Later(fence) })
}

// ExpectSchema refuses all reads but scans until a List has this Schema or a higher one. A body
// that an old schema pruned still has the current resourceVersion, so the API server would accept
// an update made from it, and the pruned fields would be erased.
func (s *Store) ExpectSchema(number uint64) {
	s.update(func() { s.expectedSchema = max(s.expectedSchema, number) })
}

// Tidy drops the history and the indexes that have aged. It reports whether the store can be
// forgotten, which it can once it has been stopped for as long as bodies are kept.
//
// Tidy skips a store that is busy, so that one kind's long list holds up no other kind.
func (s *Store) Tidy() (finished bool) {
	if !s.mu.TryLock() {
		return false
	}
	defer s.mu.Unlock()
	now := time.Now()
	s.history.expire(now)
	s.recentBodies.expire(now)
	s.lastBodies.expire(now)
	s.deletions.expire(now)
	s.objects.expireIndexes(now)
	return s.state == stopped && now.Sub(s.stoppedAt) > bodyLifetime
}

// IsCustom gives Options.Custom.
func (s *Store) IsCustom() bool { return s.custom }

// Sequence is the number of the last event. It never waits for the lock.
func (s *Store) Sequence() uint64 { return s.Progress().Sequence }

// Progress is how far a store has come.
type Progress struct {
	// Sequence is the number of the last event. Every change up to Version, unless that is zero, has a
	// number no higher. Checksum is the kind's at Version.
	Sequence, Version uint64
	Checksum          protocol.Checksum
}

// Progress never waits for the lock.
func (s *Store) Progress() Progress {
	s.totals.mu.Lock()
	defer s.totals.mu.Unlock()
	return s.totals.progress
}

// Len counts the objects. It never waits for the lock.
func (s *Store) Len() int64 { return s.totals.objects.Load() }

// Bytes is the size of the objects' JSON. It never waits for the lock.
func (s *Store) Bytes() int64 { return s.totals.bytes.Load() }

// The functions below need the lock.

// versionOf gives an object's resourceVersion, or zero if the kind's cannot be ordered. One that
// is no number settles that for good, since an opaque one may look like a number by chance.
func (s *Store) versionOf(object protocol.Object) uint64 {
	version, err := strconv.ParseUint(object.ResourceVersion, 10, 64)
	if err != nil {
		s.giveUpOrder()
	}
	if s.unordered {
		return 0
	}
	return version
}

func (s *Store) giveUpOrder() {
	s.unordered = true
	s.version = 0
}
