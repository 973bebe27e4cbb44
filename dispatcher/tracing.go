package dispatcher

import (
	"context"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"

	"github.com/crdbus/crdbus/dispatcher/internal/core"
	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/telemetry"
)

// traceWaits records how long each key was held and queued, and hands the trace on to its task.
func traceWaits(ctx context.Context, delivery *core.Delivery) {
	for i, wait := range delivery.Waits {
		task := &delivery.Grants.Tasks[i]
		var merged []string
		if len(wait.Causes) > 0 {
			task.Trace, merged = wait.Causes[0], wait.Causes[1:]
		}
		if !telemetry.Tracing() {
			continue
		}
		about := trace.WithAttributes(attribute.String("crdbus.controller", task.Controller), attribute.Stringer("crdbus.key", task.Key))
		var links []trace.Link
		for _, cause := range merged {
			links = append(links, telemetry.Link(cause))
		}
		parent := telemetry.Extract(ctx, task.Trace)
		if !wait.Released.IsZero() {
			var hold trace.Span
			parent, hold = telemetry.Tracer().Start(parent, "hold "+task.Controller, about, trace.WithTimestamp(wait.Since), trace.WithLinks(links...))
			hold.End(trace.WithTimestamp(wait.Released))
		}
		parent, queue := telemetry.Tracer().Start(parent, "queue "+task.Controller, about, trace.WithTimestamp(wait.Queued()), trace.WithLinks(links...),
			trace.WithSpanKind(trace.SpanKindProducer), trace.WithAttributes(bus.GrantSpanAttributes(delivery.Worker, delivery.Kind)...))
		queue.End()
		task.Trace = telemetry.Inject(parent)
	}
}
