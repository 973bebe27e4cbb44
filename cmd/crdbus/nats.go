package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/types"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/crdbus/crdbus/cmd/crdbus/internal/buscerts"
	"github.com/crdbus/crdbus/internal/broker"
	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/health"
)

type natsFlags struct {
	*globals
	node       broker.NodeOptions
	httpListen string
	certDir    string
	certSecret string
	certHosts  []string
	exports    map[string]string
}

func newNATSCommand(g *globals) *cobra.Command {
	f := &natsFlags{globals: g}
	cmd := &cobra.Command{
		Use:   "nats",
		Short: "Run a NATS node that admits only crdbus's roles",
		Long: `Run a NATS server with JetStream, alone or as one node of a cluster.

Clients need a certificate, which names their role. The certificates are generated at the first
start and kept. On SIGTERM a node hands its streams and clients to the others.`,
		Example: "  crdbus nats --store-dir bus/store --cert-dir bus/certs",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := f.run(cmd.Context()); !errors.Is(err, context.Canceled) {
				return err
			}
			return nil
		},
	}
	hostname, _ := os.Hostname() // a cluster refuses a node without a name
	flags := cmd.Flags()
	flags.StringVar(&f.node.Name, "name", hostname, "this node's name, unique in its cluster")
	flags.StringVar(&f.node.StoreDir, "store-dir", "", "directory for the streams (required)")
	flags.StringVar(&f.node.Listen, "listen", "127.0.0.1:4222", "HOST:PORT for clients")
	flags.StringVar(&f.node.RouteListen, "route-listen", "127.0.0.1:6222", "HOST:PORT for the other nodes")
	flags.StringSliceVar(&f.node.Routes, "route", nil, "HOST:PORT of a node of the cluster; repeat for each")
	flags.StringVar(&f.httpListen, "http-listen", "", "HOST:PORT for /healthz, /readyz and /metrics")
	flags.StringVar(&f.certDir, "cert-dir", "", "directory that keeps the certificates")
	flags.StringVar(&f.certSecret, "cert-secret", "", "existing Secret in crdbus's namespace that keeps the certificates")
	flags.StringSliceVar(&f.certHosts, "cert-host", nil, "name or address, besides loopback, for a new server certificate")
	flags.StringToStringVar(&f.exports, "export", nil, "NAMESPACE/SECRET=ROLE: write a role's certificate to an existing Secret")
	_ = cmd.MarkFlagRequired("store-dir") // fails only for an unknown flag
	cmd.MarkFlagsOneRequired("cert-dir", "cert-secret")
	cmd.MarkFlagsMutuallyExclusive("cert-dir", "cert-secret")
	cmd.MarkFlagsMutuallyExclusive("cert-dir", "export")
	cmd.AddCommand(newNATSUsersCommand())
	return cmd
}

func (f *natsFlags) run(ctx context.Context) error {
	var exporting sync.WaitGroup
	defer exporting.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	var started atomic.Pointer[broker.Node]
	stop, err := health.Serve(ctx, f.httpListen, func(ctx context.Context) error {
		if node := started.Load(); node != nil {
			return node.Ready(ctx)
		}
		return errors.New("starting")
	})
	if err != nil {
		return err
	}
	defer stop()

	certificates, err := f.certificates(ctx, &exporting)
	if err != nil {
		return err
	}
	if f.node.ClientTLS, f.node.RouteTLS, err = certificates.ServerTLS(); err != nil {
		return err
	}
	f.node.Logger = f.logger
	node, err := broker.StartNode(f.node)
	if err != nil {
		return err
	}
	started.Store(node)
	f.logger.Info("serving NATS", "name", f.node.Name, "listen", f.node.Listen)
	return node.Serve(ctx)
}

// certificates leaves the exports running, so that one missing namespace holds up nothing else.
func (f *natsFlags) certificates(ctx context.Context, exporting *sync.WaitGroup) (buscerts.Set, error) {
	if f.certDir != "" {
		return buscerts.InDir(f.certDir, f.certHosts)
	}
	config, err := f.restConfig()
	if err != nil {
		return nil, err
	}
	client, err := corev1.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	secrets := buscerts.Secrets{Client: client, Logger: f.logger}
	set, err := secrets.Load(ctx, types.NamespacedName{Namespace: f.namespace, Name: f.certSecret}, f.certHosts)
	if err != nil {
		return nil, err
	}
	for target, role := range f.exports {
		namespace, name, ok := strings.Cut(target, "/")
		if !ok {
			return nil, fmt.Errorf("--export %s=%s: use NAMESPACE/SECRET=ROLE", target, role)
		}
		files, err := set.Client(role)
		if err != nil {
			return nil, fmt.Errorf("--export %s: %w", target, err)
		}
		exporting.Go(func() {
			_ = secrets.Export(ctx, types.NamespacedName{Namespace: namespace, Name: name}, files) // fails only at shutdown
		})
	}
	return set, nil
}

func newNATSUsersCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "users",
		Short: "Print each role's user and permissions, for the configuration of an existing NATS server",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			type user struct {
				User        string          `json:"user"`
				Permissions bus.Permissions `json:"permissions"`
			}
			var users []user
			permissions := bus.RolePermissions()
			for _, role := range slices.Sorted(maps.Keys(permissions)) {
				users = append(users, user{bus.UserName(role), permissions[role]})
			}
			out := json.NewEncoder(cmd.OutOrStdout())
			out.SetIndent("", "  ")
			out.SetEscapeHTML(false)
			return out.Encode(map[string][]user{"users": users})
		},
	}
}
