package workers

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/go-logr/logr"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/telemetry"
	busclient "github.com/crdbus/crdbus/workers/internal/client"
	"github.com/crdbus/crdbus/workers/internal/panics"
)

// RetryAfter makes a failed reconcile retry after d, instead of after its back-off. A nil error stays nil.
func RetryAfter(err error, d time.Duration) error {
	if err == nil {
		return nil
	}
	return &delayedError{err, d}
}

type delayedError struct {
	error
	after time.Duration
}

func (e *delayedError) Unwrap() error { return e.error }

// begin waits until a task may start, and gives the context for the user's code.
func (c *controller) begin(t *task) (context.Context, *busclient.Journal, bool) {
	c.worker.kinds.Reach(t.ctx, t.catalog)
	ctx, s := c.worker.client.Begin(t.ctx, busclient.Task{Task: t.Task, Permit: t, For: c.spec.Sources[0].Ref, ReadAhead: t.ahead, ArrivedAt: t.arrivedAt})
	if t.Confirm(t.ctx) != nil {
		s.Close()
		return ctx, s, false
	}
	return ctx, s, true
}

// publicText is what the bus may say of an error. The reasons for losing a lease quote no Secret.
func publicText(s *busclient.Journal, err error) string {
	if slices.Contains([]error{errLeaseRefused, errBusLost, errOrphaned, errShuttingDown}, err) {
		return err.Error()
	}
	return s.PublicText(err)
}

func (c *controller) reconcile(t *task) (*busclient.Journal, protocol.Report) {
	ctx, s, leased := c.begin(t)
	if !leased {
		return s, protocol.Report{Outcome: protocol.Returned}
	}
	log := c.log.With("namespace", t.Key.Namespace, "name", t.Key.Name)
	var span trace.Span
	if telemetry.Tracing() {
		kind, _ := c.worker.kinds.Lookup(c.spec.Sources[0].Ref)
		ctx, span = telemetry.Tracer().Start(telemetry.Extract(ctx, t.Trace), "reconcile "+c.spec.Name,
			trace.WithSpanKind(trace.SpanKindConsumer),
			trace.WithAttributes(bus.SpanAttributes("process", bus.WorkSubject(kind.KindID, c.worker.id))...),
			trace.WithAttributes(attribute.String("crdbus.controller", c.spec.Name), attribute.Stringer("crdbus.key", t.Key),
				attribute.Int("crdbus.attempts", t.Attempts)))
		defer span.End()
		log = telemetry.WithTraceIDs(log, ctx)
	}
	ctx = logr.NewContextWithSlogLogger(ctx, log)
	if c.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, c.timeout, fmt.Errorf("the reconcile took over %s: %w", c.timeout, context.DeadlineExceeded))
		defer cancel()
	}

	began := c.metrics.begin(ctx)
	var result reconcile.Result
	err := panics.Catch(func() (err error) {
		result, err = c.reconciler.Reconcile(ctx, reconcile.Request{NamespacedName: types.NamespacedName(t.Key)})
		if err != nil {
			_ = err.Error() // a nil pointer in an error panics here, where that is caught
		}
		return err
	})
	// A reconciler that was cancelled may have stopped short and still returned nil.
	if lost := c.worker.leases.lost(t); lost != nil {
		err = lost
	}
	report := s.Close()
	report.Outcome, report.After = outcomeOf(result, err, len(report.Missing) > 0)
	if c.spec.TimerCapsBackoff && result.RequeueAfter > 0 {
		report.BackoffCap = max(result.RequeueAfter, time.Second)
	}
	report.Trace = traceOf(ctx)
	c.metrics.end(ctx, began, report, err)
	if err != nil {
		report.Error = publicText(s, err)
		c.logFailure(ctx, log, t, s, report, err)
		if span != nil {
			span.SetStatus(codes.Error, report.Error)
		}
	}
	return s, report
}

func outcomeOf(result reconcile.Result, err error, touchedMissing bool) (protocol.Outcome, time.Duration) {
	if delayed, ok := errors.AsType[*delayedError](err); ok {
		return protocol.Failed, delayed.after
	}
	switch {
	case err == nil && result.RequeueAfter <= 0 && result.Requeue: //nolint:staticcheck // reconcilers still use it
		return protocol.Requeued, 0
	case err == nil:
		return protocol.Done, max(result.RequeueAfter, 0)
	case errors.Is(err, reconcile.TerminalError(nil)):
		return protocol.Terminal, 0
	case touchedMissing && busclient.OnlyNoMatch(err):
		return protocol.Blocked, 0
	}
	return protocol.Failed, 0
}

func (c *controller) logFailure(ctx context.Context, log *slog.Logger, t *task, s *busclient.Journal, report protocol.Report, err error) {
	if report.Outcome == protocol.Blocked {
		if missing := fmt.Sprint(report.Missing); c.worker.throttle.Allow(c.spec.Name + missing) {
			log.InfoContext(ctx, "keys wait for a kind", "kinds", missing)
		}
		return
	}
	details := []any{"error", s.Scrub(err.Error()), "attempt", t.Attempts + 1}
	if report.Outcome == protocol.Terminal {
		details = append(details, "terminal", true)
	}
	if panicked, ok := errors.AsType[*panics.Error](err); ok {
		details = append(details, "stack", string(panicked.Stack))
	}
	log.ErrorContext(ctx, "reconcile failed", details...)
}

func traceOf(ctx context.Context) string {
	if !telemetry.Tracing() {
		return ""
	}
	return telemetry.Inject(ctx)
}
