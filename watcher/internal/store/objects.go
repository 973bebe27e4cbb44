package store

import (
	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/document"
)

// objectSet holds the current objects, and keeps every way of finding them in step.
type objectSet struct {
	// byKey has every object, under the zero tag.
	byKey tree
	// byTag has every object under each of its labels, and under its controlling owner.
	byTag   tree
	indexes map[string]*fieldIndex

	bytes      int64
	lastSerial uint64
}

func newObjectSet() objectSet {
	return objectSet{byKey: newTree(), byTag: newTree(), indexes: map[string]*fieldIndex{}}
}

// clear frees everything. Serials go on rising, so that index values which a worker computed
// earlier cannot be mistaken for those of a later object.
func (s *objectSet) clear() {
	empty := newObjectSet()
	empty.lastSerial = s.lastSerial
	*s = empty
}

func (s *objectSet) len() int { return s.byKey.len() }

// get returns nil if there is no such object.
func (s *objectSet) get(key string) *object { return s.byKey.get(key) }

// add stores an object whose key is not in the set.
func (s *objectSet) add(key string, doc document.Document) {
	s.lastSerial++
	o := &object{key: key, doc: doc, serial: s.lastSerial}
	s.bytes += int64(len(doc))
	s.byKey.add(tag{}, o)
	for _, t := range tagsOf(doc) {
		s.byTag.add(t, o)
	}
	for _, index := range s.indexes {
		index.add(o)
	}
}

func (s *objectSet) remove(o *object) {
	s.bytes -= int64(len(o.doc))
	s.byKey.remove(tag{}, o)
	for _, t := range tagsOf(o.doc) {
		s.byTag.remove(t, o)
	}
	for _, index := range s.indexes {
		index.remove(o)
	}
}

// ownerTag never equals a label's tag, because no label has an empty name.
func ownerTag(uid types.UID) tag { return tag{value: string(uid)} }

func tagsOf(doc document.Document) []tag {
	tags := []tag{ownerTag(doc.Summary().Owner.UID)}
	for name, value := range doc.Labels() {
		tags = append(tags, tag{name, value})
	}
	return tags
}
