package client

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	authorizationclient "k8s.io/client-go/kubernetes/typed/authorization/v1"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/cache"
	"github.com/crdbus/crdbus/workers/internal/catalog"
	"github.com/crdbus/crdbus/workers/internal/rights"
)

var errWatcherRefused = errors.New("the watcher cannot serve the kind now")

// watcherSource is the watcher as a source of objects. Every read of it passes through here.
type watcherSource struct {
	watcher    protocol.Watcher
	catalog    *catalog.Copy
	cache      *cache.Cache
	traceOf    func(context.Context) string
	fences     fenceHints
	waiters    waiters
	undeclared undeclaredKinds
	// stopped says that the worker has left the bus, so no watcher will be heard again.
	stopped atomic.Bool

	mu       sync.RWMutex
	declared map[protocol.Ref]bool
}

func newWatcherSource(opts Options, reviews authorizationclient.AuthorizationV1Interface) *watcherSource {
	return &watcherSource{
		watcher: opts.Watcher, catalog: opts.Catalog, cache: opts.Cache, traceOf: opts.TraceOf,
		fences: fenceHints{passed: map[schema.GroupResource]protocol.Fence{}, listed: map[string][]schema.GroupResource{}},
		undeclared: undeclaredKinds{
			reviews: reviews, rights: map[schema.GroupResource]*rights.Rights{}, readAt: map[string]map[protocol.Ref]time.Time{},
		},
		waiters: waiters{changed: opts.WaitsChanged, groups: map[waiter]waiterGroup{}},
	}
}

// Declare replaces the set of kinds that this worker's controllers name. Those, and the ones that a
// reconcile has passed to WakeOn, are the watcher's to answer. For any other, see undeclaredKinds.
func (c *Client) Declare(refs []protocol.Ref) {
	declared := make(map[protocol.Ref]bool, len(refs))
	for _, ref := range refs {
		declared[ref] = true
	}
	c.watcher.mu.Lock()
	defer c.watcher.mu.Unlock()
	c.watcher.declared = declared
}

// Flush waits for the watcher to see some writes, and gives the floors that stand for them from now
// on. A mark whose resource has none among those needs a fence.
func (c *Client) Flush(ctx context.Context, marks []protocol.Mark, trace string) (floors protocol.Floors) {
	if c.catalog.WatcherUp() {
		if flushed, err := c.watcher.watcher.Flush(ctx, protocol.Flush{Marks: marks, Trace: trace}); err == nil {
			return flushed.Floors
		}
	}
	// Whichever watcher answers next can be held to a version. Only a watcher knows that of a deletion.
	for _, mark := range marks {
		if len(mark.Gone) == 0 {
			floors.Raise(mark.GroupResource(), mark.Version)
		}
	}
	return floors
}

// ReadWatcher sends a read as it is, and never falls back on the API server.
func (c *Client) ReadWatcher(ctx context.Context, kind protocol.Kind, read protocol.Read) (protocol.Answer, []document.Document, error) {
	return c.watcher.read(ctx, kind, read)
}

// serves reports whether a caller's reads of a kind are the watcher's to answer, whether or not it can now.
func (w *watcherSource) serves(who caller, kind protocol.Kind) bool {
	return w.isDeclared(kind) || (who.task != nil && who.task.interests.include(kind))
}

func (w *watcherSource) declaredRefs() []protocol.Ref {
	w.mu.RLock()
	defer w.mu.RUnlock()
	return slices.Collect(maps.Keys(w.declared))
}

func (w *watcherSource) isDeclared(kind protocol.Kind) bool {
	w.mu.RLock()
	defer w.mu.RUnlock()
	return w.declared[protocol.RefOf(kind.GroupVersionKind())] ||
		w.declared[protocol.Ref{Group: kind.Group, Version: kind.Version, Resource: kind.Resource}]
}

func (w *watcherSource) read(ctx context.Context, kind protocol.Kind, read protocol.Read) (protocol.Answer, []document.Document, error) {
	read.Kind, read.UID, read.Trace = kind.KindID, kind.UID, w.traceOf(ctx)
	answer, bodies, err := w.watcher.Read(ctx, read)
	switch {
	case errors.Is(err, protocol.ErrMalformed):
	case err != nil:
		answer.Delay = protocol.DelayNoWatcher
	case answer.Refused || answer.Unindexed < 0 || answer.Unindexed > len(bodies):
		err = errWatcherRefused
	default:
		w.fences.notePassed(kind.GroupResource(), read.Fence)
	}
	docs := make([]document.Document, len(bodies))
	for i, body := range bodies {
		docs[i] = document.Document(body)
	}
	return answer, docs, err
}
