package protocol_test

import (
	"testing"

	"github.com/crdbus/crdbus/internal/protocol"
)

func TestProblemsDecideAControllersState(t *testing.T) {
	stops, degrades := protocol.Problem{Effect: protocol.ProblemStops, Reason: "A"}, protocol.Problem{Reason: "B"}
	waits := func(resource string) protocol.Problem {
		return protocol.Problem{Effect: protocol.ProblemWaits, Resource: resource}
	}
	kind := func(resource string, state protocol.State) protocol.KindStatus {
		return protocol.KindStatus{Kind: protocol.Kind{KindID: protocol.KindID{Resource: resource}, Condition: protocol.Condition{State: state}}}
	}
	for name, c := range map[string]struct {
		byWorker    [][]protocol.Problem
		state       protocol.ControllerState
		shown, held int
	}{
		"no worker":               {nil, protocol.ControllerRunning, 0, 0},
		"degraded":                {[][]protocol.Problem{{degrades}, {degrades}}, protocol.ControllerRunning, 1, 0},
		"one replica still works": {[][]protocol.Problem{{stops}, nil}, protocol.ControllerRunning, 1, 0},
		"every replica stopped":   {[][]protocol.Problem{{stops}, {degrades, stops}}, protocol.ControllerStopped, 2, 3},
		"a kind is missing":       {[][]protocol.Problem{{waits("absent")}}, protocol.ControllerWaiting, 1, 0},
		"the kind has arrived":    {[][]protocol.Problem{{waits("there")}}, protocol.ControllerRunning, 0, 0},
	} {
		status := protocol.ControllerStatus{
			State: protocol.ControllerRunning, Keys: protocol.KeyCounts{Queued: 3},
			Kinds: []protocol.KindStatus{kind("absent", protocol.Absent), kind("there", protocol.Established)},
		}
		status.AddProblems(c.byWorker)
		if status.State != c.state || len(status.Problems) != c.shown || status.Keys.Gated != c.held || status.Keys.Queued != 3-c.held {
			t.Errorf("%s: got %+v", name, status)
		}
	}
}
