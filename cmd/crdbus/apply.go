package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/printers"

	"github.com/crdbus/crdbus/cmd/crdbus/internal/apply"
	"github.com/crdbus/crdbus/internal/manifest"
)

type applyFlags struct {
	source    manifest.Source
	namespace string
	dryRun    string
	force     bool
	wait      bool
	timeout   time.Duration
}

func newApplyCommand(g *globals) *cobra.Command {
	var f applyFlags
	cmd := &cobra.Command{
		Use:   "apply -f PATH",
		Short: "Apply manifests in any order, deferring those whose kind is not installed yet",
		Example: `  crdbus apply -f app.yaml
  crdbus apply -R -f manifests/ --wait --timeout 10m
  helm template ./chart | crdbus apply -n shop -f -`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd, g) },
	}
	addSourceFlags(cmd, &f.source)
	flags := cmd.Flags()
	flags.StringVarP(&f.namespace, "namespace", "n", "", "namespace of the objects that name none (default the context's)")
	flags.StringVar(&f.dryRun, "dry-run", string(apply.DryRunNone), "none, client, or server, which also validates each object")
	flags.Lookup("dry-run").NoOptDefVal = string(apply.DryRunServer)
	flags.BoolVar(&f.force, "force", false, "go ahead with a CRD change that was refused because it would lose data")
	flags.BoolVar(&f.wait, "wait", false, "show progress until every deferred object is applied")
	flags.DurationVar(&f.timeout, "timeout", 0, "give up after this long; with 0, --wait never does, and an object is retried for 30s")
	return cmd
}

func addSourceFlags(cmd *cobra.Command, source *manifest.Source) {
	cmd.Flags().StringSliceVarP(&source.Paths, "filename", "f", nil, "file or folder to read, or - for standard input; may be repeated")
	cmd.Flags().BoolVarP(&source.Recursive, "recursive", "R", false, "read subfolders too")
}

func readSource(cmd *cobra.Command, source manifest.Source) ([]manifest.Object, error) {
	if len(source.Paths) == 0 {
		return nil, errors.New("name a file or folder with -f, or standard input with -f -")
	}
	source.Stdin = cmd.InOrStdin()
	return source.Read()
}

func (f applyFlags) run(cmd *cobra.Command, g *globals) error {
	dryRun := apply.DryRun(f.dryRun)
	if !slices.Contains([]apply.DryRun{apply.DryRunNone, apply.DryRunClient, apply.DryRunServer}, dryRun) {
		return fmt.Errorf("--dry-run=%s: use none, client or server", f.dryRun)
	}
	objects, err := readSource(cmd, f.source)
	if err != nil {
		return err
	}
	config, err := g.restConfig()
	if err != nil {
		return err
	}
	contextNamespace, err := g.contextNamespace()
	if err != nil {
		return err
	}
	applier, err := apply.New(apply.Options{
		Config: config, Namespace: cmp.Or(f.namespace, contextNamespace), EnforceNamespace: f.namespace != "", DryRun: dryRun, Force: f.force,
		Report: func(r apply.Result) { printApplyResult(cmd, r, dryRun) },
	})
	if err != nil {
		return err
	}
	ctx, cancel := withTimeoutFlag(cmd.Context(), f.timeout)
	defer cancel()
	deferred, err := applier.Apply(ctx, objects)
	if err != nil || !f.wait || dryRun != apply.DryRunNone {
		return err
	}
	return applier.Wait(ctx, deferred)
}

func printApplyResult(cmd *cobra.Command, r apply.Result, dryRun apply.DryRun) {
	out, line := cmd.OutOrStdout(), r.Name()+" "+string(r.Action)
	if r.Action == apply.Failed {
		out, line = cmd.ErrOrStderr(), r.Object.Position.String()+": "+line
	}
	if r.Detail != "" {
		line += ": " + r.Detail
	}
	if dryRun != apply.DryRunNone {
		line += fmt.Sprintf(" (%s dry run)", dryRun)
	}
	printEscaped(out, line)
	for _, warning := range r.Warnings {
		printEscaped(cmd.ErrOrStderr(), "warning: "+r.Name()+": "+warning)
	}
}

// printEscaped keeps text from manifests and the cluster from driving the terminal.
func printEscaped(out io.Writer, line string) { fmt.Fprintln(out, printers.EscapeTerminal(line)) }
