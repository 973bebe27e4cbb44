package check

import (
	"fmt"
	"slices"
	"strings"

	"github.com/crdbus/crdbus/integration/chaos/history"
)

const (
	minSamples = 4
	// The slack covers idle connections, the kind that comes and goes, and buffers that fill once.
	goroutineSlack = 15
	heapSlack      = 8 << 20
	// historyPerChange is the heap goal that a watcher may gain for each recorded change, since it
	// keeps an hour of history, with the last body of each deleted object.
	historyPerChange = 3 << 10
)

// sample is a process at a checkpoint, with the number of changes that had been recorded by then.
type sample struct {
	history.Process
	changes int
}

// longSeries gives the samples of each process that has enough. A leader holds more than a standby,
// so the two are separate series.
func longSeries(r record) map[history.Process][]sample {
	all, long := map[history.Process][]sample{}, map[history.Process][]sample{}
	changes := 0
	for _, round := range r.rounds {
		for i := range round.events {
			if typ := round.events[i].Type; typ == history.Edited || typ == history.Wrote {
				changes++
			}
		}
		for _, process := range round.checkpoint.Processes {
			id := history.Process{Name: process.Name, PID: process.PID, Leading: process.Leading}
			if all[id] = append(all[id], sample{process, changes}); len(all[id]) >= minSamples {
				long[id] = all[id]
			}
		}
	}
	return long
}

func isWatcher(replica string) bool { return strings.HasPrefix(replica, "watcher") }

// flat compares the lower of the last two samples with the higher of the first two, so that a
// burst of work is not taken for a leak.
func flat(r record) error {
	for id, samples := range longSeries(r) {
		var goroutines, heap []int
		for _, sample := range samples {
			goroutines, heap = append(goroutines, sample.Goroutines), append(heap, sample.HeapGoal)
		}
		if growth(goroutines) > goroutineSlack {
			return fmt.Errorf("the goroutines of %s went %v", id.Name, goroutines)
		}
		allowed := heapSlack
		if isWatcher(id.Name) {
			allowed += historyPerChange * (samples[len(samples)-2].changes - samples[1].changes)
		}
		if growth(heap) > allowed {
			return fmt.Errorf("the heap goal of %s went %v", id.Name, heap)
		}
	}
	return nil
}

func growth(samples []int) int { return slices.Min(samples[len(samples)-2:]) - slices.Max(samples[:2]) }
