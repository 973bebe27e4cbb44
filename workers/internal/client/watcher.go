package client

import (
	"context"
	"errors"
	"sync"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/catalog"
)

var errWatcherRefused = errors.New("the watcher cannot serve the kind now")

// watcherSource is the watcher as a source of objects. Every read of it passes through here.
type watcherSource struct {
	watcher protocol.Watcher
	catalog *catalog.Copy
	traceOf func(context.Context) string

	mu       sync.RWMutex
	declared map[protocol.Ref]bool
}

// Declare replaces the set of kinds that this worker's controllers name. Only those, and the ones
// that a reconcile has passed to WakeOn, are read from the watcher.
func (c *Client) Declare(refs []protocol.Ref) {
	declared := make(map[protocol.Ref]bool, len(refs))
	for _, ref := range refs {
		declared[ref] = true
	}
	c.watcher.mu.Lock()
	defer c.watcher.mu.Unlock()
	c.watcher.declared = declared
}

// Flush waits for the watcher to see some writes, and reports whether it has.
func (c *Client) Flush(ctx context.Context, marks []protocol.Mark, trace string) bool {
	if !c.catalog.WatcherUp() {
		return false
	}
	flushed, err := c.watcher.watcher.Flush(ctx, protocol.Flush{Marks: marks, Trace: trace})
	return err == nil && flushed.Seen
}

// ReadWatcher sends a read as it is, and never falls back on the API server.
func (c *Client) ReadWatcher(ctx context.Context, kind protocol.Kind, read protocol.Read) (protocol.Answer, []document.Document, error) {
	return c.watcher.read(ctx, kind, read)
}

// serves reports whether a caller's reads of a kind should be put to the watcher.
func (w *watcherSource) serves(who caller, kind protocol.Kind) bool {
	if kind.Watch == 0 || !w.catalog.WatcherUp() {
		return false
	}
	return w.isDeclared(kind) || (who.task != nil && who.task.interests.include(kind))
}

func (w *watcherSource) isDeclared(kind protocol.Kind) bool {
	w.mu.RLock()
	defer w.mu.RUnlock()
	return w.declared[protocol.RefOf(kind.GroupVersionKind())] ||
		w.declared[protocol.Ref{Group: kind.Group, Version: kind.Version, Resource: kind.Resource}]
}

// readFresh reads for a caller, whose writes the answer includes. ok is false if the API server must answer instead.
func (w *watcherSource) readFresh(ctx context.Context, who caller, kind protocol.Kind, read protocol.Read) (_ protocol.Answer, _ []document.Document, ok bool) {
	read.Mark, read.Fence, ok = who.freshness(kind.GroupResource())
	if !ok {
		return protocol.Answer{}, nil, false
	}
	answer, docs, err := w.read(ctx, kind, read)
	return answer, docs, err == nil
}

func (w *watcherSource) read(ctx context.Context, kind protocol.Kind, read protocol.Read) (protocol.Answer, []document.Document, error) {
	read.Kind, read.UID, read.Trace = kind.KindID, kind.UID, w.traceOf(ctx)
	answer, bodies, err := w.watcher.Read(ctx, read)
	if err == nil && (answer.Refused || len(answer.Unindexed) > len(bodies)) {
		err = errWatcherRefused
	}
	docs := make([]document.Document, len(bodies))
	for i, body := range bodies {
		docs[i] = document.Document(body)
	}
	return answer, docs, err
}
