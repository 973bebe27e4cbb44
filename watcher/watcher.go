// Package watcher watches CRDs and the kinds that controllers need, publishes what changes, and
// answers the workers' reads. It guarantees:
//
//   - A change is stored before it is published, so a read that follows an event sees it.
//   - A kind's events are numbered in order. When some may be missing, the numbers jump.
//   - A read is refused, never stale, if the store lacks a write that the reader knows of.
//   - A failed request never makes a kind Absent, and one failing kind holds up no other.
//   - There is one watch for each needed kind and replica, however many workers there are.
//   - The data of a Secret is never requested, stored or published.
//   - A standby watches all that the leader does, so a term starts with no list. The stores outlast
//     terms, and the connection to the bus.
//   - A watcher whose term has ended answers nothing. One that does not know it yet is ignored by
//     everyone who has heard of its successor.
package watcher

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	"k8s.io/client-go/rest"

	"github.com/crdbus/crdbus/internal/election"
	"github.com/crdbus/crdbus/internal/role"
	"github.com/crdbus/crdbus/watcher/internal/apiserver"
)

// DefaultMaxKindBytes is the default of Options.MaxKindBytes.
const DefaultMaxKindBytes = 1 << 30

// Options configures a Watcher. Its zero value uses KUBECONFIG and NATS_URL.
type Options struct {
	Config      *rest.Config
	NATSURL     string
	NATSOptions []nats.Option
	// Namespace holds the election's Lease. The default is crdbus-system.
	Namespace string
	// These time the election, as in controller-runtime. The defaults are 15 s, 10 s and 2 s.
	LeaseDuration, RenewDeadline, RetryPeriod time.Duration
	// Replicas is the number of copies of each stream. The default is 1.
	Replicas int
	// MaxKindBytes bounds the JSON kept for one kind. A larger kind is Unavailable.
	MaxKindBytes int64
	Logger       *slog.Logger
}

// Watcher is one replica: the active one, or a standby.
type Watcher struct {
	role           *role.Role
	api            *apiserver.Client
	streamReplicas int
	maxKindBytes   int64
	// replica is nil unless Run or Lead is running.
	replica atomic.Pointer[replica]
}

// New checks the options and starts connecting to the bus.
func New(opts Options) (*Watcher, error) {
	w := &Watcher{streamReplicas: max(opts.Replicas, 1), maxKindBytes: cmp.Or(opts.MaxKindBytes, DefaultMaxKindBytes)}
	r, err := role.New("watcher", role.Options{
		Config: opts.Config, NATSURL: opts.NATSURL, NATSOptions: opts.NATSOptions, Namespace: opts.Namespace, Logger: opts.Logger,
		Durations: election.Durations{LeaseDuration: opts.LeaseDuration, RenewDeadline: opts.RenewDeadline, RetryPeriod: opts.RetryPeriod},
		Warm:      func() bool { return w.warm() == nil },
	})
	if err != nil {
		return nil, err
	}
	api, err := apiserver.New(r.Config, w.maxKindBytes)
	if err != nil {
		r.Conn.Close()
		return nil, err
	}
	w.role, w.api = r, api
	return w, nil
}

// Run stands by and leads in turn until ctx ends. It fails only on bad settings, or if NATS closes
// the connection for good.
func (w *Watcher) Run(ctx context.Context) error {
	return w.withReplica(ctx, func(ctx context.Context, r *replica) error { return w.role.Run(ctx, r.lead) })
}

// Lead is one term of Run, for a caller that holds the election itself and then calls Close. The
// watches last only as long as the term.
func (w *Watcher) Lead(ctx context.Context, term *election.Term) error {
	return w.role.Conn.UntilClosed(ctx, func(ctx context.Context) error {
		return w.withReplica(ctx, func(ctx context.Context, r *replica) error { return r.lead(ctx, term) })
	})
}

// Ready fails while the bus or the API server is out of reach. On a standby it also fails until the
// needed kinds have been listed, so that a rolling update hands over to a replica that has them.
func (w *Watcher) Ready(ctx context.Context) error {
	if err := w.role.Ready(ctx); err != nil {
		return err
	}
	return w.warm()
}

// warm fails while this replica is a standby that could not take over at once.
func (w *Watcher) warm() error {
	r := w.replica.Load()
	switch {
	case r == nil:
		return errors.New("the watcher is not running")
	case r.leading():
		return nil
	}
	return r.warm()
}

// Close ends the connection to the bus.
func (w *Watcher) Close() { w.role.Conn.Close() }
