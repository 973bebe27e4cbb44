// Package store holds one kind's objects, with their indexes and their recent history. It does no
// I/O and starts no goroutine. It guarantees:
//
//   - A change is stored before it is announced, so a read that follows an event sees it.
//   - Events are numbered and announced in order. When some may be missing, the numbers jump.
//   - A read is refused, never stale, if the store lacks a write that the read's mark or fence stands for.
//   - A long list holds up neither changes nor other reads.
package store

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
)

// state says whether a store can answer reads. It normally goes from outdated through filling to
// serving, and back to outdated when a request to the API server fails.
type state int

const (
	// outdated means that nothing will be served before a list that has yet to start.
	outdated state = iota
	// filling means that a list has started, and no watch follows it yet.
	filling
	// serving means that a watch keeps the objects current.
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
		sequence, version atomic.Uint64
		objects, bytes    atomic.Int64
	}

	mu        sync.RWMutex
	state     state
	stoppedAt time.Time
	// announcing is false while the next list only fills the store, and makes no events.
	announcing bool
	paths      []string

	objects   objectSet
	history   history
	deletions deletions
	// sequence is the number of the last event.
	sequence uint64

	// version is the resourceVersion up to which the store has every change.
	version uint64
	// fence is the latest fence that the store has passed.
	fence protocol.Fence
	// The bodies may lack fields while listedSchema is below expectedSchema.
	expectedSchema, listedSchema uint64
}

// New makes an empty store, which refuses reads until it has been filled and Serve is called.
func New(opts Options) *Store {
	return &Store{
		kind: opts.Kind, custom: opts.Custom, announce: opts.Announce,
		announcing: opts.AnnounceFirstList, paths: opts.Paths, objects: newObjectSet(),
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
	s.totals.sequence.Store(s.sequence)
	s.totals.version.Store(s.version)
	s.totals.objects.Store(int64(s.objects.len()))
	s.totals.bytes.Store(s.objects.bytes)
}

// BeginList must be called before a list is requested. From then on AwaitMark waits, because the
// list may be too early to include a write.
func (s *Store) BeginList() { s.update(func() { s.state = filling }) }

// Serve lets the store answer reads, now that a watch keeps it current.
func (s *Store) Serve() { s.update(func() { s.state = serving }) }

// Outdate makes the store refuse reads. The caller must list again before it calls Serve.
func (s *Store) Outdate() { s.update(func() { s.state = outdated }) }

// Stop ends the store for good. If the kind itself is gone, the objects that remain were deleted
// with it, and Stop announces that.
func (s *Store) Stop(kindGone bool) {
	s.update(func() {
		if kindGone {
			s.removeAllBut(nil)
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
	})
}

// Put stores an object that a watch reported as added or modified.
func (s *Store) Put(doc document.Document) {
	summary := doc.Summary()
	s.update(func() {
		s.version = summary.Version()
		s.put(s.objects.get(summary.String()), summary, doc)
	})
}

// Delete removes an object that a watch reported as deleted. doc is its last state.
func (s *Store) Delete(doc document.Document) {
	summary := doc.Summary()
	s.update(func() {
		s.version = summary.Version()
		if old := s.objects.get(summary.String()); old != nil {
			s.remove(old, doc)
		}
	})
}

// Advance takes a watch's bookmark, which says that nothing else changed up to version.
func (s *Store) Advance(version uint64) {
	s.update(func() { s.version = max(s.version, version) })
}

// List is the whole of one consistent list.
type List struct {
	Objects []document.Document
	Version uint64
	// Fence was issued before the list started, so the list has every write that it stands for.
	Fence protocol.Fence
	// Schema is the number, as given to ExpectSchema, of the last schema change that had surely
	// taken effect when the list started, or zero.
	Schema uint64
}

// Replace makes the store equal to a list, and announces the differences.
func (s *Store) Replace(list List) {
	s.update(func() {
		if s.version != 0 {
			// A list does not show a change that was undone, or an object that came and went.
			// Skipping a number tells the subscribers that they may have missed something.
			s.sequence++
		}
		listed := make(map[string]struct{}, len(list.Objects))
		for _, doc := range list.Objects {
			summary := doc.Summary()
			key := summary.String()
			listed[key] = struct{}{}
			if old := s.objects.get(key); old == nil || s.differs(old.doc, doc, summary.ResourceVersion) {
				s.put(old, summary, doc)
			}
		}
		s.removeAllBut(listed)
		s.version = list.Version
		s.fence = list.Fence
		s.listedSchema = max(s.listedSchema, list.Schema)
		s.announcing = true
	})
}

// differs reports whether a listed object has changed. The text of a built-in object can differ
// between a list and a watch, so for those only a new resourceVersion counts.
func (s *Store) differs(stored, listed document.Document, listedVersion string) bool {
	return stored != listed && (s.custom || stored.Summary().ResourceVersion != listedVersion)
}

// SetPaths changes the fields that events and keys carry.
func (s *Store) SetPaths(paths []string) { s.update(func() { s.paths = paths }) }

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
// forgotten, which it can once it has been stopped for as long as changes are kept.
//
// Tidy skips a store that is busy, so that one kind's long list holds up no other kind.
func (s *Store) Tidy() (finished bool) {
	if !s.mu.TryLock() {
		return false
	}
	defer s.mu.Unlock()
	now := time.Now()
	s.history.expire(now)
	s.deletions.expire(now)
	s.objects.expireIndexes(now)
	return s.state == stopped && now.Sub(s.stoppedAt) > changeLifetime
}

// Sequence is the number of the last event. It never waits for the lock.
func (s *Store) Sequence() uint64 { return s.totals.sequence.Load() }

// Progress gives the number of the last event, and a resourceVersion up to which every change has a
// number no higher. The version is zero if there is none. Progress never waits for the lock.
func (s *Store) Progress() (sequence, version uint64) {
	version = s.totals.version.Load() // It is written last, so it must be read first.
	return s.totals.sequence.Load(), version
}

// Len counts the objects. It never waits for the lock.
func (s *Store) Len() int64 { return s.totals.objects.Load() }

// Bytes is the size of the objects' JSON. It never waits for the lock.
func (s *Store) Bytes() int64 { return s.totals.bytes.Load() }

// The functions below need the lock.

// put stores doc in place of old, which is nil if the key is new.
func (s *Store) put(old *object, summary protocol.Object, doc document.Document) {
	var before document.Document
	switch {
	case old == nil:
	case old.doc.Summary().UID != summary.UID:
		// Another object has taken the name, so the old one was deleted.
		s.remove(old, old.doc)
	default:
		before = old.doc
		s.objects.remove(old)
	}
	s.objects.add(summary.String(), doc)
	s.record(before, doc)
}

func (s *Store) remove(o *object, last document.Document) {
	s.objects.remove(o)
	s.deletions.add(last.Summary().UID)
	s.record(last, "")
}

func (s *Store) removeAllBut(keys map[string]struct{}) {
	for o := range s.objects.byKey.snapshot().all() {
		if _, kept := keys[o.key]; !kept {
			s.remove(o, o.doc)
		}
	}
}

// record numbers a change, announces it and adds it to the history. The side of the change on
// which the object does not exist is empty.
func (s *Store) record(before, after document.Document) {
	if !s.announcing {
		return
	}
	s.sequence++
	event := protocol.Event{KindID: s.kind, Sequence: s.sequence}
	last := after
	switch {
	case before == "":
		event.Type = protocol.Added
	case after == "":
		event.Type = protocol.Deleted
		last = before
	default:
		event.Type = protocol.Modified
	}
	event.Object = s.describe(last)
	if event.Type == protocol.Modified {
		if old := s.describe(before); !routedAlike(old, event.Object) {
			event.Old = &old
		}
	}
	trace := s.announce(event, last)
	s.history.add(change{sequence: s.sequence, before: before, after: after, trace: trace})
}

func (s *Store) describe(doc document.Document) protocol.Object {
	summary := doc.Summary(s.paths...)
	summary.Labels = doc.Labels()
	return summary
}

// routedAlike reports whether two versions of an object agree in all that routing looks at.
func routedAlike(a, b protocol.Object) bool {
	return a.Owner == b.Owner && maps.Equal(a.Labels, b.Labels) && maps.Equal(a.Fields, b.Fields) &&
		slices.Equal(a.Finalizers, b.Finalizers)
}
