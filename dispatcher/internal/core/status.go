package core

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/crdbus/crdbus/internal/bus"
)

const (
	sampleSize = 5
	// meetingTime is how long a new leader waits for the workers to introduce themselves.
	meetingTime = time.Second
)

// Status describes every controller, in time that does not grow with the number of keys queued.
func (c *Core) Status() bus.Status {
	status := bus.Status{
		Epoch:     c.epoch,
		Settled:   !c.awaitingHeld() && (!c.successor || c.now.Sub(c.started) > meetingTime),
		WatcherUp: c.now.Sub(c.watcherHeardAt) < bus.PulseSilence,
	}
	for _, ctl := range c.ordered {
		if ctl.newest() != nil {
			status.Controllers = append(status.Controllers, c.describe(ctl))
		}
	}
	slices.SortFunc(status.Controllers, func(a, b bus.ControllerStatus) int { return strings.Compare(a.Name, b.Name) })
	return status
}

func (c *Core) describe(ctl *controller) bus.ControllerStatus {
	newest := ctl.newest()
	status := bus.ControllerStatus{
		Name: ctl.name, State: bus.ControllerRunning, Message: newest.refusal, Workers: c.liveWorkers(ctl),
		Kinds: c.kindsOf(ctl), Claim: newest.Claim, Finalizers: slices.Clone(ctl.finalizers),
		Keys: bus.KeyCounts{
			Parked: ctl.counts[bus.KeyParked], Queued: ctl.counts[bus.KeyQueued], Running: ctl.counts[bus.KeyRunning],
			Retrying: ctl.counts[bus.KeyRetrying], Failed: ctl.counts[bus.KeyFailed], Timed: ctl.counts[bus.KeyTimed],
		},
	}
	switch {
	case newest.refusal != "" && !ctl.open:
		status.State = bus.ControllerRefused
	case status.Workers == 0:
		status.State = bus.ControllerNoWorker
	case !ctl.open:
		status.State = bus.ControllerWaiting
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
	return status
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

func (c *Core) kindsOf(ctl *controller) (kinds []bus.KindStatus) {
	add := func(role bus.Role, ref bus.Ref) {
		kind := c.catalog.Lookup(ref)
		if !slices.ContainsFunc(kinds, func(k bus.KindStatus) bool {
			return k.KindID == kind.KindID && (k.Role == role || role == bus.Follows)
		}) {
			kinds = append(kinds, bus.KindStatus{Role: role, Kind: kind})
		}
	}
	for _, v := range slices.Backward(ctl.variants) {
		for _, source := range v.Sources {
			add(source.Role, source.Ref)
		}
	}
	for _, ref := range slices.SortedFunc(maps.Keys(ctl.follows), compareRefs) {
		add(bus.Follows, ref)
	}
	for _, ref := range slices.SortedFunc(maps.Keys(ctl.parked), compareRefs) {
		add(bus.Touched, ref)
	}
	return kinds
}

// Explain says what each controller of a kind is doing with one object.
func (c *Core) Explain(question bus.Explain) (answer bus.Explanation) {
	for _, ctl := range c.ordered {
		v := ctl.newest()
		if v == nil || v.kind.Group != question.Group || v.kind.Resource != question.Resource || !v.Covers(question.Key.Namespace) {
			continue
		}
		record := bus.KeyRecord{Controller: ctl.name, Key: question.Key, State: bus.KeyIdle}
		if e := ctl.entries[question.Key]; e != nil {
			record = e.record()
		} else if v.Claim != nil && !v.mine.has(question.Key) {
			if v.shared == nil {
				continue
			}
			if _, ok := v.shared.unclaimed[question.Key]; !ok {
				continue
			}
			record.State = bus.KeyUnclaimed
		}
		answer.Keys = append(answer.Keys, record)
	}
	return answer
}
