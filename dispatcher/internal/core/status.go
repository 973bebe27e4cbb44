package core

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	sampleSize = 5
	// meetingTime is how long a new leader waits for the workers to introduce themselves.
	meetingTime = time.Second
)

// Status describes every controller, in time that does not grow with the number of keys queued.
func (c *Core) Status() protocol.Status {
	status := protocol.Status{
		Epoch:     c.epoch,
		Settled:   !c.awaitingHeld() && (!c.successor || c.now.Sub(c.started) > meetingTime),
		WatcherUp: c.now.Sub(c.watcherHeardAt) < protocol.PulseSilence,
	}
	for _, ctl := range c.ordered {
		if ctl.newest() != nil {
			status.Controllers = append(status.Controllers, c.describe(ctl))
		}
	}
	slices.SortFunc(status.Controllers, func(a, b protocol.ControllerStatus) int { return strings.Compare(a.Name, b.Name) })
	return status
}

func (c *Core) describe(ctl *controller) protocol.ControllerStatus {
	newest := ctl.newest()
	status := protocol.ControllerStatus{
		Name: ctl.name, State: protocol.ControllerRunning, Message: newest.refusal, Workers: c.liveWorkers(ctl),
		Kinds: c.kindsOf(ctl), Claim: newest.Claim, Finalizers: slices.Clone(ctl.finalizers),
		Keys: protocol.KeyCounts{
			Parked: ctl.counts[protocol.KeyParked], Queued: ctl.counts[protocol.KeyQueued], Running: ctl.counts[protocol.KeyRunning],
			Retrying: ctl.counts[protocol.KeyRetrying], Failed: ctl.counts[protocol.KeyFailed], Timed: ctl.counts[protocol.KeyTimed],
		},
	}
	switch {
	case newest.refusal != "" && !ctl.open:
		status.State = protocol.ControllerRefused
	case status.Workers == 0:
		status.State = protocol.ControllerNoWorker
	case !ctl.open:
		status.State = protocol.ControllerWaiting
	}
	if ctl.gated {
		status.Keys.Gated = status.Keys.Queued - ctl.queues[deletions].Len()
		status.Keys.Queued -= status.Keys.Gated
	}
	for _, r := range newest.routes {
		if r.lastError != "" && status.Message == "" {
			status.Message = "routing " + r.kind.GroupResource().String() + ": " + r.lastError
		}
	}
	if newest.shared != nil {
		values := map[string]struct{}{}
		for key, u := range newest.shared.unclaimed {
			if newest.Covers(key.Namespace) {
				status.Keys.Unclaimed++
				values[u.value] = struct{}{}
			}
		}
		status.UnclaimedValues = slices.Sorted(maps.Keys(values))[:min(len(values), sampleSize)]
	}
	for _, e := range firstFailures(ctl.failing) {
		status.Failures = append(status.Failures, e.record())
	}
	status.AddProblems(c.problemsOf(ctl))
	return status
}

// problemsOf has an element for each of the controller's live workers.
func (c *Core) problemsOf(ctl *controller) (byWorker [][]protocol.Problem) {
	for _, v := range slices.Backward(ctl.variants) {
		for _, s := range v.seats {
			if c.now.Sub(s.worker.heardAt) < v.Lease {
				byWorker = append(byWorker, s.worker.problems[ctl.name])
			}
		}
	}
	return byWorker
}

// firstFailures gives the same sample each time, unless too many keys fail to look at them all.
func firstFailures(failing map[*entry]struct{}) []*entry {
	const most = 200
	some := map[*entry]struct{}{}
	for e := range failing {
		if some[e] = struct{}{}; len(some) == most {
			break
		}
	}
	return inKeyOrder(some)[:min(len(some), sampleSize)]
}

func (c *Core) kindsOf(ctl *controller) (kinds []protocol.KindStatus) {
	add := func(role protocol.Role, ref protocol.Ref) {
		kind := c.catalog.Lookup(ref)
		if !slices.ContainsFunc(kinds, func(k protocol.KindStatus) bool {
			return k.KindID == kind.KindID && (k.Role == role || role == protocol.Follows)
		}) {
			kinds = append(kinds, protocol.KindStatus{Role: role, Kind: kind})
		}
	}
	for _, v := range slices.Backward(ctl.variants) {
		for _, source := range v.Sources {
			add(source.Role, source.Ref)
		}
	}
	for _, ref := range slices.SortedFunc(maps.Keys(ctl.follows), compareRefs) {
		add(protocol.Follows, ref)
	}
	for _, ref := range slices.SortedFunc(maps.Keys(ctl.parked), compareRefs) {
		add(protocol.Touched, ref)
	}
	return kinds
}

// Explain says what each controller of a kind is doing with one object.
func (c *Core) Explain(question protocol.Explain) (answer protocol.Explanation) {
	for _, ctl := range c.ordered {
		v := ctl.newest()
		if v == nil || v.kind.Group != question.Group || v.kind.Resource != question.Resource || !v.Covers(question.Key.Namespace) {
			continue
		}
		record := protocol.KeyRecord{Controller: ctl.name, Key: question.Key, State: protocol.KeyIdle}
		if e := ctl.entries[question.Key]; e != nil {
			record = e.record()
		} else if v.Claim != nil && !v.mine.has(question.Key) {
			if v.shared == nil {
				continue
			}
			if _, ok := v.shared.unclaimed[question.Key]; !ok {
				continue
			}
			record.State = protocol.KeyUnclaimed
		}
		answer.Keys = append(answer.Keys, record)
	}
	return answer
}
