package rig

import (
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/crdbus/crdbus/integration/chaos/history"
	"github.com/crdbus/crdbus/integration/testbed"
)

const (
	// startPatience is how long a fault waits for a new process, which another fault may be holding up.
	startPatience = 5 * time.Second

	blink = 400 * time.Millisecond
	// pastLease outlasts a worker's permission to write, and a standby's wait for a silent leader.
	pastLease = 2500 * time.Millisecond
	// pastPatience outlasts the 15 s for which crdbus puts up with silence.
	pastPatience = 16 * time.Second
)

// Fault is one kind of fault.
type Fault struct {
	Name    history.Fault
	Effects history.Effects
	// MaxHold is how long it lasts at most. It lasts at least MinHold.
	MinHold, MaxHold time.Duration

	aim func(*Rig, Shot) target
}

// target is what one shot breaks.
type target struct {
	name string
	// worker is the replica's name, if the target is a worker.
	worker string
	// lock keeps other faults off the target.
	lock   *sync.Mutex
	inject func()
}

// Shot is one injection.
type Shot struct {
	Fault Fault
	Hold  time.Duration
	// Pick selects among the targets, unless AtLeader is set and one of them leads.
	Pick     int
	AtLeader bool
}

// APILag is the one fault that needs the workload All.
const APILag history.Fault = "api-lag"

// What a fault can do when it takes one NATS node away, or all of them.
const (
	losesNode  = history.Silences | history.Disconnects | history.StopsStorage
	losesNodes = losesNode | history.StopsBus
	// splitsNodes may leave the leader on the smaller side.
	splitsNodes = losesNode | history.Deposes
)

// Faults lists every kind of fault.
var Faults = slices.Concat(roleFaults(worker), roleFaults(dispatcher), roleFaults(watcher), []Fault{
	{"worker-nats-outage", history.Silences | history.Disconnects, pastLease, 4 * time.Second, onLink(worker, toNATS, (*testbed.TCPProxy).Cut)},
	{"worker-rollout", 0, blink, time.Second, atOperators((*releases).rollOut)},
	{"worker-rollback", 0, blink, time.Second, atOperators((*releases).rollBack)},
	{"rolling-update", losesNode | history.Deposes, 0, 0, at("everything", func(r *Rig) *sync.Mutex { return &r.rollout }, (*Rig).rollEverything)},

	{"nats-leader-kill", losesNode, 0, time.Second, (*Rig).aimAtNATSLeader},
	{"nats-nats-partition", splitsNodes, time.Second, 6 * time.Second, (*Rig).aimAtRoutes},
	{"nats-restart", losesNodes, 0, time.Second, atAllNATS((*Rig).stopNATS)},
	{"nats-outage", losesNodes, 3 * time.Second, 10 * time.Second, atAllNATS((*Rig).stopNATS)},
	{history.NATSWiped, losesNodes | history.Forgets, 0, 0, atAllNATS((*Rig).wipe)},
	{history.NATSDiskFull, losesNodes | history.Forgets, 2 * time.Second, 4 * time.Second, atAllNATS((*Rig).runOutOfSpace)},

	{"api-slow", history.Slows, 2 * time.Second, 8 * time.Second, atAPISpeed((*Rig).slowAPI)},
	{"api-stall", history.Silences, pastLease, 8 * time.Second, atAPISpeed((*Rig).stallAPI)},
	{"api-429", 0, blink, time.Second, atAPIErrors((*Rig).throttleAPI)},
	{"api-500", 0, blink, time.Second, atAPIErrors((*Rig).failAPI)},
	{APILag, 0, blink, 4 * time.Second, at("second API server", func(r *Rig) *sync.Mutex { return &r.apiLag }, (*Rig).lagAPI)},
	{"watch-compaction", history.ExpiresWatches, blink, time.Second, at("every watcher", func(r *Rig) *sync.Mutex { return &r.watches }, (*Rig).compact)},
	{"api-restart", history.Silences | history.ExpiresWatches, 0, 0, atEtcd(func(r *Rig, _ Shot) { r.restartAPIServers(func() {}) })},
	{history.EtcdRestored, history.Silences | history.ExpiresWatches | history.Deposes | history.Forgets, 2 * time.Second, 3 * time.Second, atEtcd((*Rig).restoreEtcd)},
})

// Inject waits for its target to be free, breaks it, and returns once the fault is lifted. It does
// not wait for crdbus to recover.
func (r *Rig) Inject(shot Shot) {
	target := shot.Fault.aim(r, shot)
	target.lock.Lock()
	defer target.lock.Unlock()
	event := history.Event{Type: history.FaultBegan, Fault: shot.Fault.Name, Effects: shot.Fault.Effects, Worker: target.worker, Detail: target.name}
	began := history.Now()
	r.History.Record(event)
	target.inject()
	event.Type, event.Since = history.FaultEnded, began
	r.History.Record(event)
}

func roleFaults(role role) []Fault {
	// No fault of a watcher excuses anything by itself. A worker that is stopped loses its
	// own reconciles, which the record of its stop shows.
	var stopped, paused, offNATS, offAPI history.Effects
	switch role {
	case worker:
		paused, offNATS = history.Silences, history.Silences|history.Disconnects
	case dispatcher:
		const all = history.Silences | history.Deposes
		stopped, paused, offNATS, offAPI = all, all, all, all
	case watcher:
	}
	name := func(what string) history.Fault { return history.Fault(string(role) + "-" + what) }
	freeze, cut := (*testbed.TCPProxy).Freeze, (*testbed.TCPProxy).Cut
	return []Fault{
		{name("kill"), stopped, 0, blink, restarting(role, (*replica).kill)},
		{name("sigterm"), stopped, 0, blink, restarting(role, (*replica).terminate)},
		{name("pause"), paused, pastLease, 8 * time.Second, pausing(role)},
		{name("long-pause"), paused, pastPatience, pastPatience + blink, pausing(role)},
		{name("nats-partition"), offNATS, pastPatience, pastPatience + blink, onLink(role, toNATS, freeze)},
		{name("api-partition"), offAPI, pastPatience, pastPatience + blink, onLink(role, toAPI, freeze)},
		{name("nats-reset"), offNATS &^ history.Silences, 0, blink, onLink(role, toNATS, cut)},
		{name("api-reset"), 0, 0, blink, onLink(role, toAPI, cut)},
	}
}

func restarting(role role, stop func(*replica, *instance)) func(*Rig, Shot) target {
	return func(r *Rig, s Shot) target {
		p, target := r.pick(role, s, true)
		target.lock, target.inject = &p.life, func() {
			stop(p, p.current.Load())
			time.Sleep(s.Hold)
			awaitBriefly(p.start().alive)
		}
		return target
	}
}

func pausing(role role) func(*Rig, Shot) target {
	return func(r *Rig, s Shot) target {
		p, target := r.pick(role, s, false)
		target.lock, target.inject = &p.life, func() {
			i := p.current.Load()
			i.Pause()
			time.Sleep(s.Hold)
			i.Resume()
		}
		return target
	}
}

func onLink(role role, to peer, how func(*testbed.TCPProxy)) func(*Rig, Shot) target {
	return func(r *Rig, s Shot) target {
		p, target := r.pick(role, s, false)
		target.lock, target.inject = &p.links[to].Mutex, func() { p.links[to].breakFor(r.t, s.Hold, how) }
		return target
	}
}

func (r *Rig) pick(role role, shot Shot, replaces bool) (*replica, target) {
	candidates := slices.DeleteFunc(r.withRole(role), func(p *replica) bool { return replaces && p.spared() })
	p := candidates[shot.Pick%len(candidates)]
	if role == worker {
		return p, target{name: p.name, worker: p.name}
	}
	if shot.AtLeader {
		for _, p := range candidates {
			if sample, _ := p.sample(300 * time.Millisecond); sample.Leading {
				return p, target{name: p.name + " (leader)"}
			}
		}
	}
	return p, target{name: p.name}
}

func (p *replica) spared() bool { return p.first && p.rig.Spare.Load() }

// at aims at a target that is the same for every shot.
func at(name string, lock func(*Rig) *sync.Mutex, inject func(*Rig, Shot)) func(*Rig, Shot) target {
	return func(r *Rig, s Shot) target {
		return target{name: name, lock: lock(r), inject: func() { inject(r, s) }}
	}
}

func atOperators(change func(*releases)) func(*Rig, Shot) target {
	return at("every operator", func(r *Rig) *sync.Mutex { return &r.rollout }, func(r *Rig, s Shot) { r.rollOperators(change, s.Hold) })
}

func atAllNATS(inject func(*Rig, Shot)) func(*Rig, Shot) target {
	return at("all nodes", func(r *Rig) *sync.Mutex { return &r.NATS.mu }, inject)
}

func atAPISpeed(inject func(*Rig, Shot)) func(*Rig, Shot) target {
	return at("every request", func(r *Rig) *sync.Mutex { return &r.apiSpeed }, inject)
}

func atAPIErrors(inject func(*Rig, Shot)) func(*Rig, Shot) target {
	return at("a third of the requests", func(r *Rig) *sync.Mutex { return &r.apiErrors }, inject)
}

func atEtcd(inject func(*Rig, Shot)) func(*Rig, Shot) target {
	return at("etcd and the API servers", func(r *Rig) *sync.Mutex { return &r.etcd }, inject)
}

func (r *Rig) aimAtNATSLeader(s Shot) target {
	leader := r.NATS.leader(s.Pick)
	return target{name: leader.Name, lock: &r.NATS.mu, inject: func() { r.NATS.restart([]*node{leader}, func() { time.Sleep(s.Hold) }) }}
}

// aimAtRoutes also parts the replicas on that node from those on the others.
func (r *Rig) aimAtRoutes(s Shot) target {
	leader := r.NATS.leader(s.Pick)
	return target{name: leader.Name, lock: &r.NATS.mu, inject: func() { leader.routes.breakFor(r.t, s.Hold, (*testbed.TCPProxy).Freeze) }}
}

func (r *Rig) stopNATS(s Shot) { r.NATS.restart(r.NATS.nodes[:], func() { time.Sleep(s.Hold) }) }

func (r *Rig) wipe(Shot) {
	r.NATS.restart(r.NATS.nodes[:], func() {
		if r.options.BeforeWipe != nil {
			r.options.BeforeWipe()
		}
		for _, node := range r.NATS.nodes {
			testbed.Must(r.t, os.RemoveAll(filepath.Join(r.NATS.StoreDir, node.Name)))
		}
	})
}

func (r *Rig) runOutOfSpace(s Shot) {
	r.NATS.fillDisks()
	time.Sleep(s.Hold)
	r.NATS.restart(r.NATS.nodes[:], func() {})
}

func awaitBriefly(ready func() error) {
	for end := time.Now().Add(startPatience); ready() != nil && time.Now().Before(end); {
		time.Sleep(50 * time.Millisecond)
	}
}
