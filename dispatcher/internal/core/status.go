package core

import (
	"slices"
	"strings"
	"time"

	"github.com/crdbus/crdbus/dispatcher/internal/queue"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	sampleSize = 5
	// settleTime is how long a new leader says that it is still learning of its controllers.
	settleTime = time.Second
)

// Status describes every controller, in time that does not grow with the number of keys queued.
func (c *Core) Status() protocol.Status {
	status := protocol.Status{
		Epoch:     c.takeover.epoch,
		Settled:   !c.takeover.awaitingHeld(c.now) && (c.takeover.first || c.now.Sub(c.takeover.started) > settleTime),
		WatcherUp: c.now.Sub(c.watcherHeardAt) < protocol.PulseSilence,
	}
	for ctl := range c.controllers.allDeclared() {
		status.Controllers = append(status.Controllers, c.describe(ctl))
	}
	status.Controllers = append(status.Controllers, c.onlyRefused()...)
	slices.SortFunc(status.Controllers, func(a, b protocol.ControllerStatus) int { return strings.Compare(a.Name, b.Name) })
	return status
}

func (c *Core) describe(ctl *controller) protocol.ControllerStatus {
	newest := ctl.sources.Newest()
	status := protocol.ControllerStatus{
		Name: ctl.name, State: protocol.ControllerRunning, Message: newest.Refusal(), Workers: c.liveWorkers(ctl),
		Keys: ctl.queue.Counts(), Kinds: ctl.sources.Kinds(ctl.queue.ParkedOn()), Claim: newest.Claim,
		Failures: ctl.queue.Failures(sampleSize), Finalizers: slices.Clone(ctl.sources.Finalizers()),
	}
	switch open := ctl.sources.Open(); {
	case newest.Refusal() != "" && !open:
		status.State = protocol.ControllerRefused
	case status.Workers == 0:
		status.State = protocol.ControllerNoWorker
	case !open:
		status.State = protocol.ControllerWaiting
	}
	if status.Message == "" {
		status.Message = newest.RoutingError()
	}
	unclaimed, values := newest.Unclaimed()
	status.Keys.Unclaimed, status.UnclaimedValues = unclaimed, values[:min(len(values), sampleSize)]
	for i := range status.Failures {
		c.addWorker(&status.Failures[i])
	}
	c.addUndeclaredKinds(&status)
	c.addLeaseProblems(ctl, &status)
	status.Problems = append(status.Problems, c.rolloutProblems(ctl)...)
	status.Problems = append(status.Problems, c.suspectProblems(ctl)...)
	status.Problems = append(status.Problems, c.replayProblems(ctl)...)
	status.AddProblems(c.problemsOf(ctl))
	return status
}

// problemsOf has an element for each of the controller's live workers, those of the newest build first.
// It leaves out the workers of a build that has given way.
func (c *Core) problemsOf(ctl *controller) (byWorker [][]protocol.Problem) {
	for _, build := range slices.Backward(ctl.sources.Builds()) {
		for _, r := range ctl.replicas {
			if r.build == build && !ctl.sources.Superseded(build) && r.worker.Alive(build.Lease, c.now) {
				byWorker = append(byWorker, r.worker.Problems[ctl.name])
			}
		}
	}
	return byWorker
}

// Explain says what each controller of a kind is doing with one object.
func (c *Core) Explain(question protocol.Explain) (answer protocol.Explanation) {
	for ctl := range c.controllers.allDeclared() {
		kind := ctl.sources.Newest().Kind()
		if kind.Group != question.Group || kind.Resource != question.Resource || !ctl.sources.Covers(question.Key.Namespace) {
			continue
		}
		if record, ok := c.explain(ctl, question.Key); ok {
			answer.Keys = append(answer.Keys, record)
		}
	}
	return answer
}

func (c *Core) explain(ctl *controller, key protocol.Key) (_ protocol.KeyRecord, ok bool) {
	record, ok := ctl.queue.Record(key)
	if !ok {
		state, ok := ctl.sources.RestingState(key)
		return protocol.KeyRecord{Controller: ctl.name, Key: key, State: state}, ok
	}
	c.addWorker(&record)
	if turn, inLine := ctl.queue.Peek(key); inLine && record.State == protocol.KeyQueued && !turn.Deleting {
		if missing := c.missingForAudience(ctl, turn); len(missing) > 0 {
			record.State, record.WaitsFor = protocol.KeyGated, missing
		}
	}
	return record, true
}

// missingForAudience gives the kinds that a key waits for if every build that may have it is gated. The
// controller as a whole may still be running, on another build.
func (c *Core) missingForAudience(ctl *controller, turn queue.Turn) (missing []protocol.Ref) {
	audience, _ := c.audience(ctl, turn)
	for _, build := range ctl.sources.Builds() {
		if !ctl.sources.Includes(audience, build) {
			continue
		}
		if len(build.WaitsFor()) == 0 {
			return nil
		}
		missing = build.WaitsFor()
	}
	return missing
}

// Measure is what metrics show of a controller. The counts are those of this term.
type Measure struct {
	protocol.ControllerStatus
	queue.Tally
	LeasesLost, Resyncs int64
	// OldestHeld is how long the first of its gated or parked keys has waited.
	OldestHeld time.Duration
}

// Measures describes every controller. Unlike Status, it visits each key of one that has held keys.
func (c *Core) Measures() (measures []Measure) {
	for ctl := range c.controllers.allDeclared() {
		measures = append(measures, Measure{
			ControllerStatus: c.describe(ctl), Tally: ctl.queue.Tally(),
			LeasesLost: ctl.leasesLost, Resyncs: ctl.resyncs, OldestHeld: ctl.queue.OldestHeld(c.now),
		})
	}
	return measures
}
