// Package telemetry connects crdbus to OpenTelemetry and Prometheus, and bounds repeated logs.
//
// Tracing is off until an OTLP endpoint is set or the program installs its own provider. Spans
// leave through a bounded queue that drops when full, so a dead collector slows nothing. No OTEL_*
// variable ends a process: platforms inject them into every pod, and a bad one is only logged.
package telemetry

import (
	"cmp"
	"context"
	"log/slog"
	"os"
	"strings"
	"sync"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
)

const (
	scope = "github.com/crdbus/crdbus"
	// flushTimeout is the most that a dead collector can add to a shutdown.
	flushTimeout = time.Second
)

// placeholder is OpenTelemetry's global provider before anyone has installed one.
var placeholder = otel.GetTracerProvider()

// installed is the provider that Start made. It lives as long as the process, because tracers
// that other code took from the global provider stay bound to the first one installed.
var installed struct {
	sync.Mutex
	provider *sdktrace.TracerProvider
	users    int
}

// Start turns tracing on if the OTEL_* variables name an endpoint and the program has no provider
// yet. Several roles of one process may call it: the first names the service, and the last
// shutdown sends the remaining spans.
func Start(ctx context.Context, service string) (shutdown func(context.Context)) {
	installed.Lock()
	defer installed.Unlock()
	if !Tracing() && exportWanted() {
		// A process that is stopped as it starts has not failed.
		install(context.WithoutCancel(ctx), service)
	}
	installed.users++

	var once sync.Once
	return func(ctx context.Context) { once.Do(func() { release(ctx) }) }
}

func release(ctx context.Context) {
	installed.Lock()
	defer installed.Unlock()
	installed.users--
	if installed.users > 0 || installed.provider == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), flushTimeout)
	defer cancel()
	if err := installed.provider.ForceFlush(ctx); err != nil {
		otel.Handle(err)
	}
}

// Tracing reports whether spans go anywhere. When it is false, callers skip all span work.
func Tracing() bool {
	provider := otel.GetTracerProvider()
	_, sdk := provider.(*sdktrace.TracerProvider)
	return sdk || provider != placeholder
}

// Tracer returns crdbus's tracer. It may be called before Start.
func Tracer() trace.Tracer { return otel.Tracer(scope) }

func exportWanted() bool {
	return otlpSetting("ENDPOINT") != "" &&
		!strings.EqualFold(os.Getenv("OTEL_SDK_DISABLED"), "true") &&
		!strings.EqualFold(os.Getenv("OTEL_TRACES_EXPORTER"), "none")
}

func otlpSetting(name string) string {
	return cmp.Or(os.Getenv("OTEL_EXPORTER_OTLP_TRACES_"+name), os.Getenv("OTEL_EXPORTER_OTLP_"+name))
}

func install(ctx context.Context, service string) {
	otel.SetErrorHandler(&errorLog{})
	exporter, err := newExporter(ctx)
	if err != nil {
		slog.Warn("tracing is off; check the OTEL_EXPORTER_OTLP_* variables", "error", err)
		return
	}
	// With an error, origin still has every attribute that could be read.
	origin, err := resource.New(ctx,
		resource.WithAttributes(attribute.String("service.name", service)),
		resource.WithHost(), resource.WithProcessPID(), resource.WithTelemetrySDK(),
		resource.WithFromEnv())
	if err != nil {
		slog.Warn("spans may lack some resource attributes; check OTEL_RESOURCE_ATTRIBUTES", "error", err)
	}
	installed.provider = sdktrace.NewTracerProvider(sdktrace.WithResource(origin), sdktrace.WithBatcher(exporter))
	otel.SetTracerProvider(installed.provider)
}

func newExporter(ctx context.Context) (sdktrace.SpanExporter, error) {
	switch protocol := strings.ToLower(strings.TrimSpace(otlpSetting("PROTOCOL"))); protocol {
	case "grpc":
		return otlptracegrpc.New(ctx)
	case "http/json":
		return otlptracehttp.New(ctx, otlptracehttp.WithEncoding(otlptracehttp.EncodingJSON))
	case "", "http/protobuf":
	default:
		slog.Warn("OTEL_EXPORTER_OTLP_PROTOCOL is not grpc, http/protobuf or http/json; using http/protobuf", "value", protocol)
	}
	return otlptracehttp.New(ctx)
}

type errorLog struct{ throttle Throttle }

func (l *errorLog) Handle(err error) {
	if l.throttle.Allow("") {
		slog.Warn("cannot export traces", "error", err)
	}
}
