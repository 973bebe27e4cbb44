// Package chaos runs seeded traffic against crdbus, injects seeded faults, and checks the promises.
//
// A run goes in rounds. Within one, faults overlap and none waits for crdbus to recover. After each,
// the traffic stops and the checkers must come true with no help. Most rounds have only faults that
// crdbus must ride out. See docs/faults.md.
package chaos

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/crdbus/crdbus/integration/chaos/check"
	"github.com/crdbus/crdbus/integration/chaos/history"
	"github.com/crdbus/crdbus/integration/chaos/rig"
	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/install"
	"github.com/crdbus/crdbus/internal/kube"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	// maxOverlap is how many brief faults are in force at once.
	maxOverlap = 4
	// settlePatience is how long a promise may stay false after a round before it counts as broken.
	settlePatience = 2 * testbed.Patience
	// noHeapHeadroom makes every heap goal follow the live heap, as the check for leaks needs. With its
	// headroom a quiet role rarely collects, and its goal jumps by the whole live heap when it first does.
	noHeapHeadroom = "GOGC=100"
)

// run is one fault run.
type run struct {
	*rig.Rig
	t       testbed.T
	bus     *bus.Conn
	traffic *traffic
	search  *search
}

// Run plays a plan and fails t at the first broken promise. The history and the logs go to dir.
func Run(t testbed.T, plan Plan, dir string) check.Totals {
	r := start(t, dir)
	r.settle(true)
	var events history.History
	for i, round := range plan.Rounds {
		r.Spare.Store(round.Spare)
		began := time.Now()
		r.play(round)
		healed := time.Now()
		events = r.settle(slices.ContainsFunc(round.Main, func(s Step) bool { return check.LosesHeld(s.Fault.Name) }))
		totals := check.Count(events)
		t.Logf("round %d of %d (%s): %s of faults, at rest %s later; %d faults and %d reconciles so far", i+1, len(plan.Rounds), round.Theme,
			healed.Sub(began).Round(time.Second), time.Since(healed).Round(100*time.Millisecond), totals.Faults, totals.Reconciles)
	}
	return check.Count(events)
}

func start(t testbed.T, dir string) *run {
	cluster := testbed.NewCluster(t, devcluster.Options{})
	_, err := install.Run(t.Context(), install.Options{Config: cluster.Config, Namespace: kube.DefaultNamespace})
	testbed.Must(t, err)
	r := &run{t: t, search: newSearch(), traffic: &traffic{cluster: cluster}}
	r.traffic.populate(t, r.search.value)
	r.Rig = rig.New(t, cluster, rig.Options{
		Workload: rig.All, Dir: dir, Env: append(r.search.receiveTraces(t), noHeapHeadroom),
		Tap:        r.search.tapOf(history.BusTraffic),
		BeforeWipe: func() { testbed.Must(t, r.search.files(history.BusStore, r.NATS.StoreDir)) },
	})
	r.traffic.history = r.History
	serveHooks(t, cluster, r.History)
	r.bus, err = bus.Connect(bus.Options{URL: r.NATS.URL, Role: "reader", Logger: quiet})
	testbed.Must(t, err)
	t.Cleanup(r.bus.Close)
	return r
}

// play keeps the traffic going until the round's last fault is lifted.
func (r *run) play(round Round) {
	ctx, stopTraffic := context.WithCancel(r.t.Context())
	var traffic, lanes sync.WaitGroup
	traffic.Go(func() { r.traffic.run(ctx, round.TrafficSeed) })
	lanes.Go(func() { r.inject(round.Brief, maxOverlap) })
	if round.Calm {
		r.inject(round.Main, 1)
	} else {
		r.inject(round.Main, len(round.Main))
	}
	lanes.Wait()
	stopTraffic()
	traffic.Wait()
}

// inject plays steps, up to overlap of them at once. A step's gap starts when there is room for it.
func (r *run) inject(steps []Step, overlap int) {
	var faults sync.WaitGroup
	slots := make(chan struct{}, overlap)
	for _, step := range steps {
		if r.Crashed() || r.t.Failed() {
			break
		}
		slots <- struct{}{}
		time.Sleep(step.Gap)
		faults.Go(func() {
			defer func() { <-slots }()
			r.Inject(step.Shot)
		})
	}
	faults.Wait()
}

// settle waits for the promises, and records a checkpoint. Nothing is edited until the state has
// converged, because any edit could make up for a lost wake-up.
func (r *run) settle(timersLost bool) history.History {
	healedAt := history.Now()
	collectors := []collector{r.collectWidgets, r.collectGadgets, r.collectDeferred, r.collectBundles, r.collectTickets}
	r.await(healedAt, collectors, func(*history.Checkpoint) {}, check.Converged)
	testbed.Eventually(r.t, func() error { return r.traffic.edit(r.t.Context(), history.BystanderKey, history.Spec{}) })

	var armedAt time.Time
	collectors = append(collectors, r.collectWaits, r.collectStreams, r.searchOwnKinds, r.collectProcesses)
	checkpoint := r.await(healedAt, collectors, func(at *history.Checkpoint) {
		if timersLost && at.Waits[history.Alarm+"/"+history.AlarmKey].State == string(protocol.KeyIdle) && time.Since(armedAt) > time.Second {
			armedAt = time.Now()
			_ = r.traffic.edit(r.t.Context(), history.AlarmKey, history.Spec{}) // it is tried again
		}
	}, check.Converged, check.AtRest)

	testbed.Must(r.t, r.search.files(history.BusStore, r.NATS.StoreDir))
	testbed.Must(r.t, r.search.files(history.Logs, r.LogDir()))
	events := r.record(checkpoint)
	testbed.Must(r.t, check.Run(events, check.Always))
	return events
}

// await takes checkpoints until one satisfies the checkers. If none does, it records the last.
func (r *run) await(healedAt history.Time, collectors []collector, unsatisfied func(*history.Checkpoint), checkers ...[]check.Checker) *history.Checkpoint {
	last := &history.Checkpoint{}
	for began := time.Now(); ; time.Sleep(300 * time.Millisecond) {
		at, err := r.checkpoint(healedAt, collectors...)
		if err == nil {
			events, loadErr := r.History.Load()
			testbed.Must(r.t, loadErr)
			last, err = at, check.Run(append(events, history.Event{Type: history.Checked, At: history.Now(), Checkpoint: at}), checkers...)
		}
		switch {
		case err == nil:
			return at
		case r.Crashed():
			r.t.Fatalf("%v", check.Run(r.record(last), check.Always))
		case time.Since(began) > settlePatience:
			r.record(last)
			r.DumpStacks()
			r.t.Fatalf("%s after the last fault: %v", settlePatience, err)
		case at != nil:
			unsatisfied(at)
		}
	}
}

func (r *run) record(checkpoint *history.Checkpoint) history.History {
	checkpoint.Searches = r.search.results()
	r.History.Record(history.Event{Type: history.Checked, Checkpoint: checkpoint})
	events, err := r.History.Load()
	testbed.Must(r.t, err)
	return events
}
