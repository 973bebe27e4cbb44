package core_test

import (
	"context"
	"slices"
	"time"

	"github.com/crdbus/crdbus/dispatcher/internal/core"
	"github.com/crdbus/crdbus/internal/protocol"
)

// termLength is how long after a forced takeover the old term may go on.
const termLength = 15 * time.Second

// election plays the Lease, and the leader that has lost it.
type election struct {
	// roster is in the Lease, and wanted is on its way there. Each is nil if there is none.
	roster, wanted []string
	rosterStalls   bool
	previousEnds   time.Time

	// deposed, unless nil, does not know that it has a successor, and goes on until previousEnds.
	deposed      *core.Core
	deposedEpoch uint64
	// leaderAway, unless nil, is the error of every request to a dispatcher.
	leaderAway error
}

func (w *world) nextTerm(previousEnds time.Time) core.Term {
	if previousEnds.After(w.previousEnds) {
		w.previousEnds = previousEnds
	}
	w.wanted = nil
	return core.Term{Epoch: w.epoch + 1, Previous: w.epoch, PreviousEnds: w.previousEnds, Roster: w.roster, RosterKnown: w.roster != nil}
}

// changeLeaderBy replaces the leader. Unless it hands over, its term is taken from it by force.
func (w *world) changeLeaderBy(how string) {
	switch how {
	case "hands-over":
		w.core.StepDown()
		w.takeRoster()
		w.storeRoster()
		w.elect(w.now)
		return
	case "crashes":
		w.storeRoster() // Like HELD, the roster is up to date unless the leader crashes unsaved.
	case "is-deposed":
		w.deposed, w.deposedEpoch = w.core, w.epoch
	case "leaves-no-roster":
		w.roster = nil
		w.elect(w.now)
		return
	}
	w.elect(w.now.Add(termLength))
}

// takeRoster starts a write of the leader's roster, and reports whether that has been stored already.
func (w *world) takeRoster() (stored bool) {
	roster, changed := w.core.TakeRoster()
	if !changed {
		return false
	}
	w.wanted = append([]string{}, roster...)
	slices.Sort(w.wanted)
	if w.lossy || w.rosterStalls {
		return false
	}
	w.storeRoster()
	return true
}

func (w *world) storeRoster() {
	if w.wanted != nil && !w.rosterStalls {
		w.roster, w.wanted = w.wanted, nil
		w.core.RosterStored(w.roster)
	}
}

func (w *world) probe() {
	for _, probe := range w.core.TakeProbes() {
		if slices.ContainsFunc(w.workers, func(worker *simWorker) bool { return worker.id == probe.Worker && !worker.connected() }) {
			w.core.Undelivered(probe.Message)
		}
	}
}

// runDeposed lets the deposed leader grant what it can. It cannot store a roster.
func (w *world) runDeposed() {
	if !w.now.Before(w.previousEnds) {
		w.deposed = nil
	}
	if w.deposed == nil {
		return
	}
	w.deposed.SetTime(w.now)
	w.transit = append(w.transit, w.deposed.Ready().Deliveries...)
	w.deposed.TakeProbes()
}

// carry takes a heartbeat to the leaders that the worker reaches. A deposed one that may answer is the
// quicker at every other heartbeat.
func (w *world) carry(worker *simWorker, heartbeat protocol.Heartbeat) (reply protocol.HeartbeatReply, err error) {
	if err := w.unreachableFor(worker); err != nil {
		return reply, err
	}
	err = protocol.ErrNoDispatcher
	if !worker.stranded {
		reply, err, worker.heardAt = w.core.Heartbeat(heartbeat), nil, w.now
	}
	if w.planted == fickleWorker {
		heartbeat.Epoch = w.deposedEpoch
	}
	if w.deposed != nil && heartbeat.Epoch <= w.deposedEpoch {
		if stale := w.deposed.Heartbeat(heartbeat); worker.stranded || heartbeat.Sequence%2 == 0 {
			return stale, nil
		}
	}
	return reply, err
}

// carryReports reports whether some leader acknowledged them.
func (w *world) carryReports(worker *simWorker, reports protocol.Reports) bool {
	if w.unreachableFor(worker) != nil {
		return false
	}
	byDeposed := w.deposed != nil && w.deposed.Reports(reports)
	return (!worker.stranded && w.core.Reports(reports)) || byDeposed
}

func (w *world) unreachableFor(worker *simWorker) error {
	if worker.cutOff {
		return protocol.ErrBusDown
	}
	return w.leaderAway
}

// standStill lets time pass without the leader, which is paused or has no bus. Neither have the workers then.
func (w *world) standStill(d time.Duration, busAway bool) {
	w.leaderAway = context.DeadlineExceeded
	if busAway {
		w.leaderAway = protocol.ErrBusDown
	}
	for end := w.now.Add(d); w.now.Before(end); {
		w.now = w.now.Add(step)
		if w.now.Sub(start)%heartbeatEvery == 0 {
			w.greet()
		}
		w.expireLeases()
	}
	w.leaderAway = nil
	w.core.SetTime(w.now)
	w.runDeposed()
	if busAway {
		w.core.StoodStill()
	}
}

// expireLeases lets each worker that is running cancel what it must.
func (w *world) expireLeases() {
	for _, worker := range w.workers {
		if !worker.silent {
			worker.leases.Expire(w.now)
		}
	}
}

func (w *world) kill(worker *simWorker) {
	w.dropRuns(worker)
	worker.silent, worker.dead = true, true
}
