// Package health serves /healthz, /readyz and /metrics.
//
// /healthz depends on nothing outside the process, since a restart cures no outage. /readyz says
// why it fails. /metrics serves controller-runtime's registry, which holds crdbus's metrics and
// the operator's own.
package health

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
)

const requestTimeout = 5 * time.Second

// Serve binds listen before it returns, and serves until stop is called, so that a process still
// answers while it drains. /readyz fails once ctx has ended. An empty listen opens no port.
func Serve(ctx context.Context, listen string, ready func(context.Context) error) (stop func(), err error) {
	if listen == "" {
		return func() {}, nil
	}
	listener, err := new(net.ListenConfig).Listen(context.WithoutCancel(ctx), "tcp", listen)
	if err != nil {
		return nil, fmt.Errorf("serve health checks: %w; choose a free HOST:PORT", err)
	}

	// These fail when already registered: by an earlier call, or by controller-runtime's manager.
	_ = metrics.Registry.Register(collectors.NewGoCollector())
	_ = metrics.Registry.Register(collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))

	mux := http.NewServeMux()
	mux.Handle("GET /healthz", check(func(context.Context) error { return nil }))
	mux.Handle("GET /readyz", check(func(request context.Context) error {
		if ctx.Err() != nil {
			return errors.New("shutting down")
		}
		return ready(request)
	}))
	mux.Handle("GET /metrics", promhttp.HandlerFor(metrics.Registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError}))

	server := &http.Server{Handler: mux, ReadHeaderTimeout: requestTimeout, IdleTimeout: 2 * time.Minute}
	done := make(chan struct{})
	go func() {
		defer close(done)
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			slog.Error("health endpoint failed", "error", err)
		}
	}()
	return func() {
		_ = server.Close()
		<-done
	}, nil
}

func check(probe func(context.Context) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), requestTimeout)
		defer cancel()
		if err := probe(ctx); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		_, _ = fmt.Fprintln(w, "ok")
	}
}
