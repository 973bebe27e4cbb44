package system

import (
	"slices"
	"strings"
	"time"

	"github.com/crdbus/crdbus/integration/bench/load"
)

// Runs is a part of the journal, in the order of writing.
type Runs []load.Run

// Count returns the number of runs with an outcome.
func (runs Runs) Count(outcome load.Outcome) (count int) {
	for _, run := range runs {
		if run.Outcome == outcome {
			count++
		}
	}
	return count
}

// OfBystanders counts the reconciles of objects that never change.
func (runs Runs) OfBystanders() (count int) {
	for _, run := range runs {
		if strings.HasPrefix(run.Name, bystanderPrefix) {
			count++
		}
	}
	return count
}

// StepsBack counts the reconciles on another build of keys that the newest had already run.
func (runs Runs) StepsBack(newest string) (count int) {
	moved := map[string]time.Time{}
	for _, run := range runs {
		at, onNewest := moved[run.Name]
		switch {
		case run.Build == newest && !onNewest:
			moved[run.Name] = run.Began
		case run.Build != newest && onNewest && run.Began.After(at) && run.Outcome != load.Running:
			count++
		}
	}
	return count
}

// Overlaps counts the reconciles that began while another of the same key had not ended. A
// reconcile whose process was killed never ends, so it means nothing across a kill.
func (runs Runs) Overlaps() (count int) {
	type identity struct {
		name  string
		pid   int
		began int64
	}
	last := map[identity]load.Run{}
	for _, run := range runs {
		last[identity{run.Name, run.PID, run.Began.UnixNano()}] = run
	}
	byName := map[string][]load.Run{}
	for _, run := range last {
		byName[run.Name] = append(byName[run.Name], run)
	}
	for _, ofKey := range byName {
		slices.SortFunc(ofKey, func(a, b load.Run) int { return a.Began.Compare(b.Began) })
		unended, busyUntil := false, time.Time{}
		for _, run := range ofKey {
			if unended || run.Began.Before(busyUntil) {
				count++
			}
			unended = unended || run.Outcome == load.Running
			if run.Ended.After(busyUntil) {
				busyUntil = run.Ended
			}
		}
	}
	return count
}

// Change is an edit or a deletion.
type Change struct {
	Name    string
	SentAt  time.Time
	Deleted bool
}

// Waits gives, in ascending order, the time from each change to the end of the first reconcile that
// carried out it or a later one. It also counts the changes that no reconcile carried out.
func (runs Runs) Waits(changes []Change) (waits []time.Duration, missed int) {
	byName := map[string][]load.Run{}
	for _, change := range changes {
		byName[change.Name] = nil
	}
	for _, run := range runs {
		if earlier, changed := byName[run.Name]; changed {
			byName[run.Name] = append(earlier, run)
		}
	}
	for _, change := range changes {
		ofKey := byName[change.Name]
		if i := slices.IndexFunc(ofKey, change.carriedOutBy); i >= 0 {
			waits = append(waits, ofKey[i].Ended.Sub(change.SentAt))
		} else {
			missed++
		}
	}
	slices.Sort(waits)
	return waits, missed
}

func (c Change) carriedOutBy(run load.Run) bool {
	if c.Deleted {
		return run.Outcome == load.Gone && run.Ended.After(c.SentAt)
	}
	return run.Outcome == load.Done && run.SentAt >= c.SentAt.UnixNano()
}
