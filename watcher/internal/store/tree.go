package store

import (
	"cmp"
	"iter"
	"strings"

	"k8s.io/utils/third_party/forked/golang/btree"
)

// tag is something that objects are found by: a label, an owner or an index value.
type tag struct{ name, value string }

type entry struct {
	tag    tag
	object *object
}

// tree orders objects by tag, and then by key as the API server does. The objects that have one
// tag in one namespace are therefore next to each other.
type tree struct{ entries *btree.BTree[entry] }

func newTree() tree {
	return tree{btree.New(16, func(a, b entry) bool {
		if a.tag == b.tag {
			return a.object.key < b.object.key
		}
		return cmp.Or(strings.Compare(a.tag.name, b.tag.name), strings.Compare(a.tag.value, b.tag.value)) < 0
	})}
}

func (t tree) add(under tag, o *object)    { t.entries.ReplaceOrInsert(entry{under, o}) }
func (t tree) remove(under tag, o *object) { t.entries.Delete(entry{under, o}) }
func (t tree) len() int                    { return t.entries.Len() }

// snapshot makes a copy in constant time, which can then be read without a lock. Making it writes
// to the original, so the caller needs the write lock.
func (t tree) snapshot() tree { return tree{t.entries.Clone()} }

// get finds an object under the zero tag, or returns nil.
func (t tree) get(key string) *object {
	found, _ := t.entries.Get(entry{object: &object{key: key}})
	return found.object
}

// all yields every object under the zero tag.
func (t tree) all() iter.Seq[*object] { return t.each(tag{}, "", "") }

// each yields, in order, the objects under a tag whose keys start with prefix and sort after a key.
func (t tree) each(under tag, prefix, after string) iter.Seq[*object] {
	return func(yield func(*object) bool) {
		first := entry{under, &object{key: max(prefix, after+"\x00")}}
		t.entries.AscendGreaterOrEqual(first, func(next entry) bool {
			return next.tag == under && strings.HasPrefix(next.object.key, prefix) && yield(next.object)
		})
	}
}

// rarest picks a tag that few of the objects with a key prefix have. It counts up to a bound that
// it raises in steps, so its cost follows the rarest tag and not the commonest.
func (t tree) rarest(tags []tag, prefix string) tag {
	for bound := 16; len(tags) > 1; bound *= 4 {
		for _, candidate := range tags {
			if fewerThan(bound, t.each(candidate, prefix, "")) {
				return candidate
			}
		}
	}
	return tags[0]
}

func fewerThan(bound int, objects iter.Seq[*object]) bool {
	count := 0
	for range objects {
		count++
		if count == bound {
			return false
		}
	}
	return true
}
