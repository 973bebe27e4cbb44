package workers

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"sync"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/health"
	"github.com/crdbus/crdbus/internal/kube"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/telemetry"
	"github.com/crdbus/crdbus/workers/internal/digest"
)

// partingTimeout bounds each step of leaving that needs others to answer.
const partingTimeout = time.Second

var errShuttingDown = errors.New("the worker shut down")

// Run works until ctx ends, drains, and returns nil. It waits for an API server or bus that is out
// of reach, and fails only on bad settings. It can be called once.
func (w *Worker) Run(ctx context.Context) error {
	if w.started.Swap(true) {
		return errors.New("this worker has been run already; make another with workers.New")
	}
	defer w.conn.Close()
	defer w.recorder.stop()
	shutdown, err := telemetry.Start(ctx, filepath.Base(os.Args[0]))
	if err != nil {
		return err
	}
	// Heartbeats, reports and reconciles outlive ctx by the drain.
	life, end := context.WithCancel(context.WithoutCancel(ctx))
	defer shutdown(context.WithoutCancel(ctx))
	defer end()
	stopServing, err := health.Serve(life, w.opts.HTTPListen, w.Ready)
	if err != nil {
		return err
	}
	defer stopServing()
	if err = kube.Verify(ctx, w.opts.Config); err == nil {
		err = w.conn.Verify(ctx)
	}
	if ctx.Err() != nil {
		return nil // being stopped is no failure
	} else if err != nil {
		return err
	}

	heart := newHeartbeat(life, w)
	_, routeErr := bus.Subscribe(w.conn, bus.RouteSubject(w.id), func(grants protocol.Grants, _ *nats.Msg) { w.accept(life, grants) })
	_, helloErr := bus.Subscribe(w.conn, bus.SubjectHello, func(protocol.None, *nats.Msg) {
		w.conn.HearHello()
		w.introduce()
	})
	_, kindsErr := bus.Subscribe(w.conn, bus.AllKinds, func(event protocol.KindEvent, _ *nats.Msg) { w.kinds.HearKind(event) })
	_, pulseErr := bus.Subscribe(w.conn, bus.SubjectPulse, func(pulse protocol.Pulse, _ *nats.Msg) {
		w.conn.HearPulse(pulse)
		w.kinds.HearPulse(pulse)
	})
	if err := errors.Join(routeErr, helloErr, kindsErr, pulseErr); err != nil {
		return err
	}
	var loops sync.WaitGroup
	loops.Go(func() { w.kinds.Run(life) })
	loops.Go(func() { w.client.Run(life) })
	loops.Go(func() { w.reporter.run(life) })
	loops.Go(func() { heart.run(life) })
	<-ctx.Done()
	w.drain(life)
	end()
	loops.Wait()
	heart.leave(context.WithoutCancel(ctx))
	return nil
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
	w.mu.RLock()
	var refusals []error
	for _, reason := range w.rejected {
		refusals = append(refusals, errors.New(reason))
	}
	w.mu.RUnlock()
	return errors.Join(append(refusals, w.probe(ctx))...)
}

func (w *Worker) drain(ctx context.Context) {
	w.draining.Store(true)
	signal(w.beatNow)
	finished := func() bool { return w.tasks.Load() == 0 }
	if !awaitFor(ctx, &w.idle, w.opts.DrainTimeout, finished) {
		w.log.Warn("cancelling the reconciles that did not finish in time", "timeout", w.opts.DrainTimeout)
		w.leases.revokeWhere(errShuttingDown, func(*task) bool { return true })
		awaitFor(ctx, &w.idle, partingTimeout, finished)
	}
	awaitFor(ctx, &w.leases.changed, partingTimeout, w.leases.empty)
}

func awaitFor(ctx context.Context, changes *broadcast, patience time.Duration, done func() bool) bool {
	if done() {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	return changes.await(ctx.Done(), done)
}

// executableBuild is the same for replicas of one image. Hashing the file would delay every start.
var executableBuild = sync.OnceValue(func() string {
	description := ""
	if info, ok := debug.ReadBuildInfo(); ok {
		description = info.String()
	}
	if path, err := os.Executable(); err == nil {
		if file, err := os.Stat(path); err == nil {
			description += fmt.Sprint(file.Size(), file.ModTime().UnixNano())
		}
	}
	return digest.Of(description)
})
