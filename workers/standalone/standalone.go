// Package standalone runs an operator as one binary, with no NATS server to deploy: the bus, the
// watcher and the dispatcher run inside its process. It guarantees:
//
//   - Controllers behave as they do on a shared bus.
//   - Of an operator's replicas, one works and the others stand by. Operators with different names
//     never block each other.
//   - A replica that is killed is replaced at once by one that has the same StoreDir or, with none, the same
//     temporary directory. Any other waits for the Lease to run out, since replicas share no bus.
//   - No port opens unless asked for, and the bus's port only with credentials.
//   - On shutdown the worker drains while the watcher and dispatcher still serve it.
package standalone

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"

	"github.com/crdbus/crdbus/dispatcher"
	"github.com/crdbus/crdbus/internal/broker"
	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/election"
	"github.com/crdbus/crdbus/internal/health"
	"github.com/crdbus/crdbus/internal/kube"
	"github.com/crdbus/crdbus/internal/telemetry"
	"github.com/crdbus/crdbus/watcher"
	"github.com/crdbus/crdbus/workers"
)

// Options configures an Operator.
type Options struct {
	// Name is required. It names the Lease that the operator's replicas compete for.
	Name string
	// Namespace holds the Lease. The default is crdbus-system, which is created if need be.
	Namespace string
	// These time the election, as in controller-runtime. The defaults are 15 s, 10 s and 2 s.
	LeaseDuration, RenewDeadline, RetryPeriod time.Duration
	// StoreDir keeps back-off, timers and the event feed across restarts. Without it they start over.
	StoreDir string

	// NATSListen is a HOST:PORT on which to offer the bus to other processes, such as `crdbus why`.
	// It needs NATSUser and NATSPassword.
	NATSListen             string
	NATSUser, NATSPassword string

	// MaxKindBytes bounds the JSON that the watcher keeps for one kind.
	MaxKindBytes int64

	// Worker configures the worker. Its NATSURL and NATSOptions must be empty.
	Worker workers.Options
}

// Operator is a worker together with all that it needs. Add controllers as on any worker.
type Operator struct {
	*workers.Worker

	config     *rest.Config
	httpListen string
	election   *election.Election
	broker     *broker.Broker
	watcher    *watcher.Watcher
	dispatcher *dispatcher.Dispatcher
	started    atomic.Bool
	closed     sync.Once
}

// New checks the options and starts the embedded bus. Run or Close must follow.
func New(options Options) (_ *Operator, err error) {
	worker := options.Worker
	if options.Name == "" {
		return nil, errors.New("standalone.Options.Name is required: it names the operator's Lease")
	}
	if worker.NATSURL != "" || len(worker.NATSOptions) > 0 {
		return nil, errors.New("a standalone operator has its own bus: leave NATSURL and NATSOptions empty, or use workers.New")
	}
	if worker.Config == nil {
		if worker.Config, err = kube.Load(""); err != nil {
			return nil, err
		}
	}

	o := &Operator{config: worker.Config, httpListen: worker.HTTPListen}
	o.election, err = election.New(election.Options{
		Config: o.config, Namespace: options.Namespace, Name: options.Name, Logger: worker.Logger,
		Durations: election.Durations{LeaseDuration: options.LeaseDuration, RenewDeadline: options.RenewDeadline, RetryPeriod: options.RetryPeriod},
		LockDir:   cmp.Or(options.StoreDir, os.TempDir()),
	})
	if err != nil {
		return nil, err
	}
	o.broker, err = broker.Start(broker.Options{
		StoreDir: options.StoreDir, Listen: options.NATSListen, User: options.NATSUser, Password: options.NATSPassword, Logger: worker.Logger,
	})
	if err != nil {
		return nil, err
	}
	if err := o.connect(options, worker); err != nil {
		o.Close()
		return nil, err
	}
	return o, nil
}

func (o *Operator) connect(options Options, worker workers.Options) (err error) {
	worker.NATSURL, worker.NATSOptions, worker.HTTPListen = o.broker.URL(), append(o.broker.ClientOptions(), bus.WithShortcut()), ""
	o.watcher, err = watcher.New(watcher.Options{
		Config: o.config, NATSURL: worker.NATSURL, NATSOptions: worker.NATSOptions,
		Namespace: options.Namespace, MaxKindBytes: options.MaxKindBytes, Logger: worker.Logger,
	})
	if err != nil {
		return err
	}
	o.dispatcher, err = dispatcher.New(dispatcher.Options{
		Config: o.config, NATSURL: worker.NATSURL, NATSOptions: worker.NATSOptions, Namespace: options.Namespace, Logger: worker.Logger,
	})
	if err != nil {
		return err
	}
	o.Worker, err = workers.New(worker)
	return err
}

// Run works or stands by until ctx ends, drains, and returns nil. It waits for an API server that
// is out of reach, and fails only on bad settings. It can be called once.
func (o *Operator) Run(ctx context.Context) error {
	if o.started.Swap(true) {
		return errors.New("this operator has been run already; make another with standalone.New")
	}
	defer o.Close()
	stopTracing := telemetry.Start(ctx, filepath.Base(os.Args[0]))
	defer stopTracing(ctx)
	stopServing, err := health.Serve(ctx, o.httpListen, o.Ready)
	if err != nil {
		return err
	}
	defer stopServing()

	group, working := errgroup.WithContext(ctx)
	leading, resign := context.WithCancel(context.WithoutCancel(ctx))
	defer resign()
	group.Go(func() error { return o.election.Run(leading, o.lead) })
	group.Go(func() error {
		defer resign()
		return o.Worker.Run(working)
	})
	return group.Wait()
}

// Start is Run, under the name that a controller-runtime manager calls.
func (o *Operator) Start(ctx context.Context) error { return o.Run(ctx) }

// Ready fails while the API server or the Lease is out of reach. A standby is ready.
func (o *Operator) Ready(ctx context.Context) error {
	return errors.Join(o.election.Ready(ctx), o.Worker.Ready(ctx))
}

// lead runs both roles under one term: replicas share no bus, so a watcher that led in one and a
// dispatcher that led in another would never meet.
func (o *Operator) lead(ctx context.Context, term *election.Term) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return o.watcher.Lead(ctx, term) })
	group.Go(func() error { return o.dispatcher.Lead(ctx, term) })
	return group.Wait()
}

// Close stops the bus of an operator that will not be run. Run does so itself.
func (o *Operator) Close() {
	o.closed.Do(func() {
		if o.dispatcher != nil {
			o.dispatcher.Close()
		}
		if o.watcher != nil {
			o.watcher.Close()
		}
		o.broker.Close()
	})
}
