package cache

import (
	"hash/maphash"
	"reflect"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/objects"
)

// Keep takes the final answer to the query, in order, and caches it if it is worth that. It puts cached
// objects in place of JSON where it can. An object that does not decode is left for Into to report.
func (r *Reading) Keep(items []Item) {
	defer r.Abandon()
	if r.earlier == nil && !r.admits(items) {
		r.reuse(items)
		return
	}
	if r.view == nil {
		r.view = r.cache.viewFor(&r.query.Kind, &r.answer)
	}
	if r.view == nil {
		return
	}
	r.reuse(items)
	if !r.decodeAll(items) {
		return
	}
	key := r.answerKey()
	// The names may be parts of something long, such as a message of grants, which they would keep in memory.
	key.query.key = cloneKey(key.query.key)
	answer := &entry{answered: r.answer.Serial, serials: make([]uint64, len(items)), bytes: allocated(8*len(items)) + heapSize(reflect.ValueOf(key.query))}
	for i := range items {
		answer.serials[i] = items[i].Serial
	}
	r.cache.entries.Set(key, answer)
	r.dropReplaced(answer)
}

func cloneKey(key protocol.Key) protocol.Key {
	return protocol.Key{Namespace: strings.Clone(key.Namespace), Name: strings.Clone(key.Name)}
}

// KeepOne is Keep for a Get, whose object may not exist.
func (r *Reading) KeepOne(item Item) Item {
	if !item.Exists() {
		r.Keep(nil)
		return item
	}
	items := []Item{item}
	r.Keep(items)
	return items[0]
}

// admits reports whether a query that is not cached yet should be: it must have been made before. A Get
// counts as repeated only if it found the same version, since the first reconcile of an object is usually
// followed by one for its own write.
func (r *Reading) admits(items []Item) bool {
	read := struct {
		kind   protocol.KindID
		name   queryName
		serial uint64
	}{kind: r.query.Kind.KindID, name: r.query.name()}
	size := 0
	for _, item := range items {
		size += len(item.Doc)
		if r.query.Selection == "" {
			read.serial = item.Serial
		}
	}
	// An answer that would push out most of the cache could not stay whole itself.
	fits := int64(size) <= r.cache.maxBytes/2
	return fits && r.cache.door.seenBefore(maphash.Comparable(r.cache.seed, read)) && r.cache.canCopy(r.query.Type)
}

// reuse spares decoding the objects that other answers have brought into the cache.
func (r *Reading) reuse(items []Item) {
	for i := range items {
		if r.view != nil && items[i].cached == nil {
			items[i].cached, _ = r.cache.entries.GetIfPresent(r.objectKey(items[i].Serial))
		}
	}
}

// decodeAll reports whether it has put every item in the cache. It stops once the items fill the cache,
// because they keep their objects alive even if those are evicted.
func (r *Reading) decodeAll(items []Item) (ok bool) {
	room := r.cache.maxBytes
	for _, item := range items {
		if item.cached != nil {
			room -= item.cached.weight()
		}
	}
	for i := range items {
		if items[i].cached != nil {
			continue
		}
		if room <= 0 || !r.decode(&items[i]) {
			return false
		}
		room -= items[i].cached.weight()
	}
	return true
}

func (r *Reading) decode(item *Item) (ok bool) {
	value := reflect.New(r.query.Type)
	object := value.Interface().(runtime.Object)
	if objects.Decode(item.Doc, r.query.Kind, object) != nil {
		return false
	}
	// The key is cloned because it is a part of the JSON, all of which it would keep in memory.
	key := strings.Clone(item.Key())
	item.cached = &entry{key: key, object: object, bytes: allocated(len(key)) + heapSize(value)}
	r.cache.entries.Set(r.objectKey(item.Serial), item.cached)
	return true
}

// dropReplaced frees the objects that have left a query's answer. They have changed or gone, so no
// other answer can use them either.
func (r *Reading) dropReplaced(answer *entry) {
	if r.earlier == nil || r.earlier.answered > answer.answered || slices.Equal(r.earlier.serials, answer.serials) {
		return
	}
	current := slices.Sorted(slices.Values(answer.serials))
	for _, serial := range r.earlier.serials {
		if _, kept := slices.BinarySearch(current, serial); !kept {
			r.cache.entries.Invalidate(r.objectKey(serial))
		}
	}
}
