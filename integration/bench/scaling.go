package main

import (
	"time"

	"github.com/crdbus/crdbus/integration/bench/load"
	"github.com/crdbus/crdbus/integration/testbed"
)

func init() {
	register(row{name: "scaling", about: "a 200 ms reconciler with 8 slots a replica, on one replica and on five", run: scaling})
}

func scaling(b *bench) {
	gain, window := measure{"rate of five replicas over that of one", "times"}, time.Duration(b.size(3000, 1000))*time.Millisecond
	crd := b.widgets(5000, kilobyte)
	side := func(engine load.Engine) func(testbed.T) {
		return func(t testbed.T) {
			f := b.fleet(t, load.Spec{
				Engine: engine, Work: load.Sleep, Concurrency: sharedConcurrency, Group: crd.Spec.Group, ElectionNamespace: b.cluster().Namespace(t),
			})
			operators := []*subject{f.operator()}
			// Slots finish in step, so a window that starts and ends between steps counts whole ones.
			rate := func() float64 {
				time.Sleep(load.SleepFor / 2)
				began, before := time.Now(), runsOf(operators)
				time.Sleep(window)
				return float64(runsOf(operators)-before) / time.Since(began).Seconds()
			}
			operators[0].await(1)
			one := rate()
			for range 4 {
				operators = append(operators, f.operator())
			}
			for _, operator := range operators {
				if operator.await(0); engine == load.Crdbus {
					operator.await(1)
				}
			}
			b.record(gain, string(engine), rate()/one)
		}
	}
	b.trials(side(load.Crdbus), side(load.Typed))
	b.target(b.medianOf(gain, load.Crdbus) >= 4.7, "4.7 times: %s", figure(b.medianOf(gain, load.Crdbus)))
}
