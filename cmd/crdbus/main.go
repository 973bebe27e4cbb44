// Command crdbus runs the roles of crdbus, and inspects and feeds a cluster that runs them.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	// The first signal drains; a second one kills.
	context.AfterFunc(ctx, stop)

	if err := newRootCommand().ExecuteContext(ctx); err != nil {
		fmt.Fprintln(os.Stderr, "crdbus:", err)
		os.Exit(1)
	}
}

func newRootCommand() *cobra.Command {
	g := &globals{}
	root := &cobra.Command{
		Use:           "crdbus",
		Short:         "Run Kubernetes controllers that do not care in which order things are installed",
		Version:       buildVersion(),
		SilenceUsage:  true,
		SilenceErrors: true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			return g.startLogging(cmd.ErrOrStderr())
		},
	}
	g.addFlags(root)
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see '%s --help'", err, cmd.CommandPath())
	})

	root.AddCommand(newInstallCommand(g))
	root.AddCommand(newApplyCommand(g))
	root.AddCommand(newCRDsCommand(g))
	root.AddCommand(newRunCommand(g))
	root.AddCommand(newWatcherCommand(g))
	root.AddCommand(newDispatcherCommand(g))
	root.AddCommand(newWorkerCommand(g))
	root.AddCommand(newNATSCommand(g), newProbeCommand())
	root.AddCommand(newStatusCommand(g))
	root.AddCommand(newWhyCommand(g))
	root.AddCommand(newEventsCommand(g))
	root.AddCommand(newForgetCommand(g))
	root.AddCommand(newVersionCommand())
	return root
}
