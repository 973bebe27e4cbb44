package core

import (
	"iter"
	"slices"
	"time"

	"github.com/crdbus/crdbus/dispatcher/internal/leases"
	"github.com/crdbus/crdbus/dispatcher/internal/queue"
	"github.com/crdbus/crdbus/dispatcher/internal/sources"
	"github.com/crdbus/crdbus/internal/protocol"
)

// controller is one work queue, with what feeds it and who works on it. It outlives its workers, until
// it is forgotten.
type controller struct {
	name  string
	queue *queue.Queue
	// sources has a build for each that a replica runs, or else the last one to leave.
	sources  *sources.Set
	replicas []*replica

	// takenOver says that no lease of an earlier leader can still be in force without our knowing.
	takenOver    bool
	longestLease time.Duration

	resyncedAt          time.Time
	resyncs, leasesLost int64
	// resyncReason is set until a resync has been announced. A checkpoint may yet call it off.
	resyncReason string
	// singleton names the replica that was last shown every object, as placeSingletons does.
	singleton    string
	checkpointed checkpointed
	// unsaved says that the controller's own record in HELD is out of date.
	unsaved bool
	// active says that the controller is among those that Ready will look at.
	active bool
}

// replica is one worker's share of a build.
type replica struct {
	worker *leases.Worker
	build  *sources.Build
	// lastGrant is the token of its latest task, so that replicas can take turns.
	lastGrant protocol.Token
}

// replicaOn gives the controller's replica in a worker, or nil.
func (ctl *controller) replicaOn(w *leases.Worker) *replica {
	for _, r := range ctl.replicas {
		if r.worker == w {
			return r
		}
	}
	return nil
}

// controllers is all the controllers that the core knows.
type controllers struct {
	byName map[string]*controller
	// ordered is in order of arrival, which keeps decisions independent of the order of a map.
	ordered []*controller
	active  []*controller
	// forgotten names those whose records are yet to be removed from HELD.
	forgotten []string
	// savedLast is the index of the one whose keys TakeHeld took last.
	savedLast int
}

// declared gives a controller that has a build, or nil.
func (cs *controllers) declared(name string) *controller {
	if ctl := cs.byName[name]; ctl != nil && ctl.sources.Newest() != nil {
		return ctl
	}
	return nil
}

// allDeclared yields the controllers that have a build.
func (cs *controllers) allDeclared() iter.Seq[*controller] {
	return func(yield func(*controller) bool) {
		for _, ctl := range cs.ordered {
			if ctl.sources.Newest() != nil && !yield(ctl) {
				return
			}
		}
	}
}

func (cs *controllers) allSources(yield func(*sources.Set) bool) {
	for _, ctl := range cs.ordered {
		if !yield(ctl.sources) {
			return
		}
	}
}

// activate makes the next Ready look at a controller. It must follow whatever may give the controller
// something to grant, to ask for or to time.
func (cs *controllers) activate(ctl *controller) {
	if !ctl.active {
		ctl.active = true
		cs.active = append(cs.active, ctl)
	}
}

// takeActive yields the active controllers, including those that are activated meanwhile.
func (cs *controllers) takeActive() iter.Seq[*controller] {
	return func(yield func(*controller) bool) {
		taken := 0
		for more := true; more && taken < len(cs.active); taken++ {
			ctl := cs.active[taken]
			ctl.active = false
			more = yield(ctl)
		}
		cs.active = slices.Delete(cs.active, 0, taken)
	}
}

// controller gives the named controller, and adds it if it is new.
func (c *Core) controller(name string) *controller {
	ctl := c.controllers.byName[name]
	if ctl == nil {
		set := sources.NewSet(name, c.feeds)
		ctl = &controller{name: name, sources: set, queue: queue.New(name, set), resyncedAt: c.now}
		if !c.loading.done {
			ctl.queue.BeginRestore()
		}
		c.controllers.byName[name] = ctl
		c.controllers.ordered = append(c.controllers.ordered, ctl)
	}
	return ctl
}

// historyFallsShort is the reason for a resync that stands in for a replay.
const historyFallsShort = "the watcher's history lacks some changes, or etcd was restored"

// resync presents every current object to a controller's sources again, at low priority.
func (c *Core) resync(ctl *controller, reason, trace string) {
	ctl.resyncReason = reason
	c.beginResync(ctl)
	ctl.sources.Resync(trace)
}

func (c *Core) beginResync(ctl *controller) {
	ctl.resyncs++
	ctl.resyncedAt = c.now
	ctl.queue.BeginResync()
	c.controllers.activate(ctl)
}

// refreshAll follows a change to the catalog or to any controller's builds.
func (c *Core) refreshAll(trace string) {
	c.arrangeClaims()
	for _, ctl := range c.controllers.ordered {
		c.refresh(ctl, trace)
	}
}

func (c *Core) arrangeClaims() { c.claims.Arrange(c.controllers.allSources) }

func (c *Core) refresh(ctl *controller, trace string) {
	heardOfKind := ctl.sources.KindUsable()
	resync, kindWent := ctl.sources.Refresh()
	if resync {
		c.resync(ctl, "a build is new, a kind came or went, or no position is known", trace)
	}
	if kindWent {
		if !heardOfKind {
			c.wakeAsDeleted(ctl)
		}
		for _, key := range ctl.queue.DropLeftovers() {
			ctl.sources.Unfollow(key)
		}
	}
	ctl.queue.ReconsiderAll()
	if ctl.sources.Gated() {
		ctl.queue.CloseGate(ctl.sources.Newest().WaitsFor())
	} else {
		ctl.queue.OpenGate(trace, c.now)
	}
	ctl.queue.Unpark(trace, c.now)
	ctl.sources.RefreshInterests(trace, ctl.queue, c.now)
	c.controllers.activate(ctl)
}

func (c *Core) tickControllers() {
	c.tickLoading()
	rollCallEnded := c.takeover.endRollCall(c.now)
	for ctl := range c.controllers.allDeclared() {
		if every := ctl.sources.Newest().ResyncEvery; every > 0 && c.now.Sub(ctl.resyncedAt) >= every {
			c.beginResync(ctl)
			ctl.sources.ResyncPeriodically()
		}
		if !ctl.sources.Resyncing() {
			ctl.queue.EndResync()
		}
		if ctl.takenOver && c.takeover.allHeard {
			ctl.sources.StopAwaitingBuilds()
		}
		if rollCallEnded {
			ctl.queue.ReconsiderAll()
		}
		// Time alone ends a takeover, a route's back-off and a silent worker's hold on a singleton.
		c.controllers.activate(ctl)
	}
}

// Remember adds to the finalizers that a controller is known to put on its objects. A claimant then
// looks for the objects that carry them.
func (c *Core) Remember(name string, finalizers []string) {
	ctl := c.controllers.byName[name]
	if ctl == nil {
		return
	}
	learned := c.learn(ctl, finalizers)
	if newest := ctl.sources.Newest(); learned && newest != nil && newest.Claim != nil {
		c.resync(ctl, "it has a new finalizer", "")
	}
}

func (c *Core) learn(ctl *controller, finalizers []string) (learned bool) {
	learned = ctl.sources.Learn(finalizers)
	if learned {
		ctl.unsaved = true
		c.arrangeClaims()
	}
	return learned
}

var unknownController = protocol.Verdict{Error: "the dispatcher knows no such controller"}

// Forget retires a controller that no worker runs.
func (c *Core) Forget(name string) protocol.Forgotten {
	ctl := c.controllers.declared(name)
	if ctl == nil {
		return protocol.Forgotten{Verdict: unknownController}
	}
	c.takeBackFromFormerReplicas(ctl)
	if c.liveWorkers(ctl) > 0 || ctl.queue.Running() > 0 {
		return protocol.Forgotten{Running: true, Verdict: protocol.Verdict{Error: "a worker still runs it; stop its workers first"}}
	}
	answer := protocol.Forgotten{Kind: ctl.sources.Newest().Kind(), Finalizers: ctl.sources.Finalizers()}
	for _, r := range ctl.replicas {
		r.worker.Declaration = 0 // If this silent worker comes back, it is asked to declare its controllers again.
	}
	ctl.sources.Close()
	c.fences.Forget(name)
	delete(c.controllers.byName, name)
	c.controllers.ordered = slices.DeleteFunc(c.controllers.ordered, func(other *controller) bool { return other == ctl })
	c.controllers.forgotten = append(c.controllers.forgotten, name)
	c.refreshAll("")
	return answer
}

// takeBackFromFormerReplicas ends a controller's leases in the workers that have removed it. Such a
// worker starts nothing of the controller, not even a grant that is still on its way.
func (c *Core) takeBackFromFormerReplicas(ctl *controller) {
	for _, w := range c.leases.Workers() {
		if w.Declaration == 0 || ctl.replicaOn(w) != nil {
			continue
		}
		for _, l := range w.Leases() {
			if l.Controller == ctl.name {
				c.takeBack(l)
			}
		}
	}
}
