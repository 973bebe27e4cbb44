package main

import (
	"context"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"

	"github.com/crdbus/crdbus/internal/notify"
)

const (
	// heapHeadroom is the least that the heap may grow by between two collections.
	heapHeadroom = 48 << 20
	// smallestHeap is the size below which Go's collector paces itself as if the heap had that size.
	smallestHeap     = 4 << 20
	defaultGCPercent = 100
)

// withHeapHeadroom adds keepHeapHeadroom to a role, for as long as that runs.
func withHeapHeadroom(run func(context.Context) error) func(context.Context) error {
	return func(ctx context.Context) error {
		var keeping sync.WaitGroup
		defer keeping.Wait()
		ctx, stop := context.WithCancel(ctx)
		defer stop()
		keeping.Go(func() { keepHeapHeadroom(ctx) })
		return run(ctx)
	}
}

// keepHeapHeadroom spaces the collections of a small heap out, until ctx ends. A worker or a dispatcher keeps
// little and allocates much, so by default a burst of syncs would collect every few dozen. GOMEMLIMIT still
// applies, and a GOGC in the environment is left alone.
func keepHeapHeadroom(ctx context.Context) {
	if os.Getenv("GOGC") != "" {
		return
	}
	defer debug.SetGCPercent(defaultGCPercent)
	collected := notify.NewSignal()
	// Go applies the percentage to the sum of these.
	kept := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/stack:bytes"}, {Name: "/gc/scan/globals:bytes"}}
	for {
		metrics.Read(kept)
		var bytes uint64
		for _, sample := range kept {
			bytes += sample.Value.Uint64()
		}
		debug.SetGCPercent(gcPercentFor(bytes))
		// The next collection frees this object. Being a pointer keeps it from sharing its memory with others.
		runtime.AddCleanup(new(*byte), notify.Signal.Send, collected)
		select {
		case <-ctx.Done():
			return
		case <-collected:
		}
	}
}

func gcPercentFor(keptBytes uint64) int {
	return max(defaultGCPercent, int(100*heapHeadroom/max(keptBytes, smallestHeap)))
}
