package writes

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
)

// bypassAfterUnmarked is how long reads outside a task go to the API server after a write that the
// watcher may lack. Only tasks are given fences, so outside them time has to do instead.
const bypassAfterUnmarked = 10 * time.Second

// Background is the writes that are made outside any task, as by a webhook. It never closes, so it
// turns each mark into a floor once the watcher has seen it. It is safe for concurrent use.
type Background struct {
	written notify.Signal

	mu sync.Mutex
	effects
	floors protocol.Floors
}

// NewBackground makes an empty Background.
func NewBackground() *Background { return &Background{written: notify.NewSignal()} }

// Add takes the effect of a write.
func (b *Background) Add(resource schema.GroupResource, effect Effect) {
	b.mu.Lock()
	b.add(resource, effect)
	b.mu.Unlock()
	b.written.Send()
}

// MarkFor is like Log.MarkFor, except that after a write with no mark, ok is false only for bypassAfterUnmarked.
func (b *Background) MarkFor(resource schema.GroupResource) (_ protocol.Mark, floor uint64, ok bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	at, unmarked := b.unmarkedAt[resource]
	return b.marks[resource], b.floors.Of(resource), !unmarked || time.Since(at) > bypassAfterUnmarked
}

// Run flushes marks until ctx ends. flush gives the floors that stand for those that it could flush.
func (b *Background) Run(ctx context.Context, flush func(context.Context, []protocol.Mark) protocol.Floors) {
	for {
		select {
		case <-b.written:
		case <-ctx.Done():
			return
		}
		b.mu.Lock()
		marks := slices.Collect(maps.Values(b.marks))
		b.mu.Unlock()
		if len(marks) > 0 {
			floors := flush(ctx, marks)
			b.drop(marks, floors)
		}
	}
}

// drop forgets what was flushed, and keeps what has been written since the flush began.
func (b *Background) drop(flushed []protocol.Mark, floors protocol.Floors) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.floors.RaiseAll(floors)
	for _, old := range flushed {
		resource := old.GroupResource()
		mark := b.marks[resource]
		mark.Gone = mark.Gone[len(old.Gone):]
		if mark.Version == old.Version && len(mark.Gone) == 0 {
			delete(b.marks, resource)
		} else {
			b.marks[resource] = mark
		}
		if floors.Of(resource) == 0 {
			b.addUnmarked(resource)
		}
	}
}
