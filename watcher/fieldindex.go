package watcher

import (
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	indexLifetime = 24 * time.Hour
	maxIndexes    = 32
)

// fieldIndex holds what one Go index function gave. The function runs in workers, so a changed
// object stays unindexed until a worker has read it and posted its values.
type fieldIndex struct {
	byValue   postings
	values    map[*object][]string
	unindexed map[*object]struct{}
	usedAt    time.Time
}

func (x *fieldIndex) forget(o *object) {
	for _, value := range x.values[o] {
		x.byValue.remove(term{value: value}, o)
	}
	delete(x.values, o)
	delete(x.unindexed, o)
}

// index needs the lock. It makes the index on first use, in place of the least used if it must.
func (s *store) index(name string) *fieldIndex {
	index := s.indexes[name]
	if index == nil {
		if len(s.indexes) == maxIndexes {
			s.dropLeastUsedIndex()
		}
		index = &fieldIndex{byValue: newPostings(), values: map[*object][]string{}, unindexed: map[*object]struct{}{}}
		for o := range s.objects.each(term{}, "", "") {
			index.unindexed[o] = struct{}{}
		}
		if s.indexes == nil {
			s.indexes = map[string]*fieldIndex{}
		}
		s.indexes[name] = index
	}
	index.usedAt = time.Now()
	return index
}

func (s *store) dropLeastUsedIndex() {
	var oldest string
	for name, index := range s.indexes {
		if oldest == "" || index.usedAt.Before(s.indexes[oldest].usedAt) {
			oldest = name
		}
	}
	delete(s.indexes, oldest)
}

// post takes the values of those objects that have not changed since the worker read them.
func (s *store) post(values protocol.IndexValues) {
	s.mu.Lock()
	defer s.mu.Unlock()
	index := s.indexes[values.Index]
	if index == nil {
		return
	}
	for _, entry := range values.Entries {
		o := s.objects.get(entry.Key.String())
		if _, waiting := index.unindexed[o]; !waiting || o.revision != entry.Serial {
			continue
		}
		delete(index.unindexed, o)
		if len(entry.Values) > 0 {
			index.values[o] = entry.Values
		}
		for _, value := range entry.Values {
			index.byValue.add(term{value: value}, o)
		}
	}
	if len(index.unindexed) == 0 {
		// Ranging over an emptied map costs as much as when it was full.
		index.unindexed = map[*object]struct{}{}
	}
}
