package main

import (
	"fmt"

	"github.com/crdbus/crdbus/integration/bench/load"
	"github.com/crdbus/crdbus/integration/bench/system"
	"github.com/crdbus/crdbus/integration/testbed"
)

func init() {
	register(row{name: "memory", about: "resident memory after every object of 1 KB is reconciled, and a new replica's first reconcile", run: memory})
}

type memoryMeasures struct{ worker, total, start measure }

func memory(b *bench) {
	few, many := b.measureMemory(b.size(10_000, 500)), b.measureMemory(b.size(100_000, 2000))
	share := func(m measure) float64 { return b.medianOf(m, load.Crdbus) / b.medianOf(m, load.Unstructured) }
	growth := func(from, to measure) float64 { return b.medianOf(to, load.Crdbus) / b.medianOf(from, load.Crdbus) }
	b.target(share(few.worker) <= 0.25, "a worker has a quarter of the memory of controller-runtime, unstructured: %.2f", share(few.worker))
	b.target(growth(few.worker, many.worker) <= 1.25, "and is flat at ten times the objects: %.2f", growth(few.worker, many.worker))
	b.target(share(many.total) <= 0.5, "all of crdbus has half the memory of three such replicas: %.2f", share(many.total))
	b.target(share(few.start) <= 0.1, "a new worker starts in a tenth of the time: %.2f", share(few.start))
	b.target(growth(few.start, many.start) <= 1.25, "and is flat at ten times the objects: %.2f", growth(few.start, many.start))
}

func (b *bench) measureMemory(objects int) memoryMeasures {
	among := fmt.Sprintf(", %d objects", objects)
	m := memoryMeasures{
		worker: measure{"one worker" + among, "MB"}, total: measure{"everything with three replicas" + among, "MB"},
		start: measure{"a new replica's first reconcile" + among, "ms"},
	}
	crd := b.widgets(objects, kilobyte)
	b.trials(eachEngine(func(t testbed.T, engine load.Engine) {
		f := b.fleet(t, load.Spec{Engine: engine, Work: load.Read, Concurrency: sharedConcurrency, Group: crd.Spec.Group})
		operator := f.operator()
		stats := operator.await(objects)
		b.record(m.worker, string(engine), megabytes(usageOf(t, operator.Process).Resident))
		if engine == load.Crdbus {
			f.standby(system.Dispatcher, 0)
			standby := f.standby(system.Watcher, objects)
			watcher := measure{"one watcher" + among, "MB"}
			b.record(watcher, "crdbus, the leader", megabytes(usageOf(t, f.watcher).Resident))
			b.record(watcher, "crdbus, the warm standby", megabytes(usageOf(t, standby).Resident))
		}
		// Warm replicas are alike, so two more are counted rather than run.
		b.record(m.total, string(engine), megabytes(f.usage().Resident+2*usageOf(t, operator.Process).Resident))
		if engine == load.Crdbus {
			// A new build, so that there is work for it.
			testbed.Must(t, operator.Terminate(t.Context()))
			f.spec.Build += "-next"
			operator = f.operator()
			stats = operator.await(1)
		}
		b.record(m.start, string(engine), milliseconds(stats.First.Sub(operator.started)))
	})...)
	return m
}
