package telemetry

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/metric"
)

// sharedHelp holds the metrics that keep controller-runtime's names. Their help must be its too:
// in a process that also runs a manager, Prometheus refuses one name with two texts.
var sharedHelp = map[string]string{
	"controller_runtime_reconcile_total":                 "Total number of reconciliations per controller",
	"controller_runtime_reconcile_errors_total":          "Total number of reconciliation errors per controller",
	"controller_runtime_terminal_reconcile_errors_total": "Total number of terminal reconciliation errors per controller",
	"controller_runtime_reconcile_panics_total":          "Total number of reconciliation panics per controller",
	"controller_runtime_reconcile_timeouts_total":        "Total number of reconciliation timeouts per controller",
	"controller_runtime_reconcile_time_seconds":          "Length of time per reconciliation per controller",
	"controller_runtime_max_concurrent_reconciles":       "Maximum number of concurrent reconciles per controller",
	"controller_runtime_active_workers":                  "Number of currently used workers per controller",
	"workqueue_depth":                                    "Current depth of workqueue by workqueue and priority",
	"workqueue_adds_total":                               "Total number of adds handled by workqueue",
	"workqueue_queue_duration_seconds":                   "How long in seconds an item stays in workqueue before being requested",
	"workqueue_retries_total": "Total number of items added to the workqueue with a non-zero delay " +
		"(rate-limited requeues, explicit RequeueAfter or AddAfter calls)",
}

// Shared gives the name and help of a metric that controller-runtime has too.
func Shared(name string) (_, help string) { return name, sharedHelp[name] }

// Instruments makes metrics under their Prometheus names, and collects the errors. Its zero value is ready.
type Instruments struct {
	observed []metric.Observable
	err      error
}

// Err returns what went wrong so far.
func (in *Instruments) Err() error { return in.err }

// Counter makes a counter.
func (in *Instruments) Counter(name, help string) metric.Int64Counter {
	counter, err := Meter().Int64Counter(name, metric.WithDescription(help))
	in.err = errors.Join(in.err, err)
	return counter
}

// Level makes a gauge that is raised and lowered.
func (in *Instruments) Level(name, help string) metric.Int64UpDownCounter {
	level, err := Meter().Int64UpDownCounter(name, metric.WithDescription(help))
	in.err = errors.Join(in.err, err)
	return level
}

// Gauge makes a gauge that is set.
func (in *Instruments) Gauge(name, help string) metric.Int64Gauge {
	gauge, err := Meter().Int64Gauge(name, metric.WithDescription(help))
	in.err = errors.Join(in.err, err)
	return gauge
}

// Seconds makes a histogram of durations.
func (in *Instruments) Seconds(name, help string) metric.Float64Histogram {
	histogram, err := Meter().Float64Histogram(name, metric.WithDescription(help),
		metric.WithExplicitBucketBoundaries(0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300))
	in.err = errors.Join(in.err, err)
	return histogram
}

// ObservedGauge makes a gauge that Observe's callback reports.
func (in *Instruments) ObservedGauge(name, help string) metric.Float64Observable {
	return in.observable(Meter().Float64ObservableGauge(name, metric.WithDescription(help)))
}

// ObservedLevel is ObservedGauge, except that what several callbacks report is added up.
func (in *Instruments) ObservedLevel(name, help string) metric.Float64Observable {
	return in.observable(Meter().Float64ObservableUpDownCounter(name, metric.WithDescription(help)))
}

// ObservedCounter makes a counter whose total Observe's callback reports.
func (in *Instruments) ObservedCounter(name, help string) metric.Float64Observable {
	return in.observable(Meter().Float64ObservableCounter(name, metric.WithDescription(help)))
}

func (in *Instruments) observable(instrument metric.Float64Observable, err error) metric.Float64Observable {
	in.observed, in.err = append(in.observed, instrument), errors.Join(in.err, err)
	return instrument
}

// Observe calls report at each scrape, until stop is called.
func (in *Instruments) Observe(report func(metric.Observer)) (stop func(), err error) {
	if in.err != nil {
		return nil, in.err
	}
	registration, err := Meter().RegisterCallback(func(_ context.Context, o metric.Observer) error {
		report(o)
		return nil
	}, in.observed...)
	if err != nil {
		return nil, err
	}
	return func() { _ = registration.Unregister() }, nil
}
