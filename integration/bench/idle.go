package main

import (
	"time"

	"github.com/crdbus/crdbus/integration/bench/load"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
)

func init() {
	register(row{name: "idle", about: "500 CRDs and 200 controllers with nothing to do, and a late CRD among them", run: idle})
}

func idle(b *bench) {
	const crowded, empty = "among 500 CRDs and 200 controllers", "in an empty cluster"
	cpu := measure{"CPU of NATS, watcher, dispatcher and worker", "% of a core"}
	cluster := b.cluster()
	f := b.fleet(b, load.Spec{Engine: load.Crdbus, Work: load.Read, Concurrency: 1})
	late := func(side string) func(testbed.T) {
		return func(t testbed.T) {
			_, reconciled := b.timeLateCRD(t, startOn(f.pipeline))
			b.record(activationDelay, side, milliseconds(reconciled))
		}
	}
	b.trials(late(empty))

	for i := range b.size(500, 20) {
		crd := testbed.NewCRD("Widget")
		if cluster.Apply(b, crd.DeepCopy()); i < b.size(200, 10) {
			f.spec.IdleGroups = append(f.spec.IdleGroups, crd.Spec.Group)
		}
	}
	f.spec.Group = b.widgets(1, kilobyte).Spec.Group
	f.operator().await(1)
	for _, group := range f.spec.IdleGroups {
		f.pipeline.WaitController(b, group, func(c protocol.ControllerStatus) bool { return c.State == protocol.ControllerRunning })
	}
	// Long enough for one round of discovery, so that the windows together are typical.
	window := time.Duration(b.size(15, 1)) * time.Second
	b.trials(func(testbed.T) {
		before := f.usage()
		time.Sleep(window)
		b.record(cpu, crowded, 100*(f.usage().CPU-before.CPU).Seconds()/window.Seconds())
	})
	b.trials(late(crowded))

	used, slowdown := b.summary(cpu, crowded).Median, b.summary(activationDelay, crowded).Median/b.summary(activationDelay, empty).Median
	b.target(used < 3, "under 3%% of a core: %s", figure(used))
	b.target(slowdown <= 2, "a late CRD at most twice as slow as in an empty cluster: %.2f", slowdown)
}
