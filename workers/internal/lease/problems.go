package lease

import (
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/crdbus/crdbus/internal/protocol"
)

// maxProblemBytes bounds a problem's message, which every heartbeat carries.
const maxProblemBytes = 1024

// SetProblems replaces what heartbeats say is wrong with a controller, from the next one on. While
// one of the problems stops the controller, the worker does not offer to take its keys.
func (h *Holder) SetProblems(controller string, problems []protocol.Problem) {
	h.problems.set(controller, problems)
}

// problemSet holds the problems of each controller. Its zero value is empty.
type problemSet struct {
	mu           sync.Mutex
	byController map[string][]protocol.Problem
}

func (s *problemSet) set(controller string, problems []protocol.Problem) {
	problems = slices.Clone(problems)
	for i, problem := range problems {
		problems[i].Message = strings.ToValidUTF8(problem.Message[:min(len(problem.Message), maxProblemBytes)], "")
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byController == nil {
		s.byController = map[string][]protocol.Problem{}
	}
	s.byController[controller] = problems
	if len(problems) == 0 {
		delete(s.byController, controller)
	}
}

// withWaitsOf gives every problem, by controller, followed by that controller's waits.
func (s *problemSet) withWaitsOf(controllers []Controller) map[string][]protocol.Problem {
	all := map[string][]protocol.Problem{}
	s.mu.Lock()
	maps.Copy(all, s.byController)
	s.mu.Unlock()
	for _, c := range controllers {
		if len(c.Waits) > 0 {
			all[c.Spec.Name] = slices.Concat(all[c.Spec.Name], c.Waits)
		}
	}
	return all
}
