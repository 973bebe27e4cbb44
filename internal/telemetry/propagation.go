package telemetry

import (
	"context"
	"log/slog"
	"net/http"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
)

const traceparentHeader = "traceparent"

var w3c propagation.TraceContext

// Inject returns the W3C traceparent of ctx's span, or "" if there is none.
func Inject(ctx context.Context) string {
	if !trace.SpanContextFromContext(ctx).IsValid() {
		return ""
	}
	carrier := propagation.MapCarrier{}
	w3c.Inject(ctx, carrier)
	return carrier[traceparentHeader]
}

// Extract returns ctx with traceparent as the parent of new spans. An empty or malformed value changes nothing.
func Extract(ctx context.Context, traceparent string) context.Context {
	if traceparent == "" {
		return ctx
	}
	return w3c.Extract(ctx, propagation.MapCarrier{traceparentHeader: traceparent})
}

// Link returns a link to the span that traceparent names.
func Link(traceparent string) trace.Link {
	return trace.LinkFromContext(Extract(context.Background(), traceparent))
}

// WithTraceIDs returns logger with the ids of ctx's span, if there is one.
func WithTraceIDs(logger *slog.Logger, ctx context.Context) *slog.Logger { //nolint:revive // the logger is the subject
	span := trace.SpanContextFromContext(ctx)
	if !span.IsValid() {
		return logger
	}
	return logger.With("trace_id", span.TraceID().String(), "span_id", span.SpanID().String())
}

// Transport gives each request that is made inside a span a client span and a traceparent header.
// It records no query string, body or error text, since any of them may hold a secret.
func Transport(next http.RoundTripper) http.RoundTripper { return transport{next} }

type transport struct{ next http.RoundTripper }

func (t transport) RoundTrip(request *http.Request) (*http.Response, error) {
	if !trace.SpanContextFromContext(request.Context()).IsValid() {
		return t.next.RoundTrip(request)
	}
	ctx, span := Tracer().Start(request.Context(), request.Method,
		trace.WithSpanKind(trace.SpanKindClient),
		trace.WithAttributes(
			attribute.String("http.request.method", request.Method),
			attribute.String("server.address", request.URL.Hostname()),
			attribute.String("url.path", request.URL.Path)))
	defer span.End()

	request = request.Clone(ctx)
	w3c.Inject(ctx, propagation.HeaderCarrier(request.Header))
	response, err := t.next.RoundTrip(request)
	if err != nil {
		span.SetStatus(codes.Error, "no response")
		return nil, err
	}
	span.SetAttributes(attribute.Int("http.response.status_code", response.StatusCode))
	if response.StatusCode >= http.StatusBadRequest {
		span.SetStatus(codes.Error, "")
	}
	return response, nil
}

// WrappedRoundTripper lets client-go reach the transport underneath, to close its connections.
func (t transport) WrappedRoundTripper() http.RoundTripper { return t.next }
