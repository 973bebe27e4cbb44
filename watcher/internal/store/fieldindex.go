package store

import (
	"maps"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	// indexLifetime is how long an index that nobody reads is kept.
	indexLifetime = 24 * time.Hour
	// Once a kind's indexes take more than indexBudget bytes, one that nobody has read for indexRest
	// gives way. One in use never does, since building it again would read the whole kind.
	indexBudget = 256 << 20
	indexRest   = 10 * time.Minute
	// maxIndexes bounds the work that one change causes.
	maxIndexes = 1024
	// These estimate what an object and a value cost an index, besides the value's text.
	bytesPerObject, bytesPerValue = 48, 80
)

// fieldIndex holds the values that one Go index function gave. The function runs in the workers,
// so a new or changed object stays unindexed until a worker has read it and posted its values.
type fieldIndex struct {
	byValue    tree
	values     map[*object][]string
	unindexed  map[*object]struct{}
	usedAt     time.Time
	valueBytes int
}

func (x *fieldIndex) bytes() int {
	return (len(x.values)+len(x.unindexed))*bytesPerObject + x.valueBytes
}

func (x *fieldIndex) add(o *object) { x.unindexed[o] = struct{}{} }

func (x *fieldIndex) remove(o *object) {
	for _, value := range x.values[o] {
		x.byValue.remove(tag{value: value}, o)
		x.valueBytes -= bytesPerValue + len(value)
	}
	delete(x.values, o)
	delete(x.unindexed, o)
}

// setValues indexes an object, unless that has been done already.
func (x *fieldIndex) setValues(o *object, values []string) {
	if _, waiting := x.unindexed[o]; !waiting {
		return
	}
	delete(x.unindexed, o)
	if len(x.unindexed) == 0 {
		// Ranging over an emptied map costs as much as when it was full.
		x.unindexed = map[*object]struct{}{}
	}
	if len(values) > 0 {
		x.values[o] = values
	}
	for _, value := range values {
		x.byValue.add(tag{value: value}, o)
		x.valueBytes += bytesPerValue + len(value)
	}
}

// someUnindexed returns unindexed objects until their size reaches maxBytes, and counts the rest.
// Zero means no bound.
func (x *fieldIndex) someUnindexed(maxBytes int) (objects []*object, rest int) {
	size := 0
	for o := range x.unindexed {
		if maxBytes > 0 && size >= maxBytes {
			break
		}
		objects = append(objects, o)
		size += len(o.doc)
	}
	return objects, len(x.unindexed) - len(objects)
}

// useIndex returns an index, which it makes on first use. If there are too many, the one that has
// been unused for longest gives way.
func (s *objectSet) useIndex(name string) *fieldIndex {
	index := s.indexes[name]
	if index == nil {
		if len(s.indexes) == maxIndexes {
			delete(s.indexes, s.longestUnusedIndex())
		}
		index = &fieldIndex{byValue: newTree(), values: map[*object][]string{}, unindexed: map[*object]struct{}{}}
		for o := range s.byKey.all() {
			index.add(o)
		}
		s.indexes[name] = index
	}
	index.usedAt = time.Now()
	return index
}

func (s *objectSet) longestUnusedIndex() string {
	var oldest string
	for name, index := range s.indexes {
		if oldest == "" || index.usedAt.Before(s.indexes[oldest].usedAt) {
			oldest = name
		}
	}
	return oldest
}

func (s *objectSet) expireIndexes(now time.Time) {
	maps.DeleteFunc(s.indexes, func(_ string, index *fieldIndex) bool { return now.Sub(index.usedAt) > indexLifetime })
	total := 0
	for _, index := range s.indexes {
		total += index.bytes()
	}
	for total > indexBudget {
		name := s.longestUnusedIndex()
		if now.Sub(s.indexes[name].usedAt) < indexRest {
			return
		}
		total -= s.indexes[name].bytes()
		delete(s.indexes, name)
	}
}

// PostIndex takes the index values of those objects that are as a worker read them, from this store
// or from another watcher's.
func (s *Store) PostIndex(name string, entries []protocol.IndexEntry) {
	s.mu.Lock()
	defer s.mu.Unlock()
	index := s.objects.useIndex(name)
	for _, entry := range entries {
		if o := s.objects.get(entry.Key.String()); o != nil && s.isAsRead(o, entry) {
			index.setValues(o, entry.Values)
		}
	}
}

// isAsRead needs the lock. The JSON of a built-in object differs between a list and a watch, so its
// resourceVersion counts too. That of a custom object does not: a new schema can change the object and keep it.
func (s *Store) isAsRead(o *object, entry protocol.IndexEntry) bool {
	if !s.custom && !s.unordered && o.doc.Summary().ResourceVersion == entry.ResourceVersion {
		return true
	}
	return o.doc.Checksum() == entry.Checksum
}
