package protocol

import "slices"

// Effect is what a Problem does to its controller.
type Effect string

// The effects of a problem.
const (
	// ProblemDegrades leaves the controller at work.
	ProblemDegrades Effect = ""
	// ProblemInforms is worth showing, but may be as it should be.
	ProblemInforms Effect = "Informs"
	// ProblemWaits says that reconciles can do little until the kind Resource, which the controller
	// declares but does not require, is usable. That kind's own state is the explanation.
	ProblemWaits Effect = "Waits"
	// ProblemStops says that the worker takes none of the controller's keys.
	ProblemStops Effect = "Stops"
)

// Problem is something wrong with a controller that only its workers can know.
type Problem struct {
	Effect  Effect `json:"effect,omitempty"`
	Reason  string `json:"reason,omitempty"`
	Message string `json:"message,omitempty"`
	Remedy  string `json:"remedy,omitempty"`
	// Resource is the kind concerned, as plural.group, if there is one.
	Resource string `json:"resource,omitempty"`
	// Finalizer is one that objects of the controller's kind carry, and that nothing will remove.
	Finalizer string `json:"finalizer,omitempty"`
}

// Stops reports whether a worker with these problems takes none of the controller's keys.
func Stops(problems []Problem) bool {
	return slices.ContainsFunc(problems, func(p Problem) bool { return p.Effect == ProblemStops })
}

// AddProblems completes a status with what each of the controller's live workers has reported,
// which may be nothing. Call it last. Of the problems with one reason and kind, it keeps the first.
func (s *ControllerStatus) AddProblems(byWorker [][]Problem) {
	stopped := len(byWorker) > 0
	for _, problems := range byWorker {
		stopped = stopped && Stops(problems)
		for _, problem := range problems {
			known := slices.ContainsFunc(s.Problems, func(p Problem) bool { return p.Reason == problem.Reason && p.Resource == problem.Resource })
			waits := problem.Effect == ProblemWaits
			if known || waits && !s.lacks(problem.Resource) {
				continue
			}
			s.Problems = append(s.Problems, problem)
			if waits && s.State == ControllerRunning {
				s.State = ControllerWaiting
			}
		}
	}
	if stopped {
		s.State = ControllerStopped
		s.Keys.Gated += s.Keys.Queued
		s.Keys.Queued = 0
		if slices.ContainsFunc(s.Problems, func(p Problem) bool { return p.Finalizer != "" }) {
			s.Keys = KeyCounts{} // the controller has gone, so its kind's objects do not wait for it
		}
	}
}

func (s *ControllerStatus) lacks(resource string) bool {
	return slices.ContainsFunc(s.Kinds, func(k KindStatus) bool { return !k.State.Usable() && k.GroupResource().String() == resource })
}
