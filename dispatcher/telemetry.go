package dispatcher

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/crdbus/crdbus/dispatcher/internal/core"
	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/telemetry"
)

// traceWaits records how long each key was held and queued, and hands the trace on to its task.
func traceWaits(ctx context.Context, subject string, delivery *core.Delivery) {
	for _, wait := range delivery.Waits {
		task := &delivery.Grants.Tasks[wait.Index]
		if task.Trace = wait.Causes[0]; !telemetry.Tracing() {
			continue
		}
		about := trace.WithAttributes(attribute.String("crdbus.controller", task.Controller), attribute.Stringer("crdbus.key", task.Key))
		var links []trace.Link
		for _, cause := range wait.Causes[1:] {
			links = append(links, telemetry.Link(cause))
		}
		parent, queued := telemetry.Extract(ctx, task.Trace), wait.Since
		if !wait.Released.IsZero() {
			var hold trace.Span
			parent, hold = telemetry.Tracer().Start(parent, "hold "+task.Controller, about, trace.WithTimestamp(wait.Since), trace.WithLinks(links...))
			hold.End(trace.WithTimestamp(wait.Released))
			queued = wait.Released
		}
		parent, queue := telemetry.Tracer().Start(parent, "queue "+task.Controller, about, trace.WithTimestamp(queued), trace.WithLinks(links...),
			trace.WithSpanKind(trace.SpanKindProducer), trace.WithAttributes(bus.SpanAttributes("send", subject)...))
		queue.End()
		task.Trace = telemetry.Inject(parent)
	}
}

// observe reports each controller's keys and workers until stop is called.
func (l *leader) observe(term context.Context) (stop func(), err error) {
	meter := telemetry.Meter()
	keys, keysErr := meter.Int64ObservableGauge("crdbus.keys", metric.WithDescription("Keys, by controller and state."))
	workers, workersErr := meter.Int64ObservableGauge("crdbus.workers", metric.WithDescription("Live workers, by controller."))
	if err := errors.Join(keysErr, workersErr); err != nil {
		return nil, err
	}
	registration, err := meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		ctx, cancel := context.WithTimeout(term, time.Second)
		defer cancel()
		var status bus.Status
		l.call(ctx, func() { status = l.core.Status() })
		for _, ctl := range status.Controllers {
			name := attribute.String("controller", ctl.Name)
			o.ObserveInt64(workers, int64(ctl.Workers), metric.WithAttributes(name))
			for state, count := range map[string]int{
				"gated": ctl.Keys.Gated, "parked": ctl.Keys.Parked, "queued": ctl.Keys.Queued, "running": ctl.Keys.Running,
				"retrying": ctl.Keys.Retrying, "failed": ctl.Keys.Failed, "timed": ctl.Keys.Timed, "unclaimed": ctl.Keys.Unclaimed,
			} {
				o.ObserveInt64(keys, int64(count), metric.WithAttributes(name, attribute.String("state", state)))
			}
		}
		return nil
	}, keys, workers)
	if err != nil {
		return nil, err
	}
	return func() { _ = registration.Unregister() }, nil
}
