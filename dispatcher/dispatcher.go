// Package dispatcher turns the watcher's events into leased work, and holds the work that must
// wait. It guarantees:
//
//   - After the last change to an object, its key is granted to a worker.
//   - A key is leased to one worker at a time, through any change of leader.
//   - While several builds of a controller are live, a key goes only to one that claims it.
//   - Keys that need a missing kind are held, and go out when it arrives. Deletions are never held.
//   - Held keys, back-off and timers are kept in JetStream. While that is away work goes on, and
//     they would be lost only if the dispatcher stopped too.
//   - A dispatcher whose term has ended grants and acknowledges nothing.
package dispatcher

import (
	"context"
	"log/slog"
	"time"

	"github.com/nats-io/nats.go"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/crdbus/crdbus/internal/election"
	"github.com/crdbus/crdbus/internal/role"
)

// Options configures a Dispatcher. Its zero value uses KUBECONFIG and NATS_URL.
type Options struct {
	Config      *rest.Config
	NATSURL     string
	NATSOptions []nats.Option
	// Namespace holds the election's Lease. The default is crdbus-system.
	Namespace string
	// These time the election, as in controller-runtime. The defaults are 15 s, 10 s and 2 s.
	LeaseDuration, RenewDeadline, RetryPeriod time.Duration
	// Replicas is the number of copies of the stream of held keys. The default is 1.
	Replicas int
	Logger   *slog.Logger
}

// Dispatcher is one replica: the leader, or a standby.
type Dispatcher struct {
	role     *role.Role
	cluster  dynamic.Interface
	replicas int
}

// New checks the options and starts connecting to the bus.
func New(opts Options) (*Dispatcher, error) {
	r, err := role.New("dispatcher", role.Options{
		Config: opts.Config, NATSURL: opts.NATSURL, NATSOptions: opts.NATSOptions, Namespace: opts.Namespace, Logger: opts.Logger,
		Durations: election.Durations{LeaseDuration: opts.LeaseDuration, RenewDeadline: opts.RenewDeadline, RetryPeriod: opts.RetryPeriod},
	})
	if err != nil {
		return nil, err
	}
	config := rest.CopyConfig(r.Config)
	config.QPS, config.RateLimiter = -1, nil // The status writer limits its own rate.
	cluster, err := dynamic.NewForConfig(config)
	if err != nil {
		r.Conn.Close()
		return nil, err
	}
	return &Dispatcher{role: r, cluster: cluster, replicas: max(opts.Replicas, 1)}, nil
}

// Run stands by and leads in turn until ctx ends. It fails only on bad settings, or if NATS closes
// the connection for good.
func (d *Dispatcher) Run(ctx context.Context) error { return d.role.Run(ctx, d.lead) }

// Ready fails while the bus or the API server is out of reach.
func (d *Dispatcher) Ready(ctx context.Context) error { return d.role.Ready(ctx) }

// Close ends the connection to the bus.
func (d *Dispatcher) Close() { d.role.Conn.Close() }
