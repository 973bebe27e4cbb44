// Package role runs what the watcher and the dispatcher have in common.
//
// A role stands for election only while it has the bus, and steps down when it loses the bus, so
// that a replica that can do the work takes over. Only bad settings end it.
package role

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/nats-io/nats.go"
	"k8s.io/client-go/rest"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/election"
	"github.com/crdbus/crdbus/internal/kube"
	"github.com/crdbus/crdbus/internal/telemetry"
)

// busPatience is how long a leader keeps its Lease without the bus. It outlasts a reconnect to
// another NATS node.
const busPatience = 2 * time.Second

// Options are the settings of one replica.
type Options struct {
	Config      *rest.Config
	NATSURL     string
	NATSOptions []nats.Option
	Namespace   string
	Logger      *slog.Logger
}

// Role is one replica's connections.
type Role struct {
	Conn      *bus.Conn
	Config    *rest.Config
	Namespace string
	Log       *slog.Logger

	name     string
	election *election.Election
}

// New connects a role, whose Lease is crdbus-NAME.
func New(name string, opts Options) (_ *Role, err error) {
	r := &Role{
		name: name, Config: opts.Config,
		Namespace: cmp.Or(opts.Namespace, kube.DefaultNamespace),
		Log:       cmp.Or(opts.Logger, slog.Default()).With("role", name),
	}
	if r.Config == nil {
		if r.Config, err = kube.Load(""); err != nil {
			return nil, err
		}
	}
	r.election, err = election.New(election.Options{Config: r.Config, Namespace: r.Namespace, Name: "crdbus-" + name, Logger: r.Log})
	if err != nil {
		return nil, err
	}
	r.Conn, err = bus.Connect(bus.Options{URL: opts.NATSURL, Role: name, NATS: opts.NATSOptions, Logger: r.Log})
	if err != nil {
		return nil, err
	}
	return r, nil
}

// Ready fails while the bus or the API server is out of reach. A standby is ready.
func (r *Role) Ready(ctx context.Context) error {
	if err := r.Conn.Ready(); err != nil {
		return err
	}
	return r.election.Ready(ctx)
}

// Run calls lead for each term that it wins, until ctx ends. It closes the connection.
func (r *Role) Run(ctx context.Context, lead func(context.Context, *election.Term) error) error {
	defer r.Conn.Close()
	shutdown, err := telemetry.Start(ctx, "crdbus-"+r.name)
	if err != nil {
		return err
	}
	defer shutdown(context.WithoutCancel(ctx))
	err = kube.Verify(ctx, r.Config)
	if err == nil {
		err = r.Conn.Verify(ctx)
	}
	for err == nil && r.await(ctx, true, nil) {
		campaign, stop := context.WithCancel(ctx)
		go func() {
			defer stop()
			for r.await(campaign, false, nil) && r.await(campaign, true, time.After(busPatience)) {
				r.Log.Debug("back on the bus")
			}
		}()
		err = r.election.Run(campaign, lead)
		stop()
	}
	if errors.Is(err, ctx.Err()) {
		return nil
	}
	return err
}

// await reports whether the connection reached a state before ctx ended or giveUp fired.
func (r *Role) await(ctx context.Context, connected bool, giveUp <-chan time.Time) bool {
	for ctx.Err() == nil {
		changed := r.Conn.Changed()
		if r.Conn.Connected() == connected {
			return true
		}
		select {
		case <-changed:
		case <-ctx.Done():
		case <-giveUp:
			return false
		}
	}
	return false
}
