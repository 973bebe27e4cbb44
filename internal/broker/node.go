package broker

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"strconv"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"go.opentelemetry.io/otel/metric"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/telemetry"
)

// A lame duck hands over its streams, waits out the grace period, and then closes its clients one
// by one over the rest of the duration.
const (
	lameDuckGrace    = time.Second
	lameDuckDuration = 3 * time.Second
)

// handshakeSeconds allows for a node that is short of CPU while every client reconnects.
const handshakeSeconds = 5

// joinPatience is how long a node that has started is given to find the others and catch up.
const joinPatience = 3 * time.Second

// NodeOptions configures one server of a closed bus.
type NodeOptions struct {
	// Name must be unique in the cluster, and stay with the store.
	Name     string
	StoreDir string
	// Listen and RouteListen are HOST:PORT, for clients and for the other nodes.
	Listen, RouteListen string
	// Routes are the HOST:PORT of all nodes. With none, the node stands alone.
	Routes []string
	// ClientTLS must verify client certificates: their names choose the role.
	ClientTLS, RouteTLS *tls.Config
	Logger              *slog.Logger
}

// Node is a NATS server that admits each role with its own permissions, and nobody else.
type Node struct {
	*Broker
	startedAt time.Time
	gauges    metric.Registration
}

// StartNode returns once the node accepts connections. Work needs no disk, so a node whose JetStream
// cannot start runs without it, until it is started again.
func StartNode(options NodeOptions) (*Node, error) {
	started, err := startServer(options, true)
	if err != nil && !errors.Is(err, errStoreInUse) {
		storeErr := err
		if started, err = startServer(options, false); err == nil {
			cmp.Or(options.Logger, slog.Default()).Error("this node carries work but stores nothing; mend its disk and restart it", "error", storeErr)
		}
	}
	if err != nil {
		return nil, err
	}
	n := &Node{Broker: started, startedAt: time.Now()}
	if err := n.observe(); err != nil {
		n.Close()
		return nil, err
	}
	return n, nil
}

func startServer(options NodeOptions, jetStream bool) (*Broker, error) {
	config := &server.Options{
		ServerName: options.Name, JetStream: jetStream, NoSigs: true, Cluster: server.ClusterOpts{Name: bus.ClusterName},
		TLSConfig: options.ClientTLS, TLSMap: true, TLSTimeout: handshakeSeconds,
		LameDuckGracePeriod: lameDuckGrace, LameDuckDuration: lameDuckDuration,
		PingInterval: 10 * time.Second,
	}
	for role, allowed := range bus.RolePermissions() {
		config.Users = append(config.Users, &server.User{Username: bus.UserName(role), Permissions: &server.Permissions{
			Publish:   &server.SubjectPermission{Allow: allowed.Publish},
			Subscribe: &server.SubjectPermission{Allow: allowed.Subscribe},
		}})
	}
	var err error
	if config.Host, config.Port, err = splitAddress(options.Listen); err != nil {
		return nil, err
	}
	if err := joinCluster(config, options); err != nil {
		return nil, err
	}
	return start(config, Options{StoreDir: options.StoreDir, Logger: options.Logger})
}

func joinCluster(config *server.Options, options NodeOptions) (err error) {
	if len(options.Routes) == 0 {
		return nil
	}
	config.Cluster = server.ClusterOpts{
		Name: bus.ClusterName, TLSConfig: options.RouteTLS, TLSTimeout: handshakeSeconds,
		// The nodes' own addresses are not in the certificate, and not reachable through a tunnel.
		NoAdvertise:  true,
		PingInterval: 2 * time.Second, MaxPingsOut: 3,
	}
	for _, route := range options.Routes {
		if _, _, err := splitAddress(route); err != nil {
			return err
		}
		config.Routes = append(config.Routes, &url.URL{Scheme: "nats-route", Host: route})
	}
	config.Cluster.Host, config.Cluster.Port, err = splitAddress(options.RouteListen)
	return err
}

func splitAddress(address string) (host string, port int, err error) {
	host, portText, err := net.SplitHostPort(address)
	if err != nil {
		return "", 0, fmt.Errorf("a bus address must be HOST:PORT: %w", err)
	}
	number, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		return "", 0, fmt.Errorf("the bus address %q needs a port from 0 to 65535", address)
	}
	return host, cmp.Or(int(number), server.RANDOM_PORT), nil
}

// Ready gives a new node a moment to find the others, so that its clients are not cut off from
// theirs. After that it ignores JetStream: a node with no quorum or no disk still carries work.
func (n *Node) Ready(context.Context) error {
	if !n.server.Running() {
		return errors.New("the NATS server has stopped")
	}
	if time.Since(n.startedAt) < joinPatience {
		return n.storing()
	}
	return nil
}

// storing fails unless the node's JetStream is healthy and has caught up with its streams.
func (n *Node) storing() error {
	if !n.server.JetStreamEnabled() {
		return errors.New("JetStream is off, because its disk has failed")
	}
	if health := n.server.Healthz(&server.HealthzOptions{}); health.Error != "" {
		return errors.New(health.Error)
	}
	return nil
}

// Serve waits for ctx to end, then hands the node's streams and clients to the others and closes
// it. It fails if the server stops first.
func (n *Node) Serve(ctx context.Context) error {
	defer n.Close()
	defer func() { _ = n.gauges.Unregister() }()
	stop := context.AfterFunc(ctx, func() {
		if n.server.JetStreamIsClustered() {
			n.server.LameDuckShutdown()
		}
		n.server.Shutdown()
	})
	n.server.WaitForShutdown()
	if stop() {
		return errors.New("the NATS server stopped: see its log")
	}
	return nil
}

func (n *Node) observe() (err error) {
	meter := telemetry.Meter()
	clients, clientsErr := meter.Int64ObservableGauge("crdbus.nats.clients", metric.WithDescription("Clients of this NATS node."))
	stored, storedErr := meter.Int64ObservableGauge("crdbus.nats.stored", metric.WithUnit("By"), metric.WithDescription("Stream data on this node."))
	storing, storingErr := meter.Int64ObservableGauge("crdbus.nats.storing", metric.WithDescription("1 while this node's JetStream is healthy and current."))
	if err := errors.Join(clientsErr, storedErr, storingErr); err != nil {
		return err
	}
	n.gauges, err = meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		o.ObserveInt64(clients, int64(n.server.NumClients()))
		var healthy int64
		if n.storing() == nil {
			healthy = 1
		}
		o.ObserveInt64(storing, healthy)
		info, err := n.server.Jsz(nil)
		if err == nil {
			o.ObserveInt64(stored, int64(info.Store))
		}
		return err
	}, clients, stored, storing)
	return err
}
