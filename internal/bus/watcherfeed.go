package bus

import (
	"context"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/telemetry"
)

// WatcherFeed publishes a watcher's events and pulses. It drops them while leading does not hold.
func (c *Conn) WatcherFeed(leading func() bool) protocol.Feed {
	events := &pacer{send: func(subject string, data []byte) {
		if leading() {
			c.publish(subject, "", data)
		}
	}}
	c.feedPacer.Store(events)
	return watcherFeed{events}
}

type watcherFeed struct{ pacer *pacer }

func publishIfLeading[M any](f watcherFeed, subject string, message M) {
	f.pacer.sendNow(subject, protocol.Encode(message))
}

func (f watcherFeed) ObjectPublisher(kind protocol.KindID) func(protocol.Event) string {
	subjects := map[protocol.EventType]string{}
	for _, eventType := range []protocol.EventType{protocol.Added, protocol.Modified, protocol.Deleted} {
		subjects[eventType] = EventSubject(kind, eventType)
	}
	return func(event protocol.Event) string {
		subject := subjects[event.Type]
		event.Trace = startTrace(subject,
			attribute.String("k8s.namespace.name", event.Object.Namespace), attribute.String("crdbus.object.name", event.Object.Name))
		f.pacer.sendSoon(subject, protocol.Encode(event), event.StatusOnly)
		return event.Trace
	}
}

func (f watcherFeed) PublishKind(event protocol.KindEvent) {
	event.Trace = startTrace(EventSubject(event.KindID, protocol.Lifecycle), attribute.String("crdbus.kind.state", string(event.State)))
	f.StoreKind(event)
	f.RepeatKind(event)
}

func (f watcherFeed) RepeatKind(event protocol.KindEvent) {
	publishIfLeading(f, EventSubject(event.KindID, protocol.Lifecycle), event)
}

func (f watcherFeed) StoreKind(event protocol.KindEvent) {
	publishIfLeading(f, KindSubject(event.KindID), event)
}

func (f watcherFeed) PublishPulse(pulse protocol.Pulse) { publishIfLeading(f, SubjectPulse, pulse) }

// startTrace starts a trace at an event that is about to be published, and returns its context.
func startTrace(subject string, attributes ...attribute.KeyValue) string {
	if !telemetry.Tracing() {
		return ""
	}
	ctx, span := telemetry.Tracer().Start(context.Background(), "publish "+subject, trace.WithSpanKind(trace.SpanKindProducer),
		trace.WithAttributes(attributes...), trace.WithAttributes(SpanAttributes("send", subject)...))
	defer span.End()
	return telemetry.Inject(ctx)
}
