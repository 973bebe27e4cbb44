package client

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/cache"
	"github.com/crdbus/crdbus/workers/internal/scope"
)

// readAheadLifetime is how long after its grant a task may still be given an object that was read
// ahead. An older one would be correct too, but more likely to end in a write conflict.
const readAheadLifetime = 200 * time.Millisecond

// ReadAhead fetches the objects of keys that were granted together in one request, since nearly
// every reconcile starts by reading its own. The request follows the grant and carries its floor and fences,
// so the objects are as fresh as those of any read that the reconciles could make first.
type ReadAhead struct {
	watcher  *watcherSource
	scope    scope.Scope
	ref      protocol.Ref
	revision protocol.CatalogRevision
	floors   protocol.Floors
	tasks    []protocol.Task

	// done is closed once the fields below it are final.
	done    chan struct{}
	kind    protocol.Kind
	reading cache.Reading
	// items lacks the keys that were left out or did not fit in the answer.
	items map[protocol.Key]cache.Item
}

// NewReadAhead prepares to fetch the objects of some tasks of one kind. revision and floors are those of their
// grant. The tasks' first reads wait for Fetch, which must be called exactly once.
func (c *Client) NewReadAhead(ref protocol.Ref, tasks []protocol.Task, revision protocol.CatalogRevision, floors protocol.Floors) *ReadAhead {
	return &ReadAhead{watcher: c.watcher, scope: c.scoped.scope, ref: ref, revision: revision, floors: floors, tasks: tasks, done: make(chan struct{})}
}

// request leaves out the tasks whose fences would make the others wait.
func (r *ReadAhead) request(resource schema.GroupResource) protocol.Read {
	shared := r.tasks[0].FenceFor(resource)
	for i := range r.tasks {
		if fence := r.tasks[i].FenceFor(resource); fence.Compare(shared) < 0 {
			shared = fence
		}
	}
	latest := shared.Later(r.watcher.fences.passedBy(resource))
	read := protocol.Read{Floor: floorAt(r.revision, r.floors.Of(resource))}
	for i := range r.tasks {
		if fence := r.tasks[i].FenceFor(resource); fence.Compare(latest) <= 0 {
			read.Keys, read.Fence = append(read.Keys, r.tasks[i].Key), read.Fence.Later(fence)
		}
	}
	return read
}

// Fetch makes the request. If that fails, each task reads its object by itself.
func (r *ReadAhead) Fetch(ctx context.Context) {
	defer close(r.done)
	r.watcher.catalog.Reach(ctx, r.revision)
	kind, current := r.watcher.catalog.Lookup(r.ref)
	if !current || kind.Watch == 0 {
		return
	}
	read := r.request(kind.GroupResource())
	var err error
	if read.Filter, _, err = r.scope.WatcherFilter(kind); err != nil {
		return
	}
	r.reading = r.watcher.cache.Begin(kind)
	_, items, ok := r.watcher.readItems(ctx, kind, read, &r.reading, true)
	if !ok || len(items) > len(read.Keys) {
		return
	}
	r.kind = kind
	r.items = make(map[protocol.Key]cache.Item, len(items))
	for i, item := range items {
		r.items[read.Keys[i]] = item
	}
}

// takeReadAhead serves only a task's first request, and only if that comes soon. After any other
// request, the reconciler may know of something newer.
func (j *Journal) takeReadAhead(ctx context.Context, query *cache.Query) (cache.Item, bool) {
	ahead := j.task.ReadAhead
	if ahead == nil || j.task.Key != query.Key || j.requests.Load() != 1 || time.Since(j.task.ArrivedAt) > readAheadLifetime {
		return cache.Item{}, false
	}
	if !j.await(ctx, ahead) {
		return cache.Item{}, false
	}
	item, ok := ahead.items[query.Key]
	if !ok || ahead.kind.KindID != query.Kind.KindID || ahead.kind.UID != query.Kind.UID {
		return cache.Item{}, false
	}
	reading := ahead.reading.For(query)
	return reading.KeepOne(item), true
}

// await reports whether a read-ahead is done. It nearly always is, so that is tried first: ctx.Done would
// make a channel for each task.
func (j *Journal) await(ctx context.Context, ahead *ReadAhead) (done bool) {
	select {
	case <-ahead.done:
		return true
	default:
	}
	began := time.Now()
	select {
	case <-ahead.done:
		j.batchWait.Add(int64(time.Since(began)))
		return true
	case <-ctx.Done():
		return false
	}
}
