package main

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/crdbus/crdbus/cmd/crdbus/internal/inspect"
	"github.com/crdbus/crdbus/internal/protocol"
)

func newWhyCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:               "why KIND/NAME",
		Short:             "Explain what each controller is doing with one object",
		Example:           "  crdbus why gateway/edge -n web",
		ValidArgsFunction: g.complete(kindNames),
	}
	output := addOutputFlag(cmd, "text", "json", "yaml")
	namespace := cmd.Flags().StringP("namespace", "n", "", "the object's namespace (default the context's)")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		kind, name, _ := strings.Cut(strings.Join(args, "/"), "/")
		if kind == "" || name == "" || strings.Contains(name, "/") {
			return errors.New("name one object as KIND/NAME, and its namespace with -n")
		}
		// With a bus named, a kubeconfig is optional.
		contextNamespace, _ := g.contextNamespace()
		key := protocol.Key{Namespace: cmp.Or(*namespace, contextNamespace, "default"), Name: name}
		return g.withBus(cmd.Context(), "reader", func(ctx context.Context, session *inspect.Session) error {
			explanation, err := session.Why(ctx, kind, key)
			if err != nil {
				return err
			}
			return show(output, cmd.OutOrStdout(), explanation, inspect.Style.Explanation)
		})
	}
	return cmd
}

func newEventsCommand(g *globals) *cobra.Command {
	cmd := &cobra.Command{
		Use:               "events [KIND...]",
		Short:             "Follow the feed of kind and object events",
		Example:           "  crdbus events gateways.gateway.networking.k8s.io --since 1h",
		ValidArgsFunction: g.complete(kindNames),
	}
	output := addOutputFlag(cmd, "text", "json")
	namespace := cmd.Flags().StringP("namespace", "n", "", "leave out the objects of other namespaces")
	since := cmd.Flags().Duration("since", 0, "first replay the events of this long ago and later")
	cmd.RunE = func(cmd *cobra.Command, kinds []string) error {
		if *since < 0 {
			return errors.New("--since must not be negative")
		}
		feed := inspect.Feed{Kinds: kinds, Namespace: *namespace, Since: time.Now().Add(-*since), JSON: output.format == "json"}
		err := g.withBus(cmd.Context(), "reader", func(ctx context.Context, session *inspect.Session) error {
			return session.Follow(ctx, feed, cmd.OutOrStdout())
		})
		if cmd.Context().Err() != nil {
			return nil // a signal is how following ends
		}
		return err
	}
	return cmd
}

func (g *globals) route(role string) inspect.Route {
	return inspect.Route{URL: g.natsURL, Namespace: g.namespace, Role: role, Logger: g.logger}
}

// withBus needs a kubeconfig only when no bus is named.
func (g *globals) withBus(ctx context.Context, role string, use func(context.Context, *inspect.Session) error) error {
	route := g.route(role)
	cluster, err := g.cluster()
	if err != nil && (!route.Named() || g.kubeconfig != "" || g.kubeContext != "") {
		return err
	}
	return inspect.WithBus(ctx, cluster, route, use)
}
