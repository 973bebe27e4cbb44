package queue_test

import (
	"testing"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

func (f *fixture) change(generation int64, gone bool) {
	f.Wake(protocol.Wake{Key: key("a"), UID: "1", Generation: generation, Gone: gone}, f.now)
}

// runAndEnd waits out an ordinary back-off, and runs the key with the given outcome.
func (f *fixture) runAndEnd(outcome protocol.Outcome, meanwhile func()) {
	f.t.Helper()
	f.now = f.now.Add(policy.MaxBackoff)
	f.expectStarts(anyRoom, "a")
	meanwhile()
	f.Finish(&protocol.Report{Lease: protocol.Lease{Key: key("a")}, Outcome: outcome, Error: "oops"}, policy, f.now)
}

func nothing() {}

func TestOnlyAnEditEndsTheBackoffOfAKeyThatKills(t *testing.T) {
	for name, test := range map[string]struct {
		during, after func(*fixture)
		starts        string
	}{
		"nothing":                {},
		"a child's change":       {after: func(f *fixture) { f.wake("a") }},
		"a change of its status": {during: func(f *fixture) { f.change(1, false) }, after: func(f *fixture) { f.change(1, false) }},
		"an edit":                {after: func(f *fixture) { f.change(2, false) }, starts: "a"},
		"an edit during the run": {during: func(f *fixture) { f.change(2, false) }, starts: "a"},
		"its deletion":           {after: func(f *fixture) { f.change(1, true) }, starts: "a"},
		"a new build":            {after: func(f *fixture) { f.RetryNow(f.now) }, starts: "a"},
		"the back-off's end":     {after: func(f *fixture) { f.now = f.now.Add(2 * time.Minute) }, starts: "a"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			do := func(step func(*fixture)) {
				if step != nil {
					step(f)
				}
			}
			f.change(1, false)
			f.runAndEnd(protocol.Died, nothing)
			f.runAndEnd(protocol.Died, nothing)
			f.runAndEnd(protocol.Died, func() { do(test.during) })
			if killers := f.Killers(); len(killers) != 1 {
				t.Fatalf("after three deaths the killers are %v", killers)
			}
			f.now = f.now.Add(time.Minute)
			do(test.after)
			f.expectStarts(anyRoom, test.starts)
		})
	}
}

func TestARunThatItsWorkerSurvivesClearsASuspect(t *testing.T) {
	f := newFixture(t)
	f.wake("a")
	for _, step := range []struct {
		outcome protocol.Outcome
		suspect bool
	}{{protocol.Died, false}, {protocol.Died, true}, {protocol.Failed, false}, {protocol.Died, false}} {
		f.runAndEnd(step.outcome, nothing)
		if f.Suspect(key("a")) != step.suspect {
			t.Fatalf("after %+v, Suspect is %t", step, !step.suspect)
		}
	}
}
