package run

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/telemetry"
	"github.com/crdbus/crdbus/workers/internal/client"
	"github.com/crdbus/crdbus/workers/internal/panics"
)

// shortestBackoffCap keeps a key with a very short timer from retrying a failure in a tight loop.
const shortestBackoffCap = time.Second

// reconciler calls the user's reconciler, with a logger, a span, metrics and a time limit around it.
type reconciler struct {
	opts    Options
	spec    protocol.Controller
	user    reconcile.Reconciler
	timeout time.Duration
	metrics controllerMetrics
}

// run reconciles a task's key. The journal is closed, or nil if the task never started.
func (r *reconciler) run(t *task) (protocol.Report, *client.Journal) {
	ctx, journal := t.begin(&r.opts, r.spec.Sources[0].Ref)
	if journal == nil {
		return returned, nil
	}
	var span trace.Span
	if telemetry.Tracing() {
		ctx, span = r.startSpan(ctx, t)
		defer span.End()
	}
	logging := &logContext{Context: ctx, base: r.opts.Log, key: t.Key}
	ctx = logging
	if r.timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, r.timeout, fmt.Errorf("the reconcile took over %s: %w", r.timeout, context.DeadlineExceeded))
		defer cancel()
		stopWatching := context.AfterFunc(ctx, t.held.TimedOut)
		defer stopWatching()
	}

	began := r.metrics.begin(ctx)
	result, err := r.call(ctx, t.Key)
	// A reconciler that was cancelled may have stopped short and still returned nil.
	lost := t.held.End()
	if lost != nil {
		err = lost
	}
	report := journal.Close()
	report.Outcome, report.After = outcomeOf(result, err, len(report.Missing) > 0)
	if r.spec.TimerCapsBackoff && result.RequeueAfter > 0 {
		report.BackoffCap = max(result.RequeueAfter, shortestBackoffCap)
	}
	report.Trace = TraceOf(ctx)
	r.metrics.end(ctx, began, report, err)
	if err == nil {
		return report, journal
	}

	if lost != nil {
		report.Error = lost.Error() // These words are crdbus's own, so they quote no Secret.
	} else {
		report.Error = journal.PublicText(err)
	}
	if report.Outcome == protocol.Parked {
		r.logParked(ctx, logging.logger(), report.Missing)
	} else {
		logging.logger().ErrorContext(ctx, "reconcile failed", failureDetails(t, report, journal, err)...)
	}
	if span != nil {
		span.SetStatus(codes.Error, report.Error)
	}
	return report, journal
}

func (r *reconciler) call(ctx context.Context, key protocol.Key) (result reconcile.Result, err error) {
	err = panics.Catch(func() (err error) {
		result, err = r.user.Reconcile(ctx, reconcile.Request{NamespacedName: types.NamespacedName(key)})
		if err != nil {
			_ = err.Error() // An error that holds a nil pointer panics when it is printed, and here that is caught.
		}
		return err
	})
	return result, err
}

func (r *reconciler) startSpan(ctx context.Context, t *task) (context.Context, trace.Span) {
	kind, _ := r.opts.Catalog.Lookup(r.spec.Sources[0].Ref)
	return telemetry.Tracer().Start(telemetry.Extract(ctx, t.Trace), "reconcile "+r.spec.Name,
		trace.WithSpanKind(trace.SpanKindConsumer),
		trace.WithAttributes(r.opts.SpanAttributes(kind.KindID)...),
		trace.WithAttributes(attribute.String("crdbus.controller", r.spec.Name), attribute.Stringer("crdbus.key", t.Key),
			attribute.Int("crdbus.attempts", t.Attempts)))
}

// logParked is throttled, since every key of a controller may be waiting for the same kind.
func (r *reconciler) logParked(ctx context.Context, log *slog.Logger, missing []protocol.Ref) {
	kinds := fmt.Sprint(missing)
	if r.opts.ShouldLog(r.spec.Name + kinds) {
		log.InfoContext(ctx, "keys wait for a kind", "kinds", kinds)
	}
}

func failureDetails(t *task, report protocol.Report, journal *client.Journal, err error) []any {
	details := []any{"error", journal.Scrub(err.Error()), "attempt", t.Attempts + 1}
	if report.Outcome == protocol.Terminal {
		details = append(details, "terminal", true)
	}
	if panicked, ok := errors.AsType[*panics.Error](err); ok {
		details = append(details, "stack", string(panicked.Stack))
	}
	return details
}

// TraceOf gives the trace context that a message about ctx's work should carry.
func TraceOf(ctx context.Context) string {
	if !telemetry.Tracing() {
		return ""
	}
	return telemetry.Inject(ctx)
}
