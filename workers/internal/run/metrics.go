package run

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/telemetry"
	"github.com/crdbus/crdbus/workers/internal/panics"
)

// metrics are controller-runtime's, under the same names, so that existing dashboards keep working.
type metrics struct {
	total, errors, terminal, panics, timeouts metric.Int64Counter
	duration                                  metric.Float64Histogram
	active                                    metric.Int64UpDownCounter
	concurrency                               metric.Int64Gauge
}

func newMetrics() (metrics, error) {
	var in telemetry.Instruments
	m := metrics{
		total:       in.Counter(telemetry.Shared("controller_runtime_reconcile_total")),
		errors:      in.Counter(telemetry.Shared("controller_runtime_reconcile_errors_total")),
		terminal:    in.Counter(telemetry.Shared("controller_runtime_terminal_reconcile_errors_total")),
		panics:      in.Counter(telemetry.Shared("controller_runtime_reconcile_panics_total")),
		timeouts:    in.Counter(telemetry.Shared("controller_runtime_reconcile_timeouts_total")),
		duration:    in.Seconds(telemetry.Shared("controller_runtime_reconcile_time_seconds")),
		active:      in.Level(telemetry.Shared("controller_runtime_active_workers")),
		concurrency: in.Gauge(telemetry.Shared("controller_runtime_max_concurrent_reconciles")),
	}
	return m, in.Err()
}

// The values of the result label. All but resultHeld are controller-runtime's.
const (
	resultSuccess      = "success"
	resultError        = "error"
	resultRequeue      = "requeue"
	resultRequeueAfter = "requeue_after"
	resultHeld         = "held"
)

// controllerMetrics makes a controller's attributes once, since making them costs more than recording.
type controllerMetrics struct {
	metrics
	// These are slices because a call with a single option would allocate one.
	controller []metric.AddOption
	timed      []metric.RecordOption
	byResult   map[string][]metric.AddOption
}

// of starts a controller's series at zero, since a rate cannot see the step that creates a series.
func (m metrics) of(controller string, concurrency int) controllerMetrics {
	ctx, name := context.Background(), attribute.String("controller", controller)
	named := metric.WithAttributes(name)
	c := controllerMetrics{m, []metric.AddOption{named}, []metric.RecordOption{named}, map[string][]metric.AddOption{}}
	for _, result := range []string{resultSuccess, resultError, resultRequeue, resultRequeueAfter, resultHeld} {
		c.byResult[result] = []metric.AddOption{metric.WithAttributes(name, attribute.String("result", result))}
		m.total.Add(ctx, 0, c.byResult[result]...)
	}
	for _, counter := range []metric.Int64Counter{m.errors, m.terminal, m.panics, m.timeouts} {
		counter.Add(ctx, 0, c.controller...)
	}
	m.active.Add(ctx, 0, c.controller...)
	m.concurrency.Record(ctx, int64(concurrency), named)
	return c
}

func (m controllerMetrics) begin(ctx context.Context) time.Time {
	m.active.Add(ctx, 1, m.controller...)
	return time.Now()
}

// end records a reconcile that ran with ctx and returned err.
func (m controllerMetrics) end(ctx context.Context, began time.Time, report protocol.Report, err error) {
	m.active.Add(ctx, -1, m.controller...)
	m.duration.Record(ctx, time.Since(began).Seconds(), m.timed...)
	result := resultOf(report)
	m.total.Add(ctx, 1, m.byResult[result]...)
	count := func(counter metric.Int64Counter, happened bool) {
		if happened {
			counter.Add(ctx, 1, m.controller...)
		}
	}
	_, panicked := errors.AsType[*panics.Error](err)
	count(m.panics, panicked)
	count(m.errors, result == resultError)
	count(m.terminal, report.Outcome == protocol.Terminal)
	count(m.timeouts, errors.Is(ctx.Err(), context.DeadlineExceeded))
}

func resultOf(report protocol.Report) string {
	switch {
	case report.Outcome == protocol.Parked:
		return resultHeld
	case report.Outcome == protocol.Requeued:
		return resultRequeue
	case report.Outcome != protocol.Done:
		return resultError
	case report.After > 0:
		return resultRequeueAfter
	}
	return resultSuccess
}
