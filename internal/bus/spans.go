package bus

import "go.opentelemetry.io/otel/attribute"

// SpanAttributes describes an operation on a subject by OpenTelemetry's messaging conventions.
func SpanAttributes(operation, subject string) []attribute.KeyValue {
	return []attribute.KeyValue{
		attribute.String("messaging.system", "nats"),
		attribute.String("messaging.operation.type", operation),
		attribute.String("messaging.operation.name", operation),
		attribute.String("messaging.destination.name", subject),
	}
}
