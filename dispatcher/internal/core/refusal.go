package core

import (
	"maps"
	"slices"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// refusalMemory is how long status names a refused worker after its last heartbeat.
const refusalMemory = 3 * time.Second

var (
	workerTooOld = protocol.Problem{
		Reason:  "WorkerTooOld",
		Message: "a worker is built on an older crdbus SDK than this dispatcher works with, so it gets no work",
		Remedy:  "build the operator with the SDK of the dispatcher's release, and roll it out",
	}
	dispatcherTooOld = protocol.Problem{
		Reason:  "DispatcherTooOld",
		Message: "a worker is built on a newer crdbus SDK than this dispatcher works with, so it gets no work",
		Remedy:  "upgrade crdbus's watcher and dispatcher",
	}
)

// refusals remembers, by controller, that a worker with another revision of the protocol asks to run it.
// Nothing else in the core knows of such a worker.
type refusals map[string]refusal

type refusal struct {
	problem protocol.Problem
	heardAt time.Time
}

// refuse completes the reply to such a worker. It confirms no declaration, so each heartbeat names the controllers.
func (r refusals) refuse(heartbeat *protocol.Heartbeat, reply *protocol.HeartbeatReply, now time.Time) {
	problem := workerTooOld
	if heartbeat.Protocol > protocol.Revision {
		problem = dispatcherTooOld
	}
	reply.Rejected = map[string]string{}
	for _, spec := range heartbeat.Controllers {
		if spec.Valid() {
			r[spec.Name] = refusal{problem: problem, heardAt: now}
			reply.Rejected[spec.Name] = problem.Message + ": " + problem.Remedy
		}
	}
	for _, listed := range heartbeat.Leases {
		reply.Refused = append(reply.Refused, listed.Token)
	}
}

func (r refusals) expire(now time.Time) {
	maps.DeleteFunc(r, func(_ string, refused refusal) bool { return now.Sub(refused.heardAt) > refusalMemory })
}

// addTo shows a refused worker in its controller's status.
func (r refusals) addTo(status *protocol.ControllerStatus) {
	refused, ok := r[status.Name]
	if !ok {
		return
	}
	status.Problems = append(status.Problems, refused.problem)
	if status.Workers == 0 {
		status.State, status.Message = protocol.ControllerRefused, refused.problem.Message
	}
}

// onlyRefused describes the controllers that no worker but a refused one has declared.
func (c *Core) onlyRefused() (statuses []protocol.ControllerStatus) {
	for _, name := range slices.Sorted(maps.Keys(c.refused)) {
		if c.controllers.declared(name) == nil {
			status := protocol.ControllerStatus{Name: name}
			c.refused.addTo(&status)
			statuses = append(statuses, status)
		}
	}
	return statuses
}
