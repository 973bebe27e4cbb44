package main

import (
	"time"

	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/integration/bench/load"
	"github.com/crdbus/crdbus/integration/bench/system"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/protocol"
)

func init() {
	register(row{name: "held", about: "100,000 keys held for a missing kind: a dispatcher's takeover, then their release", run: held})
}

func held(b *bench) {
	takeover := measure{"SIGTERM of the leader to its successor holding every key", "ms"}
	release, drain := measure{"Established to the first reconcile", "ms"}, measure{"Established to the last reconcile", "ms"}
	keys := b.size(100_000, 2000)
	crd := b.widgets(keys, kilobyte)
	gate := testbed.NewCRDIn(crd.Spec.Group, "Gate")
	b.trials(func(t testbed.T) {
		f := b.fleet(t, load.Spec{Engine: load.Crdbus, Work: load.Read, Concurrency: sharedConcurrency, Group: crd.Spec.Group, Requires: true})
		operator := f.operator()
		awaitStored(t, f, keys)
		f.standby(system.Dispatcher, 0)

		began := time.Now()
		testbed.Must(t, f.dispatcher.Terminate(t.Context()))
		f.pipeline.WaitController(t, "widgets", func(c protocol.ControllerStatus) bool { return c.Keys.Gated == keys && c.Workers == 1 })
		b.record(takeover, string(load.Crdbus), milliseconds(time.Since(began)))

		established := establish(t, b.cluster(), gate)
		stats := operator.await(keys)
		b.record(release, string(load.Crdbus), milliseconds(stats.First.Sub(established)))
		b.record(drain, string(load.Crdbus), milliseconds(stats.Last.Sub(established)))
		b.cluster().Uninstall(t, gate)
	})
	b.target(b.medianOf(takeover, load.Crdbus) <= 2000, "ready within 2 s of takeover: %s ms", figure(b.medianOf(takeover, load.Crdbus)))
	b.target(b.medianOf(release, load.Crdbus) <= 100, "first release within 100 ms of Established: %s ms", figure(b.medianOf(release, load.Crdbus)))
}

func awaitStored(t testbed.T, f *fleet, keys int) {
	js, err := f.pipeline.NATS.Connect(t).JetStream()
	testbed.Must(t, err)
	testbed.EventuallyWithin(t, slowPatience, func() error {
		info, err := js.StreamInfo(bus.StreamHeld)
		if err == nil && info.State.Msgs < uint64(keys) {
			err = nats.ErrMsgNotFound
		}
		return err
	})
}
