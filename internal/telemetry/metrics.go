package telemetry

import (
	"sync"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/metric/noop"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
)

// Meter returns the meter behind /metrics. It feeds controller-runtime's registry, so a worker
// inside a manager shows on the manager's endpoint. It may be called before Start.
func Meter() metric.Meter { return meter() }

var meter = sync.OnceValue(func() metric.Meter {
	exporter, err := prometheus.New(
		prometheus.WithRegisterer(metrics.Registry),
		prometheus.WithoutScopeInfo(),
		prometheus.WithoutTargetInfo())
	if err != nil {
		otel.Handle(err)
		return noop.Meter{}
	}
	return sdkmetric.NewMeterProvider(
		sdkmetric.WithReader(exporter),
		// Labels name controllers and kinds, never objects, so the series are bounded already.
		sdkmetric.WithCardinalityLimit(0),
	).Meter(scope)
})
