package workers

import "github.com/crdbus/crdbus/internal/protocol"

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
	w.leases.SetProblems(w.qualify(controller), problems)
}
