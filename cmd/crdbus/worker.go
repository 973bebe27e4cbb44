package main

import (
	"context"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/sync/errgroup"

	"github.com/crdbus/crdbus/internal/telemetry"
	"github.com/crdbus/crdbus/workers"
)

// builtin is a set of controllers that `worker` and `run` serve.
type builtin interface {
	add(flags *pflag.FlagSet)
	// register adds the controllers to worker. If run is not nil, it runs beside the worker.
	register(worker *workers.Worker, g *globals) (run func(context.Context) error, err error)
}

func builtins() []builtin {
	var all []builtin
	all = append(all, &hookFlags{})
	all = append(all, &deferredFlags{})
	all = append(all, &pprofFlags{})
	return all
}

func newWorkerCommand(g *globals) *cobra.Command {
	var flags workerFlags
	cmd := &cobra.Command{
		Use:   "worker",
		Short: "Serve the built-in controllers: hooks and deferred objects",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			options, err := flags.options(g)
			if err != nil {
				return err
			}
			options.NATSURL, options.HTTPListen = g.natsURL, flags.httpListen
			stopTracing := telemetry.Start(cmd.Context(), "crdbus-worker")
			defer stopTracing(cmd.Context())
			worker, err := workers.New(options)
			if err != nil {
				return err
			}
			return flags.serve(cmd.Context(), g, worker, worker.Run)
		},
	}
	flags.add(cmd.Flags())
	return cmd
}

// workerFlags are common to `worker` and `run`.
type workerFlags struct {
	httpListen   string
	drainTimeout time.Duration
	builtins     []builtin
}

func (f *workerFlags) add(flags *pflag.FlagSet) {
	addHTTPListen(flags, &f.httpListen)
	flags.DurationVar(&f.drainTimeout, "drain-timeout", 15*time.Second, "how long running reconciles may go on after SIGTERM")
	f.builtins = builtins()
	for _, b := range f.builtins {
		b.add(flags)
	}
}

func (f *workerFlags) options(g *globals) (workers.Options, error) {
	config, err := g.restConfig()
	return workers.Options{Config: config, Logger: g.logger, DrainTimeout: f.drainTimeout}, err
}

// serve registers the built-in controllers on worker, and calls run.
func (f *workerFlags) serve(ctx context.Context, g *globals, worker *workers.Worker, run func(context.Context) error) error {
	runs := []func(context.Context) error{withHeapHeadroom(run)}
	for _, b := range f.builtins {
		beside, err := b.register(worker, g)
		if err != nil {
			return err
		}
		if beside != nil {
			runs = append(runs, beside)
		}
	}
	group, ctx := errgroup.WithContext(ctx)
	for _, run := range runs {
		group.Go(func() error { return run(ctx) })
	}
	return group.Wait()
}
