package workers

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/health"
	"github.com/crdbus/crdbus/internal/kube"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/telemetry"
)

// Run works until ctx ends, drains, and returns nil. It waits for an API server or bus that is out
// of reach, and fails only on bad settings, or if NATS closes the connection for good. It can be
// called once.
func (w *Worker) Run(ctx context.Context) error {
	if w.started.Swap(true) {
		return errors.New("this worker has been run already; make another with workers.New")
	}
	defer w.conn.Close()
	return w.conn.UntilClosed(ctx, w.run)
}

func (w *Worker) run(ctx context.Context) error {
	defer w.recorders.stop()
	stopTracing := telemetry.Start(ctx, filepath.Base(os.Args[0]))
	defer stopTracing(context.WithoutCancel(ctx))
	// Heartbeats, reports and reconciles go on after ctx has ended, until the worker has drained.
	untilDrained, drained := context.WithCancel(context.WithoutCancel(ctx))
	defer drained()
	stopServing, err := health.Serve(untilDrained, w.opts.HTTPListen, w.Ready)
	if err != nil {
		return err
	}
	defer stopServing()
	stopObserving, err := observeCache(w.cache)
	if err != nil {
		return err
	}
	defer stopObserving()

	err = w.verify(ctx)
	if ctx.Err() != nil {
		return nil // Being stopped is no failure.
	}
	if err != nil {
		return err
	}
	inbox, err := w.conn.OpenWorkerInbox(w.id, bus.WorkerHandlers{
		Grants: func(grants protocol.Grants) { w.runner.Accept(untilDrained, grants) },
		Hello:  w.leases.HearHello,
		Kind:   w.kinds.HearKind,
		Pulse:  w.kinds.HearPulse,
	})
	if err != nil {
		return err
	}

	var parts sync.WaitGroup
	parts.Go(func() { w.conn.SeekPeers(ctx) })
	parts.Go(func() { w.kinds.Run(untilDrained) })
	parts.Go(func() { w.client.Run(untilDrained) })
	parts.Go(func() { w.leases.Run(untilDrained, inbox, w.runner) })
	<-ctx.Done()
	w.runner.Drain(untilDrained, w.opts.DrainTimeout)
	drained()
	w.runner.Wait()
	parts.Wait()
	return nil
}

// verify waits for the API server and the bus, and fails on what waiting cannot mend.
func (w *Worker) verify(ctx context.Context) error {
	if err := kube.Verify(ctx, w.opts.Config); err != nil {
		return err
	}
	return w.conn.Verify(ctx)
}

// Start is Run, under the name that a controller-runtime manager calls.
func (w *Worker) Start(ctx context.Context) error { return w.Run(ctx) }

// NeedLeaderElection tells a controller-runtime manager to run the worker on every replica.
func (w *Worker) NeedLeaderElection() bool { return false }

// Ready fails while the bus or the API server is out of reach, or a controller's claim is refused.
// A worker that only waits for a kind is ready.
func (w *Worker) Ready(ctx context.Context) error {
	if err := w.conn.Ready(); err != nil {
		return err
	}
	return errors.Join(w.leases.Rejections(), w.probe(ctx))
}
