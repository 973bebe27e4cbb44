package check

import (
	"fmt"
	"slices"

	"github.com/crdbus/crdbus/integration/chaos/history"
)

const (
	minSamples = 4
	// The slack covers idle connections, the kind that comes and goes, and buffers that fill once.
	goroutineSlack = 15
	heapSlack      = 8 << 20
)

// longSeries gives the samples of each process that has enough. A leader holds more than a standby,
// so the two are separate series.
func longSeries(r record) map[history.Process][]history.Process {
	all, long := map[history.Process][]history.Process{}, map[history.Process][]history.Process{}
	for _, round := range r.rounds {
		for _, sample := range round.checkpoint.Processes {
			id := history.Process{Name: sample.Name, PID: sample.PID, Leading: sample.Leading}
			if all[id] = append(all[id], sample); len(all[id]) >= minSamples {
				long[id] = all[id]
			}
		}
	}
	return long
}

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
		if growth(heap) > heapSlack {
			return fmt.Errorf("the heap goal of %s went %v", id.Name, heap)
		}
	}
	return nil
}

func growth(samples []int) int { return slices.Min(samples[len(samples)-2:]) - slices.Max(samples[:2]) }
