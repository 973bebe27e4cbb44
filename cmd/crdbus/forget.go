package main

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/crdbus/crdbus/cmd/crdbus/internal/inspect"
)

func newForgetCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:               "forget CONTROLLER",
		Short:             "Retire a controller that no worker runs, and list the finalizers that it leaves",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: g.complete(controllerName),
	}
	lease := cmd.Flags().String("lease", "", "the bus, as NAMESPACE/NAME, if several have such a controller")
	release := cmd.Flags().Bool("release-finalizers", false, "remove the finalizer that a deleted hook controller has left, skipping its clean-up")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		cluster, err := g.cluster()
		if err != nil {
			return err
		}
		var retired inspect.Retired
		switch route := g.route("worker"); {
		case *lease != "" && g.natsURL != "":
			err = errors.New("--lease and --nats-url both name a bus: pass one")
		case *release:
			return cluster.Release(cmd.Context(), g.query(cmd, args[0]), *lease, cmd.OutOrStdout())
		case *lease != "" || !route.Named():
			retired, err = cluster.Forget(cmd.Context(), g.query(cmd, args[0]), *lease)
		default:
			err = inspect.WithBus(cmd.Context(), cluster, route, func(ctx context.Context, session *inspect.Session) (err error) {
				retired, err = session.Forget(ctx, args[0])
				return err
			})
		}
		if err != nil {
			return err
		}
		return cluster.PrintLeftovers(cmd.Context(), retired, cmd.OutOrStdout())
	}
	return cmd
}
