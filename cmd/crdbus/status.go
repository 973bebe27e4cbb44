package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"reflect"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/crdbus/crdbus/cmd/crdbus/internal/inspect"
	"github.com/crdbus/crdbus/internal/controllerstatus"
)

func newStatusCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:               "status [CONTROLLER...]",
		Short:             "Show each controller, what it waits for, and the remedy",
		ValidArgsFunction: g.complete(controllerName),
	}
	output := addOutputFlag(cmd, "text", "json", "yaml")
	watch := cmd.Flags().BoolP("watch", "w", false, "print again whenever something changes")
	cmd.RunE = func(cmd *cobra.Command, names []string) error {
		cluster, err := g.cluster()
		if err != nil {
			return err
		}
		query := g.query(cmd, names...)
		report, err := cluster.Status(cmd.Context(), query)
		if err != nil {
			return err
		}
		if *watch {
			return watchStatus(cmd.Context(), cluster, query, output, cmd.OutOrStdout())
		}
		return show(output, cmd.OutOrStdout(), report, inspect.Style.Tree)
	}
	return cmd
}

// watchStatus redraws on a terminal, and otherwise appends each report that differs from the last.
func watchStatus(ctx context.Context, cluster *inspect.Cluster, query inspect.Query, output *outputFlag, out io.Writer) error {
	redraw := output.format == "text" && isTerminal(out)
	before := map[string]string{"yaml": "---\n", "text": "\n"}[output.format]
	if redraw {
		before = "\x1b[H\x1b[2J"
	}
	var last inspect.Report
	err := wait.PollUntilContextCancel(ctx, time.Second, true, func(ctx context.Context) (bool, error) {
		report := cluster.StatusOrFault(ctx, query)
		if ctx.Err() != nil || (!redraw && reflect.DeepEqual(report, last)) {
			return false, nil
		}
		last = report
		text, err := render(output, out, report, inspect.Style.Tree)
		if err == nil {
			_, err = fmt.Fprintf(out, "%s%s", before, text)
		}
		return false, err
	})
	if wait.Interrupted(err) {
		return nil
	}
	return err
}

func (g *globals) cluster() (*inspect.Cluster, error) {
	config, err := g.restConfig()
	if err != nil {
		return nil, err
	}
	return inspect.NewCluster(config)
}

// query covers every bus in the cluster, unless crdbus's namespace was named.
func (g *globals) query(cmd *cobra.Command, names ...string) inspect.Query {
	named := cmd.Flags().Changed("system-namespace") || os.Getenv("CRDBUS_NAMESPACE") != ""
	return inspect.Query{Namespace: g.namespace, OnlyNamespace: named, Names: names}
}

// complete offers the words that each controller gives.
func (g *globals) complete(words func(*controllerstatus.Object) []string) cobra.CompletionFunc {
	return func(cmd *cobra.Command, _ []string, _ string) (all []string, _ cobra.ShellCompDirective) {
		cluster, err := g.cluster()
		if err != nil {
			return nil, cobra.ShellCompDirectiveError
		}
		ctx, cancel := context.WithTimeout(cmd.Context(), 5*time.Second)
		defer cancel()
		objects, err := cluster.Controllers(ctx, g.query(cmd))
		if err != nil {
			return nil, cobra.ShellCompDirectiveError
		}
		for _, object := range objects {
			all = append(all, words(object)...)
		}
		slices.Sort(all)
		return slices.Compact(all), cobra.ShellCompDirectiveNoFileComp
	}
}

func controllerName(object *controllerstatus.Object) []string { return []string{object.Spec.Name} }

func kindNames(object *controllerstatus.Object) (names []string) {
	for _, kind := range object.Status.Kinds {
		names = append(names, kind.GroupResource().String())
	}
	return names
}
