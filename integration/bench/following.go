package main

import (
	"time"

	"github.com/crdbus/crdbus/integration/bench/load"
	"github.com/crdbus/crdbus/integration/testbed"
)

func init() {
	register(row{name: "following", about: "CPU of following 10,000 Pods while a tenth of them change each second, with no reconcile", run: following})
}

func following(b *bench) {
	const unit = "µs of CPU a change"
	total, server, followers := measure{"everything", unit}, measure{"the API server", unit}, measure{"the other processes", unit}
	ofCrdbus := measure{"of those, on crdbus", unit}
	appCount, seconds := b.size(manyApps, 20), b.size(5, 1)
	e, changes := b.estate(appCount, 1), appCount*load.PodsEach/10*seconds

	run := func(side readerSide) func(testbed.T) {
		return func(t testbed.T) {
			r := b.readers(t, e, side)
			r.warmUp(load.PodsByLabel, 1) // An informer starts at the first read.
			spent := func() (cpu [4]time.Duration) {
				cpu[0], cpu[1] = usageOf(t, e.cluster.Server.Process).CPU, r.usage().CPU
				if side.engine == load.Crdbus {
					cpu[2], cpu[3] = usageOf(t, r.watcher).CPU, usageOf(t, r.dispatcher).CPU
				}
				return cpu
			}
			before := spent()
			e.Pods.Churn(t, time.Duration(seconds)*time.Second)()
			time.Sleep(time.Second) // The last changes are still on their way.
			after := spent()
			each := func(i int) float64 { return float64((after[i] - before[i]).Microseconds()) / float64(changes) }
			b.record(total, side.name, each(0)+each(1))
			b.record(server, side.name, each(0))
			b.record(followers, side.name, each(1))
			if side.engine == load.Crdbus {
				b.record(ofCrdbus, "the watcher", each(2))
				b.record(ofCrdbus, "the dispatcher", each(3))
				b.record(ofCrdbus, "NATS and the worker", each(1)-each(2)-each(3))
			}
		}
	}
	b.trials(run(oneWorker), run(oneManager))
	share := b.summary(total, oneWorker.name).Median / b.summary(total, oneManager.name).Median
	b.target(share <= 1.2, "crdbus takes %.2f times controller-runtime's CPU, and may take 1.2", share)
}
