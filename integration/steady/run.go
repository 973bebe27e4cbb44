package main

import (
	"fmt"
	"math"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/crdbus/crdbus/integration/bench/load"
	"github.com/crdbus/crdbus/integration/bench/system"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/integration/testbed/bulk"
	"github.com/crdbus/crdbus/internal/install"
	"github.com/crdbus/crdbus/internal/kube"
)

const (
	bystanders = 500
	editGap    = 100 * time.Millisecond
	// editPatience is how long an edit may wait, beyond its own work, before it counts as missed. It
	// is shorter than the time until the key's next edit, which would hide the miss.
	editPatience = editGap * system.EditedKeys / 2

	longTakes, longGap, longKeys = 20 * time.Second, 5 * time.Second, 12
)

// run is a system under the steady load.
type run struct {
	*system.System
	t      testbed.T
	period system.Period
	counts counts

	stopEdits, stopLongEdits func() []system.Change
	lostLeases, resyncs      counter
}

// start returns once the load is on.
func start(t testbed.T, cluster *testbed.Cluster) *run {
	_, err := install.Run(t.Context(), install.Options{Config: cluster.Config, Namespace: kube.DefaultNamespace})
	testbed.Must(t, err)
	widgets := testbed.NewCRD("Widget")
	bulk.Load(t, cluster, widgets, bystanders, func(i int) *unstructured.Unstructured {
		return widgets.Object("default", system.Bystander(i), nil)
	})
	cluster.Install(t, widgets)

	r := &run{
		System: system.Start(t, cluster, system.Options{Engine: load.Crdbus, Widgets: widgets, Objects: bystanders}), t: t,
		lostLeases: counter{metric: "crdbus_leases_lost_total"}, resyncs: counter{metric: "crdbus_resyncs_total"},
	}
	// The controller's first start is a resync. Finding it shows that the metrics can be read.
	testbed.Eventually(t, func() error {
		if r.resyncs.read(t, r.System); r.resyncs.rise == 0 {
			return fmt.Errorf("no dispatcher reports %s", r.resyncs.metric)
		}
		return nil
	})
	r.lostLeases.read(t, r.System)
	r.lostLeases.rise, r.resyncs.rise = 0, 0

	r.period = r.Begin()
	r.stopEdits = r.KeepEditing(editGap)
	r.stopLongEdits = r.Repeat(longGap, math.MaxInt, func(i int) system.Change {
		return r.Edit(fmt.Sprint("long-", i%longKeys), load.Edit{Takes: longTakes})
	})
	return r
}

// sample brings up to date all counts but those of edits.
func (r *run) sample() {
	r.lostLeases.read(r.t, r.System)
	r.resyncs.read(r.t, r.System)
	runs, c := r.period.Runs(), &r.counts
	c.leaderChanges, c.lostLeases, c.resyncs = r.period.LeaderChanges(), r.lostLeases.rise, r.resyncs.rise
	c.cancelled, c.needless = runs.Count(load.Cancelled), runs.OfBystanders()
	c.crashes += r.Revive()
}

// finish ends the load, and waits for its last edits.
func (r *run) finish() counts {
	edits, longEdits := r.stopEdits(), r.stopLongEdits()
	r.period.Await(longTakes+editPatience, slices.Concat(edits, longEdits)...)
	return r.tally(edits, longEdits)
}

func (r *run) tally(edits, longEdits []system.Change) counts {
	r.sample()
	c := r.counts
	c.edits, c.longEdits = len(edits), len(longEdits)
	waits, missed := r.period.Runs().Waits(edits)
	longWaits, longMissed := r.period.Runs().Waits(longEdits)
	c.missed = missed + over(editPatience, waits) + longMissed + over(longTakes+editPatience, longWaits)
	if len(waits) > 0 {
		c.medianWait, c.longestWait = waits[len(waits)/2], waits[len(waits)-1]
	}
	return c
}

// over counts the waits, which are in ascending order, that reach limit.
func over(limit time.Duration, waits []time.Duration) int {
	within, _ := slices.BinarySearch(waits, limit)
	return len(waits) - within
}

// counter adds up the rise of a metric over the dispatchers. It can fall short once a process has led
// twice, but by then the run has failed.
type counter struct {
	metric string
	rise   int
	last   map[int]int // by process id
}

func (c *counter) read(t testbed.T, s *system.System) {
	if c.last == nil {
		c.last = map[int]int{}
	}
	for _, dispatcher := range s.Replicas(system.Dispatcher) {
		// A scrape that fails, or that the leader is too busy for, gives zero. The next one makes up for it.
		value, _ := dispatcher.Metric(t.Context(), c.metric)
		if last := c.last[dispatcher.PID()]; value > last {
			c.rise += value - last
			c.last[dispatcher.PID()] = value
		}
	}
}
