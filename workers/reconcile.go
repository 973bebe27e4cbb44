package workers

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"time"

	"github.com/go-logr/logr"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/telemetry"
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

type panicError struct {
	value any
	stack []byte
}

func (e *panicError) Error() string { return fmt.Sprint("panic: ", e.value) }

// guarded turns a panic in the user's code into an error.
func guarded(f func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = &panicError{value, debug.Stack()}
		}
	}()
	return f()
}

// begin waits until a task may start, and gives the context for the user's code.
func (c *controller) begin(t *task) (context.Context, *session, bool) {
	s := &session{task: t, began: time.Now()}
	c.worker.kinds.reach(t.ctx, t.catalog)
	return context.WithValue(t.ctx, sessionKey{}, s), s, c.worker.leases.confirm(t.ctx, t) == nil
}

func (c *controller) reconcile(t *task) (*session, protocol.Report) {
	ctx, s, leased := c.begin(t)
	if !leased {
		return s, protocol.Report{Outcome: protocol.Returned}
	}
	log := c.log.With("namespace", t.Key.Namespace, "name", t.Key.Name)
	var span trace.Span
	if telemetry.Tracing() {
		kind, _ := c.worker.kinds.lookup(c.spec.Sources[0].Ref)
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
	err := guarded(func() (err error) {
		result, err = c.reconciler.Reconcile(ctx, reconcile.Request{NamespacedName: types.NamespacedName(t.Key)})
		if err != nil {
			_ = err.Error() // a nil pointer in an error panics here, where that is caught
		}
		return err
	})
	s.absorb(c.worker.ambient)
	// A reconciler that was cancelled may have stopped short and still returned nil.
	if lost := c.worker.leases.lost(t); lost != nil {
		err = lost
	}
	report := s.close()
	report.Outcome, report.After = outcomeOf(result, err, len(report.Missing) > 0)
	if c.spec.TimerCapsBackoff && result.RequeueAfter > 0 {
		report.BackoffCap = max(result.RequeueAfter, time.Second)
	}
	report.Trace = traceOf(ctx)
	c.metrics.end(ctx, began, report, err)
	if err != nil {
		report.Error = s.publicText(err)
		c.logFailure(ctx, log, s, report, err)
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
	case touchedMissing && onlyNoMatch(err):
		return protocol.Blocked, 0
	}
	return protocol.Failed, 0
}

// onlyNoMatch is false for a missing kind that is joined with another error, which needs its retry.
func onlyNoMatch(err error) bool {
	var parts []error
	switch e := err.(type) { //nolint:errorlint // it walks the chain itself
	case *meta.NoKindMatchError, *meta.NoResourceMatchError, *goneKindError:
		return true
	case interface{ Errors() []error }:
		parts = e.Errors()
	case interface{ Unwrap() []error }:
		parts = e.Unwrap()
	case interface{ Unwrap() error }:
		parts = []error{e.Unwrap()}
	}
	for _, part := range parts {
		if !onlyNoMatch(part) {
			return false
		}
	}
	return len(parts) > 0
}

func (c *controller) logFailure(ctx context.Context, log *slog.Logger, s *session, report protocol.Report, err error) {
	if report.Outcome == protocol.Blocked {
		if missing := fmt.Sprint(report.Missing); c.worker.throttle.Allow(c.spec.Name + missing) {
			log.InfoContext(ctx, "keys wait for a kind", "kinds", missing)
		}
		return
	}
	details := []any{"error", s.scrub(err.Error()), "attempt", s.task.Attempts + 1}
	if report.Outcome == protocol.Terminal {
		details = append(details, "terminal", true)
	}
	if panicked, ok := errors.AsType[*panicError](err); ok {
		details = append(details, "stack", string(panicked.stack))
	}
	log.ErrorContext(ctx, "reconcile failed", details...)
}

func traceOf(ctx context.Context) string {
	if !telemetry.Tracing() {
		return ""
	}
	return telemetry.Inject(ctx)
}
