package cache

import (
	"errors"
	"hash/maphash"
	"reflect"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/topics"
	"github.com/crdbus/crdbus/workers/internal/objects"
)

// ErrEvicted says that an answer left out an object which the cache no longer has. A reading gives it at most once.
var ErrEvicted = errors.New("an object was evicted from the cache")

// Query is a Get or a List.
type Query struct {
	Kind protocol.Kind
	// Type is the struct that each object is decoded into.
	Type reflect.Type
	// A Get has Key. A List has Selection, a text that differs between any two that select differently.
	Key       protocol.Key
	Selection string
	// Topics are touched, all of them, by any change to the answer.
	Topics []topics.Topic
}

type queryName struct {
	key       protocol.Key
	selection string
}

func (q *Query) name() queryName { return queryName{q.Key, q.Selection} }

// Item is one object of an answer: its JSON, or else the cache's decoded copy.
type Item struct {
	Doc document.Document
	// Serial is zero if the object did not come from the watcher.
	Serial uint64
	cached *entry
}

// Exists is false for the item that a Get gives if there is no such object.
func (i Item) Exists() bool { return i.Doc != "" || i.cached != nil }

// Key is the object's key, as protocol.Key prints it.
func (i Item) Key() string {
	if i.cached != nil {
		return i.cached.key
	}
	return i.Doc.Summary().String()
}

// Into replaces all that is in object, which is of the query's type.
func (i Item) Into(object runtime.Object, kind protocol.Kind) error {
	if i.cached == nil {
		return objects.Decode(i.Doc, kind, object)
	}
	copyInto(i.cached.object, object)
	return nil
}

// Reading is one read on its way through the cache. Lookup starts it. Unless that finds the answer, the
// caller goes on with Prepare and Take for each request to the watcher, and ends with Keep.
type Reading struct {
	cache *Cache
	query *Query
	// view is nil if nothing of the kind was cached. earlier is the query's last answer in it, or nil.
	view    *view
	earlier *entry
	// held has those objects of that answer that the cache still has, and complete says that it has all.
	held     []Item
	complete bool
	// uncounted is set for a miss until it leads to a request.
	uncounted bool
	// flight is nil unless others may be waiting for this reading.
	flight   *flight
	confirms bool

	met    Need
	answer protocol.Answer
}

// Lookup gives the cached answer to a query, and its resourceVersion, if that is new enough.
func (c *Cache) Lookup(q *Query, need Need) (_ Reading, items []Item, version uint64, hit bool) {
	r := Reading{cache: c, query: q, view: c.viewOf(&q.Kind)}
	if r.view != nil {
		r.earlier, _ = c.entries.GetIfPresent(r.answerKey())
	}
	if r.earlier != nil {
		r.gather()
	}
	if r.complete {
		version, hit = r.view.stands(q, r.earlier.answered, need)
	}
	if hit {
		c.hits.Add(1)
		return r, r.held, version, true
	}
	r.uncounted = true
	return r, nil, 0, false
}

// Begin starts a reading that uses no cached answer, such as one of several objects. It can be used
// for Prepare and Take.
func (c *Cache) Begin(kind protocol.Kind) Reading {
	return Reading{cache: c, query: &Query{Kind: kind}, view: c.viewOf(&kind)}
}

// Begun is false for the zero Reading.
func (r *Reading) Begun() bool { return r.cache != nil }

// For turns a reading that Begin started, and that has been answered, into that of one query.
func (r Reading) For(q *Query) Reading {
	r.query = q
	if r.view != nil {
		r.earlier, _ = r.cache.entries.GetIfPresent(r.answerKey())
	}
	r.cache.misses.Add(1)
	return r
}

func (r *Reading) answerKey() entryKey {
	return entryKey{view: r.view, goType: r.query.Type, query: r.query.name()}
}

func (r *Reading) objectKey(serial uint64) entryKey {
	return entryKey{view: r.view, goType: r.query.Type, serial: serial}
}

// gather fills held. An object that the cache lacks has most often changed, and been dropped by another
// answer that had it. The watcher sends that one in any case, so the rest are still of use.
func (r *Reading) gather() {
	r.held = make([]Item, 0, len(r.earlier.serials))
	for _, serial := range r.earlier.serials {
		if object, ok := r.cache.entries.GetIfPresent(r.objectKey(serial)); ok {
			r.held = append(r.held, Item{Serial: serial, cached: object})
		}
	}
	r.complete = len(r.held) == len(r.earlier.serials)
}

// Prepare adds to a request what the cache has. Unless the caller needs every object's JSON, the watcher
// then leaves out those that have not changed.
func (r *Reading) Prepare(read *protocol.Read, needsJSON bool) {
	if r.uncounted {
		r.uncounted = false
		r.cache.misses.Add(1)
	}
	r.met, read.Cached = NeedOf(read, time.Now()), protocol.Cached{}
	if r.view == nil {
		return
	}
	read.Cached = r.view.position()
	if len(r.held) > 0 && !needsJSON {
		read.Cached.Answered = r.earlier.answered
	}
}

// Take gives an item for each body of the watcher's answer. One for an object that does not exist is
// zero. After ErrEvicted, go back to Prepare.
func (r *Reading) Take(answer *protocol.Answer, docs []document.Document) (items []Item, _ error) {
	if len(answer.Serials) != len(docs) {
		return nil, protocol.ErrMalformed
	}
	r.answer = *answer
	if r.view != nil && r.view.watch == answer.Watch {
		r.view.advance(answer, r.met)
	} else if r.view != nil {
		r.view, r.earlier, r.held = r.cache.viewFor(&r.query.Kind, answer), nil, nil
	}
	var held map[uint64]Item
	items = make([]Item, len(docs))
	for i, doc := range docs {
		items[i] = Item{Doc: doc, Serial: answer.Serials[i]}
		if doc != "" || items[i].Serial == 0 {
			continue
		}
		if held == nil {
			held = make(map[uint64]Item, len(r.held))
			for _, item := range r.held {
				held[item.Serial] = item
			}
		}
		if items[i] = held[items[i].Serial]; items[i].Exists() {
			continue
		}
		if len(r.held) == 0 {
			return nil, protocol.ErrMalformed
		}
		r.held = nil
		return nil, ErrEvicted
	}
	return items, nil
}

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

// admits counts a Get as repeated only if it found the same version, since the first reconcile of an
// object is usually followed by one for its own write.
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
