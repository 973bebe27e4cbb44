package chaos

import (
	"encoding/base64"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/crdbus/crdbus/integration/chaos/check"
	"github.com/crdbus/crdbus/integration/chaos/history"
	"github.com/crdbus/crdbus/integration/chaos/rig"
	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
)

var (
	seed    = flag.Uint64("seed", 275542110, "seed of the faults and the traffic, or 0 for a random one")
	faults  = flag.Int("faults", len(rig.Faults), "how many faults to inject")
	keep    = flag.Bool("keep", false, "keep the history and logs of a run that passes")
	recheck = flag.String("recheck", "", "judge the history kept in this directory, and start nothing")
)

func TestPromisesHoldUnderFaults(t *testing.T) {
	if *recheck != "" {
		judge(t, *recheck)
		return
	}
	seed := *seed
	if seed == 0 {
		seed = rand.Uint64N(1e9) + 1
	}
	dir := runDir(t, seed)
	t.Logf("seed %d", seed)

	plan := NewPlan(seed, *faults)
	totals := Run(t, plan, dir)
	t.Logf("%+v", totals)
	if totals.Faults != *faults {
		t.Errorf("%d faults were injected, not %d", totals.Faults, *faults)
	}
	if len(plan.Rounds) >= spareCycle && totals.FlatProcesses < 3 {
		t.Errorf("only %d processes lived long enough to show a leak", totals.FlatProcesses)
	}
	for name, cases := range map[string]check.Cases{
		"cancellations": totals.Cancellations, "untouched keys": totals.UntouchedKeys, "deletions": totals.Deletions, "steps back": totals.StepsBack,
	} {
		if *faults >= len(rig.Faults) && cases.Judged == 0 {
			t.Errorf("the checker of %s judged nothing, and excused %d cases", name, cases.Excused)
		}
	}
}

// runDir is removed if the run passes.
func runDir(t *testing.T, seed uint64) string {
	root, err := process.Root()
	testbed.Must(t, err)
	parent := filepath.Join(root, "bin", "chaos")
	testbed.Must(t, os.MkdirAll(parent, 0o755))
	dir, err := os.MkdirTemp(parent, fmt.Sprintf("seed-%d-", seed))
	testbed.Must(t, err)
	t.Cleanup(func() {
		if !t.Failed() && !*keep {
			testbed.Must(t, os.RemoveAll(dir))
			return
		}
		t.Logf("the history and logs are kept\nplay it again:  make chaos CHAOS='-seed %d -faults %d'\njudge it again: make chaos CHAOS='-recheck %s'",
			seed, *faults, dir)
	})
	return dir
}

func judge(t *testing.T, dir string) {
	_, err := os.Stat(rig.HistoryPath(dir))
	testbed.Must(t, err)
	file, err := history.Open(rig.HistoryPath(dir))
	testbed.Must(t, err)
	defer file.Close()
	events, err := file.Load()
	testbed.Must(t, err)
	t.Logf("%+v", check.Count(events))
	testbed.Must(t, check.Run(events, check.Converged, check.AtRest, check.Always))
}

func TestASeedDecidesThePlan(t *testing.T) {
	describe := func(plan Plan) (steps []string) {
		for _, round := range plan.Rounds {
			for _, s := range slices.Concat(round.Main, round.Brief) {
				steps = append(steps, fmt.Sprint(round.TrafficSeed, s.Fault.Name, s.Gap, s.Hold, s.Pick, s.AtLeader))
			}
		}
		return steps
	}
	long, short, other := describe(NewPlan(7, 1000)), describe(NewPlan(7, 100)), describe(NewPlan(8, 100))
	if len(long) != 1000 || fmt.Sprint(long[:100]) != fmt.Sprint(short) {
		t.Errorf("a plan of %d faults does not start as the shorter one of its seed", len(long))
	}
	if fmt.Sprint(short) == fmt.Sprint(other) {
		t.Error("two seeds give one plan")
	}
}

func TestAPlanStartsWithEachKindOfFaultOnce(t *testing.T) {
	count := map[history.Fault]int{}
	for _, round := range NewPlan(7, len(rig.Faults)).Rounds {
		for _, step := range slices.Concat(round.Main, round.Brief) {
			count[step.Fault.Name]++
		}
	}
	for _, fault := range rig.Faults {
		if count[fault.Name] != 1 {
			t.Errorf("%s comes %d times", fault.Name, count[fault.Name])
		}
	}
}

// A calm round is played out on paper: the main faults in turn, and every brief one throughout.
func TestACalmRoundExcusesNoReconcileAndNoDeletion(t *testing.T) {
	for _, round := range NewPlan(7, 5000).Rounds {
		if !round.Calm {
			continue
		}
		events := history.History{
			{Type: history.Began, Run: history.Run{ID: "first", Key: history.UntouchedName(0)}},
			{Type: history.Checked, Checkpoint: &history.Checkpoint{Tickets: []string{"ticket"}}},
		}
		var now history.Time
		for _, step := range round.Main {
			now += step.Gap + step.Hold
			events = append(events, history.Event{Type: history.FaultEnded, Effects: step.Fault.Effects, Since: now - step.Hold, At: now})
		}
		for _, step := range round.Brief {
			events = append(events, history.Event{Type: history.FaultEnded, Effects: step.Fault.Effects, At: now})
			if name := step.Fault.Name; name == "watcher-kill" || name == "watcher-sigterm" {
				stopped := history.Host{Replica: fmt.Sprint("watcher-", step.Pick%history.Watchers)}
				events = append(events, history.Event{Type: history.Stopping, Run: history.Run{Host: stopped}})
			}
		}
		totals := check.Count(append(events, history.Event{Type: history.Checked, At: now, Checkpoint: &history.Checkpoint{}}))
		if judged := (check.Cases{Judged: 1}); totals.UntouchedKeys != judged || totals.Deletions != judged {
			t.Fatalf("a round of %s gives %+v", round.Theme, totals)
		}
	}
}

func TestSearchFindsThePlantedValueInAnyForm(t *testing.T) {
	for _, prefix := range []string{"", "a", "ab"} {
		for _, encode := range []func([]byte) string{base64.StdEncoding.EncodeToString, func(b []byte) string { return string(b) }} {
			s := newSearch()
			tap := s.tapOf(history.Logs)()
			fmt.Fprint(tap, encode([]byte("nothing of interest")))
			if found := s.results()[history.Logs]; found.Leak != "" || found.Bytes == 0 {
				t.Fatalf("clean text gives %+v", found)
			}
			text := encode([]byte(prefix + s.value + "!"))
			for i := range len(text) {
				fmt.Fprint(tap, text[i:i+1])
			}
			if s.results()[history.Logs].Leak == "" {
				t.Errorf("missed %q", text)
			}
		}
	}
}
