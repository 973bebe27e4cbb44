package watcher

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

type phase int

const (
	outdated phase = iota // nothing is served until a list that has yet to start
	filling               // a list is under way
	serving
	stopped
)

// object is one revision of an object. It never changes.
type object struct {
	key      string
	doc      document.Document
	revision uint64
}

// store holds one kind's objects, and numbers and announces their changes.
type store struct {
	kind protocol.KindID
	// announce is called under the lock, so events leave in order. It returns the trace context.
	announce func(protocol.Event, document.Document) string

	// These follow sequence, the number of objects and bytes, for those who must not wait for the lock.
	announced     atomic.Uint64
	count, stored atomic.Int64

	mu    sync.RWMutex
	phase phase
	// announcing is false until the first list, whose objects are not news, unless the kind is new.
	announcing bool
	// custom kinds can change content without changing version, when their schema changes.
	custom bool
	// distrustedSince is set while bodies may have been pruned by an old schema.
	distrustedSince *time.Time
	stoppedAt       time.Time
	paths           []string

	objects postings // every object, under the zero term
	terms   postings // by label and by controlling owner
	indexes map[string]*fieldIndex
	history history
	bytes   int64

	version, sequence, revision uint64
	proven                      protocol.Fence
	// changed is made by a waiter, and closed by the next change.
	changed chan struct{}
}

func newStore(kind protocol.KindID, announce func(protocol.Event, document.Document) string) *store {
	return &store{kind: kind, announce: announce, objects: newPostings(), terms: newPostings()}
}

// update runs change under the lock and wakes the waiters. A stopped store no longer changes.
func (s *store) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.phase == stopped {
		return
	}
	change()
	s.announced.Store(s.sequence)
	s.count.Store(int64(s.objects.tree.Len()))
	s.stored.Store(s.bytes)
	if s.changed != nil {
		close(s.changed)
		s.changed = nil
	}
}

// await reports whether done, which runs under the lock, came true in time.
func (s *store) await(ctx context.Context, patience time.Duration, done func() bool) bool {
	var expired <-chan time.Time
	for {
		s.mu.Lock()
		if done() {
			s.mu.Unlock()
			return true
		}
		if s.changed == nil {
			s.changed = make(chan struct{})
		}
		changed := s.changed
		s.mu.Unlock()
		if expired == nil {
			expired = time.After(patience)
		}
		select {
		case <-changed:
		case <-expired:
			return false
		case <-ctx.Done():
			return false
		}
	}
}

// apply takes one watch event, and returns the store's size in bytes.
func (s *store) apply(doc document.Document, deleted bool) (bytes int64) {
	summary := doc.Summary()
	s.update(func() {
		s.version = protocol.ParseVersion(summary.ResourceVersion)
		old := s.objects.get(summary.String())
		if !deleted {
			s.put(old, summary, doc)
		} else if old != nil {
			s.remove(old, doc)
		}
		bytes = s.bytes
	})
	return bytes
}

// replace takes a list that was started after fence was heard of.
func (s *store) replace(docs []document.Document, version uint64, fence protocol.Fence) {
	s.update(func() {
		if s.version != 0 {
			// A list hides changes that were undone, and objects that came and went.
			s.sequence++
		}
		listed := make(map[string]struct{}, len(docs))
		for _, doc := range docs {
			summary := doc.Summary()
			key := summary.String()
			listed[key] = struct{}{}
			old := s.objects.get(key)
			if old == nil || (old.doc != doc && (s.custom || old.doc.Summary().ResourceVersion != summary.ResourceVersion)) {
				s.put(old, summary, doc)
			}
		}
		for o := range s.objects.snapshot().each(term{}, "", "") {
			if _, ok := listed[o.key]; !ok {
				s.remove(o, o.doc)
			}
		}
		s.version, s.proven, s.announcing = version, fence, true
	})
}

func (s *store) put(old *object, summary protocol.Object, doc document.Document) {
	if old != nil && old.doc.Summary().UID != summary.UID {
		s.remove(old, old.doc)
		old = nil
	}
	var before document.Document
	if old != nil {
		before = old.doc
		s.unlink(old)
	}
	s.revision++
	o := &object{key: summary.String(), doc: doc, revision: s.revision}
	s.bytes += int64(len(doc))
	s.objects.add(term{}, o)
	for _, t := range termsOf(doc) {
		s.terms.add(t, o)
	}
	for _, index := range s.indexes {
		index.unindexed[o] = struct{}{}
	}
	s.record(before, doc)
}

func (s *store) remove(o *object, last document.Document) {
	s.unlink(o)
	s.history.bury(last.Summary().UID)
	s.record(last, "")
}

func (s *store) unlink(o *object) {
	s.bytes -= int64(len(o.doc))
	s.objects.remove(term{}, o)
	for _, t := range termsOf(o.doc) {
		s.terms.remove(t, o)
	}
	for _, index := range s.indexes {
		index.forget(o)
	}
}

func (s *store) record(before, after document.Document) {
	if !s.announcing {
		return
	}
	s.sequence++
	event, doc := protocol.Event{Type: protocol.Modified, KindID: s.kind, Sequence: s.sequence}, after
	switch {
	case before == "":
		event.Type = protocol.Added
	case after == "":
		event.Type, doc = protocol.Deleted, before
	}
	event.Object = s.describe(doc)
	if event.Type == protocol.Modified {
		now, old := event.Object, s.describe(before)
		if old.Owner != now.Owner || !maps.Equal(old.Labels, now.Labels) || !maps.Equal(old.Fields, now.Fields) ||
			!slices.Equal(old.Finalizers, now.Finalizers) {
			event.Old = &old
		}
	}
	s.history.add(change{sequence: s.sequence, before: before, after: after, trace: s.announce(event, doc)})
}

func (s *store) describe(doc document.Document) protocol.Object {
	summary := doc.Summary(s.paths...)
	summary.Labels = doc.Labels()
	return summary
}

// stop ends the store. If its kind is gone, so are the objects whose deletion it has yet to see.
func (s *store) stop(kindGone bool) {
	s.update(func() {
		if kindGone {
			for o := range s.objects.snapshot().each(term{}, "", "") {
				s.remove(o, o.doc)
			}
		}
		s.clear()
		s.phase, s.stoppedAt = stopped, time.Now()
	})
}

// drop frees the objects without saying that they were deleted.
func (s *store) drop() { s.update(s.clear) }

func (s *store) clear() {
	s.objects, s.terms, s.indexes, s.bytes, s.announcing = newPostings(), newPostings(), nil, 0, false
}

// tidy drops what has aged, and reports whether the store itself can go. It leaves a busy store
// for the next time, since taking in a long list must hold up no other kind.
func (s *store) tidy(now time.Time) bool {
	if !s.mu.TryLock() {
		return false
	}
	defer s.mu.Unlock()
	s.history.expire(now)
	maps.DeleteFunc(s.indexes, func(_ string, index *fieldIndex) bool { return now.Sub(index.usedAt) > indexLifetime })
	return s.phase == stopped && now.Sub(s.stoppedAt) > changeLifetime
}

func (s *store) setPhase(p phase)        { s.update(func() { s.phase = p }) }
func (s *store) setPaths(paths []string) { s.update(func() { s.paths = paths }) }
func (s *store) advance(version uint64)  { s.update(func() { s.version = max(s.version, version) }) }

func (s *store) setProven(fence protocol.Fence) {
	s.update(func() { s.proven = s.proven.Later(fence) })
}

func (s *store) distrustBodies(since *time.Time) { s.update(func() { s.distrustedSince = since }) }

// trustBodies undoes the distrustBodies that had the same argument, and not a later one.
func (s *store) trustBodies(since *time.Time) {
	s.update(func() {
		if s.distrustedSince == since {
			s.distrustedSince = nil
		}
	})
}

func (s *store) provenThrough(fence protocol.Fence) bool {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.proven.Compare(fence) >= 0
}

func (s *store) lastVersion() uint64 {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.version
}

// holdsExactly needs the lock. versions maps each key to its resourceVersion.
func (s *store) holdsExactly(versions map[string]string) bool {
	if s.objects.tree.Len() != len(versions) {
		return false
	}
	for o := range s.objects.each(term{}, "", "") {
		if versions[o.key] != o.doc.Summary().ResourceVersion {
			return false
		}
	}
	return true
}

// hasSeen needs the lock. A no-op write sends no event, so versions are compared, never awaited.
func (s *store) hasSeen(mark protocol.Mark) bool {
	return s.version >= mark.Version && s.history.buriedAll(mark.Gone)
}
