package store

import (
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/topics"
)

// objectSet holds the current objects, and keeps every way of finding them in step.
type objectSet struct {
	// byKey has every object, under the zero tag.
	byKey tree
	// byTag has every object under each of its labels, and under its controlling owner.
	byTag   tree
	indexes map[string]*fieldIndex

	bytes    int64
	checksum protocol.Checksum
	// lastSerial counts the changes, and touched says which of them last concerned each topic.
	lastSerial uint64
	touched    topics.Table
}

func newObjectSet() objectSet {
	return objectSet{byKey: newTree(), byTag: newTree(), indexes: map[string]*fieldIndex{}}
}

// clear frees everything. Serials go on rising, so that index values which a worker computed
// earlier cannot be mistaken for those of a later object.
func (s *objectSet) clear() {
	empty := newObjectSet()
	empty.lastSerial = s.lastSerial + 1
	empty.touched.TouchAll(empty.lastSerial)
	*s = empty
}

func (s *objectSet) len() int { return s.byKey.len() }

// get returns nil if there is no such object.
func (s *objectSet) get(key string) *object { return s.byKey.get(key) }

// add stores an object whose key is not in the set, or has just been vacated for it.
func (s *objectSet) add(added parsed) {
	key, doc, tags := added.String(), added.doc, added.tags()
	s.touch(key, tags)
	o := &object{key: key, doc: doc, serial: s.lastSerial, checksum: ChecksumOf(key, added.ResourceVersion)}
	s.checksum += o.checksum
	s.bytes += int64(len(doc))
	s.byKey.add(tag{}, o)
	for _, t := range tags {
		s.byTag.add(t, o)
	}
	for _, index := range s.indexes {
		index.add(o)
	}
}

// remove takes an object out, with the tags that it was added under.
func (s *objectSet) remove(o *object, tags []tag) {
	s.byKey.remove(tag{}, o)
	for _, t := range tags {
		s.byTag.remove(t, o)
	}
	s.discount(o, tags)
}

// vacate is remove for an object whose next version is added at once. It leaves the entries that add will
// overwrite, since taking them out of the trees costs far more than overwriting them.
func (s *objectSet) vacate(o *object, tags []tag, next parsed) {
	for _, t := range tags {
		if !next.has(t) {
			s.byTag.remove(t, o)
		}
	}
	s.discount(o, tags)
}

// discount undoes all that add did outside the trees.
func (s *objectSet) discount(o *object, tags []tag) {
	s.touch(o.key, tags)
	s.checksum -= o.checksum
	s.bytes -= int64(len(o.doc))
	for _, index := range s.indexes {
		index.remove(o)
	}
}

// touch counts a change, and notes the topics of every read that could find the object.
func (s *objectSet) touch(key string, tags []tag) {
	s.lastSerial++
	s.touched.Touch(topics.OfKey(key), s.lastSerial)
	s.touched.Touch(topics.OfOwner(types.UID(tags[0].value)), s.lastSerial)
	namespaces := []string{""}
	if namespace, _, namespaced := strings.Cut(key, "/"); namespaced {
		namespaces = []string{"", namespace}
	}
	for _, namespace := range namespaces {
		s.touched.Touch(topics.OfNamespace(namespace), s.lastSerial)
		for _, label := range tags[1:] {
			s.touched.Touch(topics.OfLabel(namespace, label.name, label.value), s.lastSerial)
		}
	}
}

// news tells a reader's cache what has changed since it last asked.
func (s *objectSet) news(cached protocol.Cached) protocol.CacheNews {
	news := protocol.CacheNews{Serial: s.lastSerial}
	if cached.Watch != (protocol.WatchID{}) {
		news.Touched, news.AllTouched = s.touched.List(cached.Serial)
	}
	return news
}

// ownerTag never equals a label's tag, because no label has an empty name.
func ownerTag(uid types.UID) tag { return tag{value: string(uid)} }

// parsed is a document with its summary and labels, which one change needs several times. Reading them
// takes a pass over the metadata, and managedFields make that half of a typical object.
type parsed struct {
	doc document.Document
	protocol.Object
}

func parse(doc document.Document) parsed { return parsed{doc, describe(doc, nil)} }

// tags gives the tag of the owner, and then those of the labels.
func (p parsed) tags() []tag {
	tags := append(make([]tag, 0, 1+len(p.Labels)), ownerTag(p.Owner.UID))
	for name, value := range p.Labels {
		tags = append(tags, tag{name, value})
	}
	return tags
}

// has reports whether a tag is among those that tags gives.
func (p parsed) has(t tag) bool {
	value, labelled := p.Labels[t.name]
	return t == ownerTag(p.Owner.UID) || (labelled && value == t.value)
}

// withFields describes the object, with the values at paths.
func (p parsed) withFields(paths []string) protocol.Object {
	if len(paths) == 0 {
		return p.Object
	}
	return describe(p.doc, paths)
}
