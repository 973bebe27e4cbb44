package main

import (
	"encoding/json"
	"fmt"
	"time"

	"github.com/crdbus/crdbus/integration/bench/apps"
	"github.com/crdbus/crdbus/integration/bench/load"
	"github.com/crdbus/crdbus/integration/testbed"
)

func init() {
	register(row{name: "routing", about: "a predicate, a map function and a slow map function, under a storm of edits to 1,000 Pods", run: routing})
}

func routedRate(routing load.Routing) measure { return measure{string(routing), "edits per second"} }

func routing(b *bench) {
	pods := &apps.Install(b, b.cluster(), b.size(fewApps, 10)).Pods
	storm := func(routing load.Routing, waves int, side readerSide) func(testbed.T) {
		return func(t testbed.T) {
			r := b.routers(t, routing, side, pods.Len())
			spent := func() time.Duration { return r.usage().CPU + usageOf(t, b.cluster().Server.Process).CPU }
			edits, before, began := waves*pods.Len(), spent(), time.Now()
			// The watcher has room for the bodies of a whole wave, so every edit is routed as an update.
			for range waves {
				pods.Storm(t)
				r.due += pods.Len()
				r.awaitDue()
			}
			b.record(routedRate(routing), side.name, float64(edits)/time.Since(began).Seconds())
			if routing != load.WatchesSlowly {
				b.record(measure{string(routing), "µs of CPU an edit"}, side.name, float64((spent()-before).Microseconds())/float64(edits))
			}
		}
	}
	b.trials(
		storm(load.ForWithPredicate, 3, oneWorker), storm(load.ForWithPredicate, 3, oneManager),
		storm(load.WatchesWithMap, 3, oneWorker), storm(load.WatchesWithMap, 3, oneManager),
		storm(load.WatchesSlowly, 1, oneWorker), storm(load.WatchesSlowly, 1, threeWorkers), storm(load.WatchesSlowly, 1, oneManager),
	)
	ratio := func(routing load.Routing, side, other readerSide) float64 {
		return b.summary(routedRate(routing), side.name).Median / b.summary(routedRate(routing), other.name).Median
	}
	for _, routing := range []load.Routing{load.ForWithPredicate, load.WatchesWithMap} {
		times := ratio(routing, oneWorker, oneManager)
		b.target(times >= 0.8, "%s: at least 0.8 times controller-runtime's rate: %.2f", routing, times)
	}
	gain := ratio(load.WatchesSlowly, threeWorkers, oneWorker)
	b.target(gain >= 2.4, "%s: three replicas have at least 2.4 times the rate of one: %.2f", load.WatchesSlowly, gain)
}

// routers returns once every replica is at work, and each Pod has been presented.
func (b *bench) routers(t testbed.T, routing load.Routing, side readerSide, pods int) *readers {
	executable := testbed.Build(t, "integration/bench/router")
	r := &readers{fleet: b.fleet(t, load.Spec{Engine: side.engine, Concurrency: sharedConcurrency}), due: pods}
	for range side.replicas {
		spec := load.RouterSpec{Spec: r.spec, Routing: routing}
		spec.Listen = testbed.FreeAddress(t)
		argument, err := json.Marshal(spec)
		testbed.Must(t, err)
		r.operators = append(r.operators, &subject{t: t, url: "http://" + spec.Listen, Process: r.spawn(executable, string(argument))})
	}
	r.awaitDue()
	if side.engine == load.Crdbus {
		testbed.EventuallyWithin(t, slowPatience, func() error {
			status, err := r.pipeline.Controller(t.Context(), "pods")
			if err == nil && status.Workers != side.replicas {
				err = fmt.Errorf("%d of %d workers", status.Workers, side.replicas)
			}
			return err
		})
	}
	return r
}
