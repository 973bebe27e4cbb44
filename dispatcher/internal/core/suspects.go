package core

import (
	"fmt"
	"slices"

	"github.com/crdbus/crdbus/dispatcher/internal/leases"
	"github.com/crdbus/crdbus/internal/protocol"
)

// suspects keeps apart the keys that may be killing their workers. A worker runs one at a time, of
// whichever controller, so its next death shows which key is the cause.
type suspects struct {
	running []*leases.Lease
	// waiting has the suspects that found no worker free of another.
	waiting []waitingSuspect
}

type waitingSuspect struct {
	controller string
	key        protocol.Key
}

func (s *suspects) admits(w *leases.Worker) bool {
	return !slices.ContainsFunc(s.running, func(l *leases.Lease) bool { return w.Lease(l.Token) != nil })
}

// setAside takes a suspect out of the way of the keys behind it, until the next tick.
func (s *suspects) setAside(ctl *controller, key protocol.Key) {
	ctl.queue.Block(key)
	s.waiting = append(s.waiting, waitingSuspect{ctl.name, key})
}

// tickSuspects puts the waiting suspects back in line.
func (c *Core) tickSuspects() {
	s := &c.suspects
	s.running = slices.DeleteFunc(s.running, func(l *leases.Lease) bool { return c.leases.OnKey(l.Controller, l.Key) != l })
	for _, waiting := range s.waiting {
		if ctl := c.controllers.byName[waiting.controller]; ctl != nil {
			ctl.queue.Unblock(waiting.key)
		}
	}
	s.waiting = nil
}

// suspectProblems names the keys that kill their workers, and those that wait to be told apart from them.
func (c *Core) suspectProblems(ctl *controller) (problems []protocol.Problem) {
	if killers := ctl.queue.Killers(); len(killers) > 0 {
		problems = append(problems, protocol.Problem{
			Reason:  "KillsWorkers",
			Message: fmt.Sprintf("workers keep dying while they reconcile %s, which is now tried only rarely", nameSome(killers)),
			Remedy:  "read the log of a worker that died; editing the object, or a new build, tries it again at once",
		})
	}
	if slices.ContainsFunc(c.suspects.waiting, func(waiting waitingSuspect) bool { return waiting.controller == ctl.name }) {
		problems = append(problems, protocol.Problem{
			Reason:  "SuspectKeys",
			Message: "keys that were running when two workers died take turns, one on each worker, to show which is the cause",
		})
	}
	return problems
}

func nameSome(keys []protocol.Key) string {
	if len(keys) == 1 {
		return keys[0].String()
	}
	return fmt.Sprintf("%s and %d more", keys[0], len(keys)-1)
}
