// Package lineage tells which piece of work a goroutine belongs to, for calls that have no context
// to say so. It guarantees:
//
//   - A goroutine belongs to the work that it entered, or that its creator belonged to, at any depth.
//   - No other goroutine does, however many pieces of work run at once.
//
// It rests on profiler labels, which are the only state that a goroutine passes on to those that it
// starts. Code that sets labels of its own, with pprof.Do, belongs to no work until it restores them.
package lineage

import (
	"context"
	"runtime/pprof"
	"sync"
	"unsafe"
)

// currentLabels gives the identity of the calling goroutine's labels. Package pprof has no function
// that reads them. The runtime keeps this one for outside callers: see go.dev/issue/67401.
//
//go:linkname currentLabels runtime/pprof.runtime_getProfLabel
func currentLabels() unsafe.Pointer

// Registry holds a value for each piece of work under way. Its zero value is ready for concurrent use.
type Registry[T any] struct {
	mu       sync.Mutex
	byLabels map[unsafe.Pointer]T
}

// Enter makes the calling goroutine, and those that it starts, belong to work until it calls leave.
// The labels also appear in CPU profiles. The returned context has them, so that pprof.Do restores them.
func (r *Registry[T]) Enter(ctx context.Context, labels pprof.LabelSet, work T) (_ context.Context, leave func()) {
	labelled := pprof.WithLabels(ctx, labels)
	pprof.SetGoroutineLabels(labelled)
	id := currentLabels()

	r.mu.Lock()
	defer r.mu.Unlock()
	if r.byLabels == nil {
		r.byLabels = map[unsafe.Pointer]T{}
	}
	r.byLabels[id] = work
	return labelled, func() {
		pprof.SetGoroutineLabels(ctx)
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.byLabels, id)
	}
}

// Current gives the work that the calling goroutine belongs to, or the zero value.
func (r *Registry[T]) Current() T {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.byLabels[currentLabels()]
}
