package workers

import (
	"context"
	"time"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

// readAhead fetches the objects of keys that were granted together in one request, since nearly
// every reconcile starts by reading its own. It starts after the grant, so it is as fresh as P4 asks.
type readAhead struct {
	done chan struct{}
	kind protocol.Kind
	// docs lacks the keys that did not fit in the answer, and has "" for those with no object.
	docs map[protocol.Key]document.Document
}

func (c *controller) readAhead(ctx context.Context, tasks []*task) {
	ahead, read := &readAhead{done: make(chan struct{})}, protocol.Read{}
	for _, t := range tasks {
		t.ahead, read.Keys, read.Fence = ahead, append(read.Keys, t.Key), read.Fence.Later(t.Fence)
	}
	go func() {
		defer close(ahead.done)
		w := c.worker
		w.kinds.reach(ctx, tasks[0].catalog)
		kind, current := w.kinds.lookup(c.spec.Sources[0].Ref)
		if !current || kind.Watch == 0 || kind.IsSecret() {
			return
		}
		read.Filter = w.scope.filter(kind)
		if _, docs, err := w.readWatcher(ctx, kind, read); err == nil && len(docs) <= len(read.Keys) {
			ahead.kind, ahead.docs = kind, make(map[protocol.Key]document.Document, len(docs))
			for i, doc := range docs {
				ahead.docs[read.Keys[i]] = doc
			}
		}
	}()
}

// takeReadAhead serves only a task's first request, and only if that comes soon. After any other,
// the reconciler may know of something newer.
func (s *session) takeReadAhead(ctx context.Context, kind protocol.Kind, key protocol.Key) (document.Document, bool) {
	t := s.task
	if t == nil || t.ahead == nil || t.Key != key || s.requests.Load() != 1 || time.Since(t.arrivedAt) > prefetchPatience {
		return "", false
	}
	select {
	case <-t.ahead.done:
	case <-ctx.Done():
		return "", false
	}
	doc, ok := t.ahead.docs[key]
	return doc, ok && t.ahead.kind.KindID == kind.KindID && t.ahead.kind.UID == kind.UID
}
