package workers

import (
	"cmp"
	"context"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/telemetry"
)

type metrics struct{ duration metric.Float64Histogram }

func newMetrics() (m metrics, err error) {
	m.duration, err = telemetry.Meter().Float64Histogram("crdbus.reconcile.duration", metric.WithUnit("s"),
		metric.WithDescription("Reconciles, by controller and outcome."),
		metric.WithExplicitBucketBoundaries(0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 60))
	return m, err
}

// controllerMetrics has its attributes made once, since that costs more than recording.
type controllerMetrics struct {
	metrics
	byOutcome map[bus.Outcome][]metric.RecordOption
}

func (m metrics) of(controller string) controllerMetrics {
	byOutcome := map[bus.Outcome][]metric.RecordOption{}
	for _, outcome := range []bus.Outcome{bus.Done, bus.Requeued, bus.Failed, bus.Blocked, bus.Terminal} {
		byOutcome[outcome] = []metric.RecordOption{metric.WithAttributes(
			attribute.String("controller", controller), attribute.String("outcome", cmp.Or(string(outcome), "done")))}
	}
	return controllerMetrics{m, byOutcome}
}

func (m controllerMetrics) record(ctx context.Context, outcome bus.Outcome, took time.Duration) {
	m.duration.Record(ctx, took.Seconds(), m.byOutcome[outcome]...)
}
