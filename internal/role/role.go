// Package role runs what the watcher and the dispatcher have in common.
//
// A role takes a Lease only while it has the bus. A leader that loses the bus keeps its term and its state,
// unless a standby that has the bus takes over. Only bad settings end it, or a connection that NATS
// has closed for good.
package role

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"

	"github.com/nats-io/nats.go"
	"k8s.io/client-go/rest"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/election"
	"github.com/crdbus/crdbus/internal/kube"
	"github.com/crdbus/crdbus/internal/telemetry"
)

// Options are the settings of one replica.
type Options struct {
	Config      *rest.Config
	NATSURL     string
	NATSOptions []nats.Option
	Namespace   string
	Durations   election.Durations
	// Warm, if it is set, says whether the replica could take over at once.
	Warm   func() bool
	Logger *slog.Logger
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
		r.Config, err = kube.Load("")
		if err != nil {
			return nil, err
		}
	}
	r.Conn, err = bus.Connect(bus.Options{URL: opts.NATSURL, Role: name, NATS: opts.NATSOptions, Logger: r.Log})
	if err != nil {
		return nil, err
	}
	r.election, err = election.New(election.Options{
		Config: r.Config, Namespace: r.Namespace, Name: "crdbus-" + name, Durations: opts.Durations,
		Warm: opts.Warm, Join: r.Conn.JoinElection, Logger: r.Log,
	})
	if err != nil {
		r.Conn.Close()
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
	shutdown := telemetry.Start(ctx, "crdbus-"+r.name)
	defer shutdown(context.WithoutCancel(ctx))
	err := r.Conn.UntilClosed(ctx, func(ctx context.Context) error { return r.verifyAndStand(ctx, lead) })
	if errors.Is(err, ctx.Err()) {
		return nil // Being stopped is not a failure.
	}
	return err
}

func (r *Role) verifyAndStand(ctx context.Context, lead func(context.Context, *election.Term) error) error {
	if err := kube.Verify(ctx, r.Config); err != nil {
		return err
	}
	if err := r.Conn.Verify(ctx); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	var seeking sync.WaitGroup
	defer seeking.Wait()
	defer cancel()
	seeking.Go(func() { r.Conn.SeekPeers(ctx) })
	return r.election.Run(ctx, lead)
}
