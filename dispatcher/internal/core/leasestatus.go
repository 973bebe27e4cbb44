package core

import (
	"fmt"
	"slices"
	"time"

	"github.com/crdbus/crdbus/dispatcher/internal/leases"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	// A reconcile is named in status once it has run for longReconcile. That may be as it should be, so
	// it counts as a fault only after stuckReconcile.
	longReconcile  = 10 * time.Second
	stuckReconcile = 10 * time.Minute
	// noticeableWait keeps out of status the waits that are usually over in a moment.
	noticeableWait = time.Second
)

// addLeaseProblems says why a controller's keys wait for workers, and names those that have run for long.
func (c *Core) addLeaseProblems(ctl *controller, status *protocol.ControllerStatus) {
	if problem, waits := c.grantsWaitFor(ctl); waits {
		status.Problems = append(status.Problems, problem)
		if problem.Effect == protocol.ProblemStops && status.State == protocol.ControllerRunning {
			status.State = protocol.ControllerWaiting
		}
	}
	status.Problems = append(status.Problems, c.runningProblems(ctl)...)
	c.refused.addTo(status)
}

// grantsWaitFor gives the reason why a controller's workers, or some of them, get no keys yet.
func (c *Core) grantsWaitFor(ctl *controller) (_ protocol.Problem, waits bool) {
	if c.now.Sub(c.takeover.started) < noticeableWait {
		return protocol.Problem{}, false
	}
	if c.takeover.blind {
		return protocol.Problem{
			Effect: protocol.ProblemStops, Reason: "AwaitingOldLeases",
			Message: "the last dispatcher left no list of its workers, so keys wait until any lease that it gave has run out",
		}, true
	}
	if awaited := c.awaitedBy(ctl); !ctl.takenOver && len(awaited) > 0 {
		return protocol.Problem{
			Effect: protocol.ProblemStops, Reason: "AwaitingWorker",
			Message: fmt.Sprintf("the dispatcher has changed, and worker %s has yet to say which keys it holds; "+
				"keys wait until it does, or until its leases have run out", awaited[0]),
		}, true
	}
	problem := protocol.Problem{
		Effect: protocol.ProblemStops, Reason: "AwaitingRoster",
		Message: "a worker gets keys only once the dispatcher has noted it in its Lease, and the API server has yet to store that",
		Remedy:  "check that the API server is answering",
	}
	for _, r := range ctl.replicas {
		switch {
		case !r.responsive(c.now):
		case r.worker.Enrolled(ctl.name):
			problem.Effect = protocol.ProblemDegrades
		case c.now.Sub(r.worker.EnrolledAt) >= noticeableWait:
			waits = true
		}
	}
	return problem, waits
}

// runningProblems names the oldest of the keys that have each kind of trouble.
func (c *Core) runningProblems(ctl *controller) (problems []protocol.Problem) {
	var silent, hung, long []*leases.Lease
	for l := range c.leases.OnKeys(ctl.name) {
		switch {
		case c.silent(l):
			silent = append(silent, l)
		case l.Hung:
			hung = append(hung, l)
		case c.now.Sub(l.Started) >= longReconcile:
			long = append(long, l)
		}
	}
	if len(silent) > 0 {
		problems = append(problems, protocol.Problem{
			Reason:  "WorkerSilent",
			Message: nameOldest(silent) + " stays with that worker, which is silent, until it answers or the lease runs out",
		})
	}
	if len(hung) > 0 {
		problems = append(problems, protocol.Problem{
			Reason:  "ReconcileHung",
			Message: nameOldest(hung) + " goes on although its context has ended, and its key runs nowhere else meanwhile",
			Remedy:  "restart that worker, and make the reconciler return when its context ends",
		})
	}
	if len(long) > 0 {
		problem := protocol.Problem{Reason: "LongReconcile", Remedy: "if it is stuck, restart that worker, and give the controller a Timeout"}
		threshold := stuckReconcile
		if c.now.Sub(oldest(long).Started) < stuckReconcile {
			problem.Effect, threshold = protocol.ProblemInforms, longReconcile
		}
		problem.Message = fmt.Sprintf("%s has run for over %s", nameOldest(long), threshold)
		problems = append(problems, problem)
	}
	return problems
}

func (c *Core) silent(l *leases.Lease) bool {
	return c.leases.Worker(l.Worker).Silence(c.now) >= noticeableWait
}

func oldest(among []*leases.Lease) *leases.Lease {
	return slices.MinFunc(among, func(a, b *leases.Lease) int { return a.Token.Compare(b.Token) })
}

func nameOldest(among []*leases.Lease) string {
	l := oldest(among)
	return fmt.Sprintf("the reconcile of %s on worker %s", l.Key, l.Worker)
}

// addWorker says in the record of a running key who has it, and how that is going.
func (c *Core) addWorker(record *protocol.KeyRecord) {
	if l := c.leases.OnKey(record.Controller, record.Key); l != nil {
		record.Worker, record.StartedAt, record.Hung, record.WorkerSilent = l.Worker, l.Started, l.Hung, c.silent(l)
	}
}
