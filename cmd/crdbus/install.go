package main

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/crdbus/crdbus/internal/install"
	"github.com/crdbus/crdbus/internal/submitter"
)

func newInstallCommand(g *globals) *cobra.Command {
	var timeout time.Duration
	cmd := &cobra.Command{
		Use:   "install",
		Short: "Create or upgrade crdbus's namespace, CRDs and admission policies",
		Long:  "Create or upgrade crdbus's namespace, CRDs and admission policies, and wait until they are served.\nIt needs no bus, and is safe to run again, or several times at once.",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			config, err := g.restConfig()
			if err != nil {
				return err
			}
			ctx, cancel := withTimeoutFlag(cmd.Context(), timeout)
			defer cancel()
			report, err := install.Run(ctx, install.Options{Config: config, Namespace: g.namespace, AwaitCharts: true})
			if err != nil {
				return err
			}
			out := cmd.OutOrStdout()
			fmt.Fprintf(out, "namespace %s exists\n", g.namespace)
			for _, name := range report.Served {
				fmt.Fprintf(out, "CRD %s is served\n", name)
			}
			for _, reason := range report.Kept {
				printEscaped(out, reason)
			}
			if report.DeferredOff != nil {
				fmt.Fprintf(out, "Deferred is off: %v\n", report.DeferredOff)
				return nil
			}
			fmt.Fprintf(out, "admission policy %s is in force\n", submitter.PolicyName)
			if report.Unverified > 0 {
				fmt.Fprintf(out, "%d Deferred objects existed without the policy; each waits until its annotation %s is removed\n",
					report.Unverified, submitter.UnverifiedAnnotation)
			}
			return nil
		},
	}
	cmd.Flags().DurationVar(&timeout, "timeout", 2*time.Minute, "give up after this long; 0 never does")
	return cmd
}

// withTimeoutFlag applies the value of a --timeout flag.
func withTimeoutFlag(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	if timeout == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeoutCause(ctx, timeout, fmt.Errorf("--timeout %s has passed", timeout))
}
