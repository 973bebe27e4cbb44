// Package workers runs controller-runtime reconcilers on crdbus. Any number of processes may run
// the same controllers; none has an informer, and none leads. It guarantees:
//
//   - A controller starts when its kinds exist, and survives their going and coming back.
//   - After the last change to an object, a reconcile starts that sees it.
//   - A key is leased to one worker. The client starts no write without that lease, and the
//     reconcile's context is cancelled when the lease is lost. A request already sent may still land.
//   - A reconcile reads the change that woke it, its own writes, and those of the key's previous
//     reconcile, wherever that ran.
//   - When Run's context ends, running reconciles get time to finish.
//
// The lease and the read guarantees travel in the reconcile's context: pass it to the client.
package workers

import (
	"cmp"
	"context"
	"crypto/rand"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/runtime"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	clientgoscheme "k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/kube"
	"github.com/crdbus/crdbus/internal/telemetry"
	"github.com/crdbus/crdbus/workers/internal/catalog"
	busclient "github.com/crdbus/crdbus/workers/internal/client"
	"github.com/crdbus/crdbus/workers/internal/scope"
)

const defaultDrainTimeout = 15 * time.Second

// Options configures a Worker. Its zero value uses KUBECONFIG and NATS_URL, and opens no port.
type Options struct {
	// Scheme defaults to the built-in kinds. CustomResourceDefinition is added to any scheme.
	Scheme *runtime.Scheme
	Config *rest.Config

	NATSURL     string
	NATSOptions []nats.Option

	// HTTPListen is where to serve /healthz, /readyz and /metrics.
	HTTPListen string
	Logger     *slog.Logger

	// Instance tells apart two installs of one operator: its controllers are named INSTANCE/NAME.
	// With Namespaces or Selectors and no Instance, one is derived from them.
	Instance string
	// Namespaces confines keys and reads. Cluster-scoped objects stay in reach.
	Namespaces []string
	// Selectors confines the keys and reads of some kinds.
	Selectors []Selector

	// Singleton names a group. All work of the group's controllers goes to one replica, and starts
	// over on the next if that one leaves.
	Singleton string
	// Build names the code. A change resyncs every controller. The default follows the executable.
	Build string
	// DrainTimeout is how long reconciles may go on after Run's context ends. The default is 15 s.
	DrainTimeout time.Duration
}

// Worker is one process's share of some controllers.
type Worker struct {
	id       string
	opts     Options
	log      *slog.Logger
	throttle telemetry.Throttle
	conn     *bus.Conn
	scheme   *runtime.Scheme
	scope    scope.Scope
	probe    func(context.Context) error

	kinds    *catalog.Copy
	client   *busclient.Client
	leases   *leases
	reporter *reporter
	recorder *eventSink
	metrics  metrics
	problems problemSet

	started, draining, serving atomic.Bool
	// beatNow asks for a heartbeat ahead of time.
	beatNow chan struct{}
	tasks   atomic.Int64
	idle    broadcast

	mu          sync.RWMutex
	controllers map[string]*controller
	// revision counts changes to controllers; acknowledged is the one that the dispatcher has.
	revision, acknowledged uint64
	rejected               map[string]string
	acked                  broadcast
}

// New checks the options, and starts connecting to the bus. Run must follow.
func New(opts Options) (_ *Worker, err error) {
	w := &Worker{
		id: strings.ToLower(rand.Text()[:16]), scheme: opts.Scheme, log: cmp.Or(opts.Logger, slog.Default()),
		leases: newLeases(), beatNow: make(chan struct{}, 1), controllers: map[string]*controller{}, revision: 1,
	}
	if w.scheme == nil {
		w.scheme = runtime.NewScheme()
		utilruntime.Must(clientgoscheme.AddToScheme(w.scheme))
	}
	if !w.scheme.IsVersionRegistered(apiextensionsv1.SchemeGroupVersion) {
		utilruntime.Must(apiextensionsv1.AddToScheme(w.scheme))
	}
	if opts.Config == nil {
		if opts.Config, err = kube.Load(""); err != nil {
			return nil, err
		}
	}
	if w.scope, err = newScope(w.scheme, opts); err != nil {
		return nil, err
	}
	opts.Instance = cmp.Or(opts.Instance, w.scope.Name())
	opts.Build = cmp.Or(opts.Build, executableBuild())
	opts.DrainTimeout = cmp.Or(opts.DrainTimeout, defaultDrainTimeout)
	w.opts, w.reporter = opts, newReporter(w)

	if w.probe, err = kube.Probe(opts.Config); err != nil {
		return nil, err
	}
	if w.metrics, err = newMetrics(); err != nil {
		return nil, err
	}
	if w.recorder, err = newEventSink(w); err != nil {
		return nil, err
	}
	if w.conn, err = bus.Connect(bus.Options{URL: opts.NATSURL, Role: "worker", NATS: opts.NATSOptions, Logger: w.log}); err != nil {
		return nil, err
	}
	w.kinds = catalog.New(w.conn.Watcher())
	traced := rest.CopyConfig(opts.Config)
	traced.Wrap(telemetry.Transport)
	w.client, err = busclient.New(busclient.Options{
		Config: traced, Scheme: w.scheme, Scope: w.scope, Watcher: w.conn.Watcher(), Catalog: w.kinds,
		Build: opts.Build, Instance: opts.Instance, SecretOutlines: SecretOutlines{},
		Log: w.log, ShouldLog: w.throttle.Allow, TraceOf: traceOf,
	})
	if err != nil {
		w.conn.Close()
		return nil, err
	}
	return w, nil
}

// qualify gives a controller's name on the bus.
func (w *Worker) qualify(name string) string {
	if w.opts.Instance == "" {
		return name
	}
	return w.opts.Instance + "/" + name
}

// broadcast wakes everyone who waits for a change. Its zero value is ready.
type broadcast struct {
	mu sync.Mutex
	c  chan struct{}
}

// next is closed by the next notify. Take it before looking at the state.
func (b *broadcast) next() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.c == nil {
		b.c = make(chan struct{})
	}
	return b.c
}

func (b *broadcast) notify() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.c != nil {
		close(b.c)
		b.c = nil
	}
}

// await reports whether done came true before giveUp was closed.
func (b *broadcast) await(giveUp <-chan struct{}, done func() bool) bool {
	for !done() {
		changed := b.next()
		if done() {
			break
		}
		select {
		case <-changed:
		case <-giveUp:
			return false
		}
	}
	return true
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
