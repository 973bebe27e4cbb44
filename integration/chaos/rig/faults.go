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

// startPatience is how long a fault waits for a new process, which another fault may be holding up.
const startPatience = 5 * time.Second

// Fault is one kind of fault.
type Fault struct {
	Name history.Fault
	// Outage says that it can stop all work for seconds.
	Outage bool
	// Weight is its share among the outages, or among the other faults.
	Weight int
	// MaxHold is how long it lasts at most. It lasts at least MinHold.
	MinHold, MaxHold time.Duration

	// aim picks the target, and gives the lock that keeps other faults off it.
	aim func(*Rig, Shot) (target string, lock *sync.Mutex, inject func())
}

// Shot is one injection.
type Shot struct {
	Fault Fault
	Hold  time.Duration
	// Pick selects among the targets, unless AtLeader is set and one of them leads.
	Pick     int
	AtLeader bool
}

// The faults that other code names.
const (
	WorkerKill     history.Fault = "worker-kill"
	DispatcherKill history.Fault = "dispatcher-kill"
	WatcherKill    history.Fault = "watcher-kill"
	RollingUpdate  history.Fault = "rolling-update"
)

const outage, brief = true, false

// Faults lists every kind of fault.
var Faults = slices.Concat(
	// A pause or partition outlasts the role's lease: 2 s for a worker's keys, 5 s for a leader.
	roleFaults(worker, 2500*time.Millisecond),
	roleFaults(dispatcher, 5500*time.Millisecond),
	roleFaults(watcher, 5500*time.Millisecond),
	[]Fault{
		{"nats-leader-kill", brief, 1, 0, time.Second, (*Rig).aimAtNATSLeader},
		{"nats-nats-partition", outage, 2, time.Second, 6 * time.Second, (*Rig).aimAtRoutes},
		{"nats-restart", outage, 2, 0, time.Second, atAllNATS(func(*Rig, Shot) {}, func(_ *Rig, s Shot) { time.Sleep(s.Hold) })},
		{history.NATSWiped, outage, 1, 0, 0, atAllNATS(func(*Rig, Shot) {}, (*Rig).wipe)},
		{history.NATSDiskFull, outage, 1, 2 * time.Second, 4 * time.Second, atAllNATS((*Rig).runOutOfSpace, func(*Rig, Shot) {})},
		{"watch-compaction", brief, 3, 200 * time.Millisecond, time.Second, (*Rig).aimAtWatches},
		{"api-restart", outage, 1, 0, 0, atAPIServer(func(r *Rig, _ Shot) { r.startAPIServer() })},
		{history.EtcdRestored, outage, 1, 2 * time.Second, 3 * time.Second, atAPIServer(func(r *Rig, s Shot) { r.restoreEtcd(s.Hold) })},
		{RollingUpdate, outage, 1, 0, 0, func(r *Rig, _ Shot) (string, *sync.Mutex, func()) { return "everything", &r.rollout, r.rollOut }},
	},
)

// Inject waits for its target to be free, breaks it, and returns once the fault is lifted. It does
// not wait for crdbus to recover.
func (r *Rig) Inject(shot Shot) {
	target, lock, inject := shot.Fault.aim(r, shot)
	lock.Lock()
	defer lock.Unlock()
	began := history.Now()
	r.History.Record(history.Event{Type: history.FaultBegan, Fault: shot.Fault.Name, Detail: target})
	inject()
	r.History.Record(history.Event{Type: history.FaultEnded, Fault: shot.Fault.Name, Detail: target, Since: began})
}

func roleFaults(role role, pastLease time.Duration) []Fault {
	const blink = 400 * time.Millisecond
	leads := role != worker
	name := func(what string) history.Fault { return history.Fault(string(role) + "-" + what) }
	onProcess := func(replaces bool, act func(*replica, *instance, time.Duration)) func(*Rig, Shot) (string, *sync.Mutex, func()) {
		return func(r *Rig, s Shot) (string, *sync.Mutex, func()) {
			p, target := r.pick(role, s, replaces)
			return target, &p.life, func() { act(p, p.current.Load(), s.Hold) }
		}
	}
	onLink := func(to peer, how func(*testbed.TCPProxy)) func(*Rig, Shot) (string, *sync.Mutex, func()) {
		return func(r *Rig, s Shot) (string, *sync.Mutex, func()) {
			p, target := r.pick(role, s, false)
			return target, &p.links[to].Mutex, func() { p.links[to].breakFor(r.t, s.Hold, how) }
		}
	}
	faults := []Fault{
		{name("kill"), leads, 3, 0, blink, onProcess(true, func(p *replica, i *instance, hold time.Duration) {
			i.kill()
			time.Sleep(hold)
			awaitBriefly(p.start().alive)
		})},
		{name("pause"), leads, 2, pastLease, pastLease + blink, onProcess(false, func(_ *replica, i *instance, hold time.Duration) {
			i.Pause()
			time.Sleep(hold)
			i.Resume()
		})},
		{name("sigterm"), brief, 2, 0, blink, onProcess(true, func(p *replica, i *instance, hold time.Duration) {
			p.terminate(i)
			time.Sleep(hold)
			awaitBriefly(p.start().alive)
		})},
	}
	for _, to := range []peer{toNATS, toAPI} {
		faults = append(faults,
			Fault{name(string(to) + "-partition"), leads, 1, pastLease, pastLease + blink, onLink(to, (*testbed.TCPProxy).Freeze)},
			Fault{name(string(to) + "-reset"), brief, 3, 0, blink, onLink(to, (*testbed.TCPProxy).Cut)})
	}
	return faults
}

func (r *Rig) pick(role role, shot Shot, replaces bool) (*replica, string) {
	candidates := slices.DeleteFunc(r.withRole(role), func(p *replica) bool { return replaces && p.spared() })
	if shot.AtLeader && (role != worker || r.options.Workload == Baseline) {
		for _, p := range candidates {
			if sample, _ := p.sample(300 * time.Millisecond); sample.Leading {
				return p, p.name + " (leader)"
			}
		}
	}
	p := candidates[shot.Pick%len(candidates)]
	return p, p.name
}

func (p *replica) spared() bool { return p.first && p.rig.Spare.Load() }

func (r *Rig) aimAtNATSLeader(s Shot) (string, *sync.Mutex, func()) {
	leader := r.NATS.leader(s.Pick)
	return leader.Name, &r.NATS.mu, func() { r.NATS.restart([]*node{leader}, func() { time.Sleep(s.Hold) }) }
}

// aimAtRoutes also parts the replicas on that node from those on the others.
func (r *Rig) aimAtRoutes(s Shot) (string, *sync.Mutex, func()) {
	leader := r.NATS.leader(s.Pick)
	return leader.Name, &r.NATS.mu, func() { leader.routes.breakFor(r.t, s.Hold, (*testbed.TCPProxy).Freeze) }
}

func atAllNATS(before, whileDown func(*Rig, Shot)) func(*Rig, Shot) (string, *sync.Mutex, func()) {
	return func(r *Rig, s Shot) (string, *sync.Mutex, func()) {
		return "all nodes", &r.NATS.mu, func() {
			before(r, s)
			r.NATS.restart(r.NATS.nodes[:], func() { whileDown(r, s) })
		}
	}
}

func (r *Rig) wipe(Shot) {
	if r.options.BeforeWipe != nil {
		r.options.BeforeWipe()
	}
	for _, node := range r.NATS.nodes {
		testbed.Must(r.t, os.RemoveAll(filepath.Join(r.NATS.StoreDir, node.Name)))
	}
}

func (r *Rig) runOutOfSpace(s Shot) {
	r.NATS.fillDisks()
	time.Sleep(s.Hold)
}

func (r *Rig) aimAtWatches(s Shot) (string, *sync.Mutex, func()) {
	s.AtLeader = true
	p, target := r.pick(watcher, s, false)
	return target, &r.watches, func() { p.watches.compact(s.Hold) }
}

func atAPIServer(act func(*Rig, Shot)) func(*Rig, Shot) (string, *sync.Mutex, func()) {
	return func(r *Rig, s Shot) (string, *sync.Mutex, func()) {
		return "API server", &r.apiServer, func() { act(r, s) }
	}
}

// rollOut replaces every pod as an upgrade does: all Deployments at once, each starting a new pod
// before it stops an old one. The workers get a new build.
func (r *Rig) rollOut() {
	r.builds.Add(1)
	var deployments sync.WaitGroup
	if r.NATS != nil {
		deployments.Go(r.NATS.roll)
	}
	for _, role := range []role{watcher, dispatcher, worker} {
		deployments.Go(func() {
			for _, p := range r.withRole(role) {
				if !p.spared() {
					p.replace()
				}
			}
		})
	}
	deployments.Wait()
}

func (p *replica) replace() {
	p.life.Lock()
	defer p.life.Unlock()
	old := p.current.Load()
	awaitBriefly(p.start().ready)
	p.terminate(old)
}

func awaitBriefly(ready func() error) {
	for end := time.Now().Add(startPatience); ready() != nil && time.Now().Before(end); {
		time.Sleep(50 * time.Millisecond)
	}
}
