package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/cli-runtime/pkg/printers"

	"github.com/crdbus/crdbus/internal/crdchange"
	"github.com/crdbus/crdbus/internal/manifest"
	"github.com/crdbus/crdbus/workers/sharedcrd"
)

func newCRDsCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "crds",
		Short: "Install and remove CRDs that several parties ship",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(newCRDsInstallCommand(g), newCRDsUninstallCommand(g), newCRDsListCommand(g))
	return cmd
}

// crdsFlags are common to install and uninstall.
type crdsFlags struct {
	source  manifest.Source
	owner   string
	timeout time.Duration
}

func (f *crdsFlags) add(cmd *cobra.Command) {
	addSourceFlags(cmd, &f.source)
	cmd.Flags().StringVar(&f.owner, "owner", "", "who needs the CRDs, such as NAMESPACE/RELEASE (required)")
	cmd.Flags().DurationVar(&f.timeout, "timeout", 2*time.Minute, "give up after this long; 0 never does")
	cobra.CheckErr(cmd.MarkFlagRequired("owner"))
}

func (f *crdsFlags) read(cmd *cobra.Command) ([]*apiextensionsv1.CustomResourceDefinition, error) {
	f.source.Stdin = cmd.InOrStdin()
	crds, notes, err := f.source.ReadCRDs()
	for _, note := range notes {
		printEscaped(cmd.ErrOrStderr(), note)
	}
	return crds, err
}

func newSharedCRDs(g *globals) (*sharedcrd.Client, error) {
	config, err := g.restConfig()
	if err != nil {
		return nil, err
	}
	return sharedcrd.New(config)
}

func newCRDsInstallCommand(g *globals) *cobra.Command {
	var (
		f       crdsFlags
		release string
		force   bool
	)
	cmd := &cobra.Command{
		Use:     "install -f PATH --owner NAME",
		Short:   "Install or upgrade CRDs as one of their owners, never downgrading",
		Example: "  crdbus crds install -f crds/ --owner shop/ingress --release 1.4.0",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			crds, err := f.read(cmd)
			if err != nil {
				return err
			}
			shared, err := newSharedCRDs(g)
			if err != nil {
				return err
			}
			ctx, cancel := withTimeoutFlag(cmd.Context(), f.timeout)
			defer cancel()
			install := shared.Install
			if force {
				install = shared.ForceInstall
			}
			results, err := install(ctx, sharedcrd.Owner{Name: f.owner, Release: release}, crds...)
			printCRDResults(cmd, results)
			if _, refused := errors.AsType[*crdchange.LossError](err); refused {
				return fmt.Errorf("%w\n--force accepts the loss", err)
			}
			return err
		},
	}
	f.add(cmd)
	cmd.Flags().StringVar(&release, "release", "", "version of the CRDs themselves, such as 1.4.0 (default each CRD's crdbus.dev/release annotation)")
	cmd.Flags().BoolVar(&force, "force", false, "install a copy even if stored objects or other owners would lose data")
	cobra.CheckErr(cmd.MarkFlagRequired("filename"))
	return cmd
}

func newCRDsUninstallCommand(g *globals) *cobra.Command {
	var f crdsFlags
	cmd := &cobra.Command{
		Use:   "uninstall --owner NAME [CRD... | -f PATH]",
		Short: "Give up an owner's share; a CRD goes when it has no owner and no objects",
		Long:  "Give up an owner's share of the named CRDs, or of all its CRDs.\nA CRD is deleted only when it has no owner and no objects.",
		RunE: func(cmd *cobra.Command, names []string) error {
			if len(f.source.Paths) > 0 {
				crds, err := f.read(cmd)
				if err != nil {
					return err
				}
				for _, crd := range crds {
					names = append(names, crd.Name)
				}
			}
			shared, err := newSharedCRDs(g)
			if err != nil {
				return err
			}
			ctx, cancel := withTimeoutFlag(cmd.Context(), f.timeout)
			defer cancel()
			results, err := shared.Uninstall(ctx, f.owner, names...)
			printCRDResults(cmd, results)
			if err == nil && len(results) == 0 {
				printEscaped(cmd.OutOrStdout(), f.owner+" owns no CRDs")
			}
			return err
		},
	}
	f.add(cmd)
	return cmd
}

func printCRDResults(cmd *cobra.Command, results []sharedcrd.Result) {
	for _, result := range results {
		printEscaped(cmd.OutOrStdout(), result.String())
		for _, warning := range result.Warnings {
			printEscaped(cmd.ErrOrStderr(), "warning: "+result.Name+": "+warning)
		}
	}
}

func newCRDsListCommand(g *globals) *cobra.Command {
	var output string
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List shared CRDs and their owners",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if output != "" && output != "json" {
				return fmt.Errorf("--output %q: use json", output)
			}
			shared, err := newSharedCRDs(g)
			if err != nil {
				return err
			}
			crds, err := shared.List(cmd.Context())
			if err != nil {
				return err
			}
			if output == "json" {
				return json.NewEncoder(cmd.OutOrStdout()).Encode(crds)
			}
			table := printers.GetNewTabWriter(cmd.OutOrStdout())
			fmt.Fprintln(table, "NAME\tRELEASE\tVERSIONS\tOWNERS")
			for _, crd := range crds {
				printEscaped(table, strings.Join([]string{
					crd.Name, cmp.Or(crd.Release, "<unknown>"), strings.Join(crd.Versions, ","), cmp.Or(strings.Join(crd.Owners, ","), "<none>"),
				}, "\t"))
			}
			return table.Flush()
		},
	}
	cmd.Flags().StringVarP(&output, "output", "o", "", "json, instead of a table")
	return cmd
}
