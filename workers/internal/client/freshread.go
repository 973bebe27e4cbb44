package client

import (
	"context"
	"errors"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/cache"
)

// maxCacheAge is how long a task may be answered from the cache with no word from the watcher. It is
// what lets a reconcile that polls see a change.
const maxCacheAge = 50 * time.Millisecond

// freshRead is a caller's read of the watcher, whose answer includes all that the caller must see.
type freshRead struct {
	watcher *watcherSource
	who     caller
	kind    protocol.Kind
	read    protocol.Read
	reading cache.Reading
	// needsJSON says that the caller will look into every object, so the cache's decoded ones will not do.
	needsJSON bool
}

// newFreshRead reports false if the API server must answer.
func (w *watcherSource) newFreshRead(who caller, kind protocol.Kind, read protocol.Read) (_ freshRead, ok bool) {
	ok = who.addFreshness(&read, kind.GroupResource())
	return freshRead{watcher: w, who: who, kind: kind, read: read}, ok
}

// lookUp gives the cache's answer if that is new enough. Otherwise ask must follow.
func (f *freshRead) lookUp(query *cache.Query) (items []cache.Item, version uint64, hit bool) {
	need := cache.NeedOf(&f.read, f.earliestAsking())
	if f.reading, items, version, hit = f.watcher.cache.Lookup(query, need); hit {
		return items, version, true
	}
	// The first request waited for may only show that the answer has changed, and the second bring it.
	for range 2 {
		answered := f.reading.Join(need)
		if answered == nil {
			break
		}
		began := time.Now()
		select {
		case <-answered:
			f.who.noteBatchWait(began)
		case <-time.After(maxCacheAge): // That request is held up by something that this read may not need.
			return nil, 0, false
		}
		if f.reading, items, version, hit = f.watcher.cache.Lookup(query, need); hit {
			break
		}
	}
	return items, version, hit
}

// earliestAsking is the earliest time at which the watcher may have been asked. For a task that is when
// its grant came, so one request serves a whole batch of grants. Any other caller may just have learned
// of a change in some other way.
func (f *freshRead) earliestAsking() time.Time {
	now, j := time.Now(), f.who.task
	if j == nil {
		return now
	}
	earliest := now.Add(-maxCacheAge)
	if j.task.ArrivedAt.After(earliest) {
		earliest = j.task.ArrivedAt
	}
	if elapsed := time.Duration(j.lastNews.Load()); elapsed > 0 && j.began.Add(elapsed).After(earliest) {
		earliest = j.began.Add(elapsed)
	}
	return earliest
}

// NoteNews says that ctx's task has been shown something that may be newer than the cache. Its later reads
// are answered from the cache only once the watcher has been asked again.
func (c *Client) NoteNews(ctx context.Context) { c.callers.of(ctx).noteNews() }

// noteNews is NoteNews. Every request to the API server counts, since even a conflict shows something newer.
func (c caller) noteNews() {
	if c.task != nil {
		c.task.lastNews.Store(int64(time.Since(c.task.began)))
	}
}

// noteBatchWait ends a wait for a request that serves a whole batch of grants. A long one is no mere
// round trip, and should slow the worker's intake.
func (c caller) noteBatchWait(began time.Time) {
	if waited := time.Since(began); c.task != nil && waited < maxCacheAge {
		c.task.batchWait.Add(int64(waited))
	}
}

// ask asks the watcher once. If ok is false, the answer's Delay says whether another try may succeed.
func (f *freshRead) ask(ctx context.Context) (_ protocol.Answer, _ []cache.Item, ok bool) {
	defer func() {
		if !ok {
			f.reading.Abandon()
		}
	}()
	w := f.watcher
	if f.kind.Watch == 0 || !w.catalog.WatcherUp() {
		return protocol.Answer{Delay: protocol.DelayNoWatcher}, nil, false
	}
	if f.who.task != nil && !f.read.IsGet() {
		w.fences.noteList(f.who.task.task.Controller, f.kind.GroupResource(), f.read.Fence)
	}
	if !f.reading.Begun() {
		f.reading = w.cache.Begin(f.kind)
	}
	if f.reading.Confirms() {
		defer f.who.noteBatchWait(time.Now())
	}
	return w.readItems(ctx, f.kind, f.read, &f.reading, f.needsJSON)
}

// readItems is read by way of the cache, which every answer brings up to date.
func (w *watcherSource) readItems(ctx context.Context, kind protocol.Kind, read protocol.Read, reading *cache.Reading, needsJSON bool) (_ protocol.Answer, _ []cache.Item, ok bool) {
	reading.Prepare(&read, needsJSON)
	answer, docs, err := w.read(ctx, kind, read)
	if err != nil {
		return answer, nil, false
	}
	items, err := reading.Take(&answer, docs)
	if errors.Is(err, cache.ErrEvicted) {
		return w.readItems(ctx, kind, read, reading, needsJSON)
	}
	return answer, items, err == nil
}
