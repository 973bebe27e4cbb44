package workers

import (
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/crdbus/crdbus/internal/protocol"
)

// maxProblemBytes keeps heartbeats small.
const maxProblemBytes = 1024

// Problem is something wrong with a whole controller that crdbus cannot see for itself, such as a
// bad setting. crdbus status and crdbus why show its Reason (one CamelCase word), Message and
// Remedy to everyone, so they must not quote a Secret.
type Problem = protocol.Problem

// The effects of a Problem.
const (
	// ProblemDegrades, the default, leaves the controller at work.
	ProblemDegrades = protocol.ProblemDegrades
	// ProblemWaits shows the controller as waiting while the declared kind Resource is not usable.
	ProblemWaits = protocol.ProblemWaits
	// ProblemStops has this worker take none of the controller's keys. They go to other replicas, or wait.
	ProblemStops = protocol.ProblemStops
)

// SetProblems replaces what this worker reports of a controller, from its next heartbeat. It may be
// called before the controller is declared, and with no problems it clears them.
func (w *Worker) SetProblems(controller string, problems ...Problem) {
	w.problems.set(w.qualify(controller), problems)
}

// problemSet holds the problems of each controller. Its zero value is empty.
type problemSet struct {
	mu sync.Mutex
	// byController is replaced and never modified, so heartbeats can share it.
	byController map[string][]Problem
}

func (s *problemSet) set(controller string, problems []Problem) {
	problems = slices.Clone(problems)
	for i, problem := range problems {
		problems[i].Message = strings.ToValidUTF8(problem.Message[:min(len(problem.Message), maxProblemBytes)], "")
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if slices.Equal(s.byController[controller], problems) {
		return
	}
	changed := map[string][]Problem{controller: problems}
	for name, others := range s.byController {
		if name != controller {
			changed[name] = others
		}
	}
	maps.DeleteFunc(changed, func(_ string, problems []Problem) bool { return len(problems) == 0 })
	s.byController = changed
}

func (s *problemSet) all() map[string][]Problem {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.byController
}
