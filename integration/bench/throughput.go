package main

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/integration/bench/load"
	"github.com/crdbus/crdbus/integration/testbed"
)

func init() {
	register(row{name: "writes", about: "reconciles that write status, among 10,000 objects of 1 KB, on one worker with 8 slots", run: writes})
	register(row{name: "reads", about: "reconciles that only read, of 30,000 objects of 1 KB, on one worker with 8 slots", run: reads})
	register(row{name: "large", about: "reconciles of objects of 1 MB, 10 and 100 of them, from the operator's start", run: large})
}

var (
	reconcileRate = measure{"reconciles", "per second"}
	reconcileCPU  = measure{"CPU of all the side's processes", "µs a reconcile"}
)

// measureRate times an operator from its first reconcile to at least its nth.
func (b *bench) measureRate(f *fleet, side string, n int) {
	operator := f.operator()
	first, before := operator.await(1), f.usage()
	stats, after := operator.await(n), f.usage()
	b.record(reconcileRate, side, float64(stats.Runs)/stats.Last.Sub(stats.First).Seconds())
	// A side that is done between two looks has no interval to measure CPU in.
	if runs := stats.Runs - first.Runs; runs > n/2 {
		b.record(reconcileCPU, side, float64((after.CPU-before.CPU).Microseconds())/float64(runs))
	}
}

// rateOverPeer is an engine's rate over the better of controller-runtime's.
func (b *bench) rateOverPeer(engine load.Engine) float64 {
	return b.medianOf(reconcileRate, engine) / max(b.medianOf(reconcileRate, load.Typed), b.medianOf(reconcileRate, load.Unstructured))
}

func writes(b *bench) {
	crd := b.widgets(b.size(10_000, 1000), kilobyte)
	b.trials(eachEngine(func(t testbed.T, engine load.Engine) {
		spec := load.Spec{Engine: engine, Work: load.WriteStatus, Concurrency: sharedConcurrency, Group: crd.Spec.Group}
		b.measureRate(b.fleet(t, spec), string(engine), b.size(3000, 500))
	})...)
	ratio := b.rateOverPeer(load.Crdbus)
	b.target(ratio >= 0.9, "at least 0.9 times controller-runtime's rate: %.2f", ratio)
}

func reads(b *bench) {
	objects := b.size(30_000, 3000)
	crd := b.widgets(objects, kilobyte)
	spec := func(engine load.Engine) load.Spec {
		return load.Spec{Engine: engine, Work: load.Read, Concurrency: sharedConcurrency, Group: crd.Spec.Group}
	}
	collector := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { _, _ = io.Copy(io.Discard, r.Body) }))
	b.Cleanup(collector.Close)
	b.trials(append(eachEngine(func(t testbed.T, engine load.Engine) {
		b.measureRate(b.fleet(t, spec(engine)), string(engine), objects)
	}),
		func(t testbed.T) { b.measureRate(b.fleet(t, spec(load.Standalone)), string(load.Standalone), objects) },
		func(t testbed.T) {
			f := b.fleetOn(t, spec(load.Crdbus), 1, "OTEL_EXPORTER_OTLP_ENDPOINT="+collector.URL, "OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf")
			b.measureRate(f, "crdbus, tracing on", objects)
		},
		func(t testbed.T) {
			b.measureRate(b.fleetOn(t, spec(load.Crdbus), 3), "crdbus, three NATS nodes", objects)
		},
		func(t testbed.T) { b.record(reconcileRate, "floor: a NATS request for 1 KB", bareRequests(t, objects)) },
	)...)
	rate := b.medianOf(reconcileRate, load.Crdbus)
	b.target(rate >= 45_000, "45,000 reconciles a second on a shared bus: %s", figure(rate))
	ratio := b.rateOverPeer(load.Standalone)
	b.target(ratio >= 0.8, "at least 0.8 times controller-runtime's rate in one process: %.2f", ratio)
}

// bareRequests is the rate of the one round trip that a read needs, with as many at once as crdbus has.
func bareRequests(t testbed.T, count int) float64 {
	server, _ := testbed.SpawnNATS(t, 1)
	asker, answerer := server.Connect(t), server.Connect(t)
	body := bytes.Repeat([]byte("x"), kilobyte)
	_, err := answerer.Subscribe("read", func(msg *nats.Msg) { _ = msg.Respond(body) })
	testbed.Must(t, err)
	testbed.Must(t, answerer.Flush())
	began := time.Now()
	var askers sync.WaitGroup
	for range sharedConcurrency {
		askers.Go(func() {
			for range count / sharedConcurrency {
				if _, err := asker.Request("read", nil, testbed.Patience); err != nil {
					t.Errorf("%v", err)
					return
				}
			}
		})
	}
	askers.Wait()
	return float64(count) / time.Since(began).Seconds()
}

func large(b *bench) {
	for _, objects := range []int{b.size(10, 2), b.size(100, 4)} {
		crd, took := b.widgets(objects, megabyte), measure{fmt.Sprintf("start to %d objects reconciled", objects), "ms"}
		b.trials(eachEngine(func(t testbed.T, engine load.Engine) {
			operator := b.fleet(t, load.Spec{Engine: engine, Work: load.Read, Concurrency: sharedConcurrency, Group: crd.Spec.Group}).operator()
			b.record(took, string(engine), milliseconds(operator.await(objects).Last.Sub(operator.started)))
		})...)
	}
}
