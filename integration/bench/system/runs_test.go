package system

import (
	"slices"
	"testing"
	"time"

	"github.com/crdbus/crdbus/integration/bench/load"
)

func at(second int64) time.Time { return time.Unix(second, 0) }

func run(name string, began, ended int64, outcome load.Outcome) load.Run {
	r := load.Run{Name: name, Began: at(began), Outcome: outcome, SentAt: at(began).UnixNano()}
	if outcome != load.Running {
		r.Ended = at(ended)
	}
	return r
}

func TestAChangeWaitsForAReconcileThatSawItAndSucceeded(t *testing.T) {
	runs := Runs{
		run("edited", 1, 4, load.Done), run("edited", 4, 5, load.Failed), run("edited", 6, 7, load.Done),
		run("cancelled", 3, 4, load.Cancelled),
		run("deleted", 0, 1, load.Gone), run("deleted", 2, 3, load.Gone),
		run("lost", 2, 3, load.Done),
	}
	waits, missed := runs.Waits([]Change{
		{Name: "edited", SentAt: at(2)}, {Name: "cancelled", SentAt: at(2)},
		{Name: "deleted", SentAt: at(2), Deleted: true}, {Name: "lost", SentAt: at(2), Deleted: true},
	})
	if !slices.Equal(waits, []time.Duration{time.Second, 5 * time.Second}) || missed != 2 {
		t.Fatalf("waits %v, %d missed", waits, missed)
	}
}

func TestOverlaps(t *testing.T) {
	for name, c := range map[string]struct {
		runs Runs
		want int
	}{
		"in turn":         {Runs{run("a", 1, 0, load.Running), run("a", 1, 2, load.Cancelled), run("a", 3, 0, load.Running)}, 0},
		"different keys":  {Runs{run("a", 1, 5, load.Done), run("b", 2, 3, load.Done)}, 0},
		"within another":  {Runs{run("a", 2, 3, load.Done), run("a", 4, 5, load.Done), run("a", 1, 6, load.Done)}, 2},
		"one never ended": {Runs{run("a", 1, 0, load.Running), run("a", 3, 0, load.Running)}, 1},
	} {
		if got := c.runs.Overlaps(); got != c.want {
			t.Errorf("%s: %d overlaps, want %d", name, got, c.want)
		}
	}
}

func TestOnlyAnOldBuildAfterTheNewIsAStepBack(t *testing.T) {
	on := func(build, name string, began int64) load.Run {
		return load.Run{Name: name, Build: build, Began: at(began), Outcome: load.Done}
	}
	runs := Runs{on("old", "a", 1), on("new", "a", 2), on("old", "b", 3), on("old", "a", 4), on("new", "a", 5)}
	if got := runs.StepsBack("new"); got != 1 {
		t.Fatalf("%d steps back", got)
	}
}
