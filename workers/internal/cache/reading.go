package cache

import (
	"errors"
	"time"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

// ErrEvicted says that an answer left out an object which the cache no longer has. A reading gives it at most once.
var ErrEvicted = errors.New("an object was evicted from the cache")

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
	// uncounted says that Lookup missed. That counts only once a request is made, since Join may yet spare it.
	uncounted bool
	// flight is nil unless others may be waiting for this reading.
	flight *flight
	// confirms says that the request is expected only to show that the cached answer still stands.
	confirms bool

	// met is what the latest request asked the watcher to satisfy, and answer is what came back.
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
	read.Cached = r.view.cached()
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
