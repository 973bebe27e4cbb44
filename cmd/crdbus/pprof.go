package main

import (
	"context"
	"fmt"
	"net/http"
	"net/http/pprof"
	"time"

	"github.com/spf13/pflag"

	"github.com/crdbus/crdbus/workers"
)

// pprofFlags serve Go's profiles beside the built-in controllers. They have a port of their own
// because they show more than /metrics does.
type pprofFlags struct{ address string }

func (f *pprofFlags) add(flags *pflag.FlagSet) {
	flags.StringVar(&f.address, "pprof-address", "0", "HOST:PORT for /debug/pprof, which has no authentication; 0 is off")
}

func (f *pprofFlags) register(*workers.Worker, *globals) (func(context.Context) error, error) {
	if f.address == "0" || f.address == "" {
		return nil, nil
	}
	mux := http.NewServeMux()
	mux.HandleFunc("/debug/pprof/", pprof.Index)
	mux.HandleFunc("/debug/pprof/profile", pprof.Profile)
	mux.HandleFunc("/debug/pprof/trace", pprof.Trace)
	server := &http.Server{Addr: f.address, Handler: mux, ReadHeaderTimeout: 5 * time.Second}
	return func(ctx context.Context) error {
		context.AfterFunc(ctx, func() { _ = server.Close() })
		if err := server.ListenAndServe(); ctx.Err() == nil {
			return fmt.Errorf("--pprof-address: %w", err)
		}
		return nil
	}, nil
}
