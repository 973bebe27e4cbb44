package main

import (
	"context"
	"errors"
	"os"
	"sync/atomic"

	"github.com/spf13/cobra"

	"github.com/crdbus/crdbus/internal/election"
	"github.com/crdbus/crdbus/internal/health"
	"github.com/crdbus/crdbus/internal/install"
	"github.com/crdbus/crdbus/internal/telemetry"
	"github.com/crdbus/crdbus/workers/standalone"
)

func newRunCommand(g *globals) *cobra.Command {
	var flags workerFlags
	var kindLimit kindLimitFlag
	var timers electionFlags
	options := standalone.Options{Name: election.DispatcherLease, NATSUser: os.Getenv("NATS_USER"), NATSPassword: os.Getenv("NATS_PASSWORD")}
	cmd := &cobra.Command{
		Use:   "run",
		Short: "Install, then run every role in one process on an embedded bus",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if g.natsURL != "" {
				return errors.New("run has its own bus: drop --nats-url, or use the watcher, dispatcher and worker commands")
			}
			if err := timers.Validate(); err != nil {
				return err
			}
			if options.MaxKindBytes, err = kindLimit.bytes(); err != nil {
				return err
			}
			if options.Worker, err = flags.options(g); err != nil {
				return err
			}
			options.Namespace = g.namespace
			options.LeaseDuration, options.RenewDeadline, options.RetryPeriod = timers.LeaseDuration, timers.RenewDeadline, timers.RetryPeriod
			return runAll(cmd.Context(), g, &flags, options)
		},
	}
	flags.add(cmd.Flags())
	kindLimit.add(cmd.Flags())
	timers.add(cmd.Flags())
	cmd.Flags().StringVar(&options.StoreDir, "store-dir", "", "directory for the bus's streams (default a temporary one, so timers and back-off start over)")
	cmd.Flags().StringVar(&options.NATSListen, "nats-listen", "", "HOST:PORT on which to offer the bus to other processes; needs $NATS_USER and $NATS_PASSWORD")
	return cmd
}

func runAll(ctx context.Context, g *globals, flags *workerFlags, options standalone.Options) error {
	stopTracing := telemetry.Start(ctx, "crdbus")
	defer stopTracing(ctx)

	// Health is served from the start: installing lasts for as long as the API server is away.
	var running atomic.Pointer[standalone.Operator]
	stopServing, err := health.Serve(ctx, flags.httpListen, func(ctx context.Context) error {
		if operator := running.Load(); operator != nil {
			return operator.Ready(ctx)
		}
		return errors.New("installing")
	})
	if err != nil {
		return err
	}
	defer stopServing()

	operator, err := standalone.New(options)
	if err != nil {
		return err
	}
	defer operator.Close()
	if err := install.Persist(ctx, install.Options{Config: options.Worker.Config, Namespace: g.namespace}, g.logger); err != nil {
		if ctx.Err() != nil {
			return nil // being stopped is no failure
		}
		return err
	}
	running.Store(operator)
	return flags.serve(ctx, g, operator.Worker, operator.Run)
}
