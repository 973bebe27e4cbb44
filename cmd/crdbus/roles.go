package main

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/crdbus/crdbus/dispatcher"
	"github.com/crdbus/crdbus/internal/election"
	"github.com/crdbus/crdbus/internal/health"
	"github.com/crdbus/crdbus/watcher"
)

// maxStreamReplicas is JetStream's limit.
const maxStreamReplicas = 5

func newWatcherCommand(g *globals) *cobra.Command {
	var flags roleFlags
	var kindLimit kindLimitFlag
	cmd := &cobra.Command{
		Use:   "watcher",
		Short: "Watch the kinds that controllers need, and answer their reads",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			maxKindBytes, err := kindLimit.bytes()
			if err != nil {
				return err
			}
			if err := flags.election.Validate(); err != nil {
				return err
			}
			config, err := g.restConfig()
			if err != nil {
				return err
			}
			role, err := watcher.New(watcher.Options{
				Config: config, NATSURL: g.natsURL, Namespace: g.namespace, Replicas: flags.replicas, MaxKindBytes: maxKindBytes, Logger: g.logger,
				LeaseDuration: flags.election.LeaseDuration, RenewDeadline: flags.election.RenewDeadline, RetryPeriod: flags.election.RetryPeriod,
			})
			if err != nil {
				return err
			}
			return flags.run(cmd.Context(), role.Run, role.Ready)
		},
	}
	flags.add(cmd.Flags())
	kindLimit.add(cmd.Flags())
	return cmd
}

func newDispatcherCommand(g *globals) *cobra.Command {
	var flags roleFlags
	cmd := &cobra.Command{
		Use:   "dispatcher",
		Short: "Lease work to workers, and hold the work that must wait",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := flags.election.Validate(); err != nil {
				return err
			}
			config, err := g.restConfig()
			if err != nil {
				return err
			}
			role, err := dispatcher.New(dispatcher.Options{
				Config: config, NATSURL: g.natsURL, Namespace: g.namespace, Replicas: flags.replicas, Logger: g.logger,
				LeaseDuration: flags.election.LeaseDuration, RenewDeadline: flags.election.RenewDeadline, RetryPeriod: flags.election.RetryPeriod,
			})
			if err != nil {
				return err
			}
			return flags.run(cmd.Context(), withHeapHeadroom(role.Run), role.Ready)
		},
	}
	flags.add(cmd.Flags())
	return cmd
}

// roleFlags are common to the watcher and the dispatcher.
type roleFlags struct {
	httpListen string
	replicas   int
	election   electionFlags
}

func (f *roleFlags) add(flags *pflag.FlagSet) {
	addHTTPListen(flags, &f.httpListen)
	f.election.add(flags)
	flags.IntVar(&f.replicas, "stream-replicas", 1, "copies of each JetStream stream; use 3 on a NATS cluster")
}

func (f *roleFlags) run(ctx context.Context, run, ready func(context.Context) error) error {
	if f.replicas < 1 || f.replicas > maxStreamReplicas {
		return fmt.Errorf("--stream-replicas %d: use 1 to %d", f.replicas, maxStreamReplicas)
	}
	stop, err := health.Serve(ctx, f.httpListen, ready)
	if err != nil {
		return err
	}
	defer stop()
	return run(ctx)
}

func addHTTPListen(flags *pflag.FlagSet, listen *string) {
	flags.StringVar(listen, "http-listen", "", "HOST:PORT for /healthz, /readyz and /metrics (default no port)")
}

// electionFlags have the names of kube-controller-manager's.
type electionFlags struct{ election.Durations }

func (f *electionFlags) add(flags *pflag.FlagSet) {
	defaults := election.DefaultDurations
	flags.DurationVar(&f.LeaseDuration, "leader-elect-lease-duration", defaults.LeaseDuration,
		"how long after its last renewal a leader is replaced, if nothing shows sooner that it is gone")
	flags.DurationVar(&f.RenewDeadline, "leader-elect-renew-deadline", defaults.RenewDeadline, "how long a leader goes on working once a renewal of its Lease is due")
	flags.DurationVar(&f.RetryPeriod, "leader-elect-retry-period", defaults.RetryPeriod, "time between renewals of the Lease")
}

// kindLimitFlag is a Kubernetes quantity of bytes.
type kindLimitFlag struct{ resource.QuantityValue }

func (f *kindLimitFlag) add(flags *pflag.FlagSet) {
	f.Quantity = *resource.NewQuantity(watcher.DefaultMaxKindBytes, resource.BinarySI)
	flags.Var(&f.QuantityValue, "max-kind-bytes", "most JSON to keep for one kind; a larger kind is reported as TooLarge")
}

func (f *kindLimitFlag) bytes() (int64, error) {
	if f.Sign() <= 0 {
		return 0, fmt.Errorf("--max-kind-bytes %s: use a positive size, such as 512Mi", f.String())
	}
	return f.Value(), nil
}
