package main

import (
	"context"
	"runtime"
	"runtime/metrics"
	"sync"
	"testing"
	"time"
)

func TestOnlyASmallHeapIsCollectedLessOften(t *testing.T) {
	t.Setenv("GOGC", "")
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { keepHeapHeadroom(ctx) })
	defer running.Wait()
	defer cancel()
	await := func(what string, reached func(percent uint64) bool) {
		t.Helper()
		percent := []metrics.Sample{{Name: "/gc/gogc:percent"}}
		for giveUpAt := time.Now().Add(time.Minute); time.Now().Before(giveUpAt); {
			runtime.GC()
			if metrics.Read(percent); reached(percent[0].Value.Uint64()) {
				return
			}
		}
		t.Fatalf("%s has a GOGC of %d", what, percent[0].Value.Uint64())
	}
	raised := func(percent uint64) bool { return percent > defaultGCPercent }

	await("a small heap", raised)
	large := make([]byte, 2*heapHeadroom)
	await("a large heap", func(percent uint64) bool { return percent == defaultGCPercent })
	runtime.KeepAlive(large)
	await("a heap that has shrunk", raised)
}
