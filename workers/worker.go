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
	"strings"
	"sync/atomic"

	"go.opentelemetry.io/otel/attribute"
	"k8s.io/client-go/rest"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/kube"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/telemetry"
	"github.com/crdbus/crdbus/workers/internal/cache"
	"github.com/crdbus/crdbus/workers/internal/catalog"
	busclient "github.com/crdbus/crdbus/workers/internal/client"
	"github.com/crdbus/crdbus/workers/internal/lease"
	"github.com/crdbus/crdbus/workers/internal/run"
	"github.com/crdbus/crdbus/workers/internal/scope"
)

// Worker is one process's share of some controllers.
type Worker struct {
	// id is the worker's name on the bus. It is new at every start.
	id string
	// opts has every default filled in.
	opts    Options
	scope   scope.Scope
	started atomic.Bool

	conn      *bus.Conn
	probe     func(context.Context) error
	recorders *recorders
	kinds     *catalog.Copy
	cache     *cache.Cache
	client    *busclient.Client
	leases    *lease.Holder
	runner    *run.Runner
}

// New checks the options, and starts connecting to the bus. Run must follow.
func New(opts Options) (_ *Worker, err error) {
	w := &Worker{id: strings.ToLower(rand.Text()[:16])}
	if w.opts, err = withDefaults(opts); err != nil {
		return nil, err
	}
	if w.scope, err = newScope(w.opts.Scheme, w.opts); err != nil {
		return nil, err
	}
	w.opts.Instance = cmp.Or(w.opts.Instance, w.scope.Name())
	if w.probe, err = kube.Probe(w.opts.Config); err != nil {
		return nil, err
	}
	if w.recorders, err = newRecorders(w.opts.Config, w.opts.Logger); err != nil {
		return nil, err
	}
	w.conn, err = bus.Connect(bus.Options{URL: opts.NATSURL, Role: "worker", NATS: opts.NATSOptions, Logger: w.opts.Logger})
	if err != nil {
		return nil, err
	}
	if err := w.assemble(); err != nil {
		w.conn.Close()
		return nil, err
	}
	return w, nil
}

// assemble makes the worker's parts. Each one knows only those that come before it.
func (w *Worker) assemble() (err error) {
	id, opts, watcher, dispatcher := w.id, w.opts, w.conn.Watcher(), w.conn.Dispatcher()
	shouldLog := new(telemetry.Throttle).Allow
	traced := rest.CopyConfig(opts.Config)
	traced.Wrap(telemetry.Transport)

	w.kinds = catalog.New(watcher)
	w.leases = lease.New(lease.Options{Worker: id, Dispatcher: dispatcher, Catalog: w.kinds, Log: opts.Logger, ShouldLog: shouldLog})
	w.cache = cache.New(opts.CacheBytes)
	w.client, err = busclient.New(busclient.Options{
		Config: traced, Scheme: opts.Scheme, Scope: w.scope, Watcher: watcher, Catalog: w.kinds, Cache: w.cache,
		Build: opts.Build, Instance: opts.Instance, SecretOutlines: SecretOutlines{},
		Log: opts.Logger, ShouldLog: shouldLog, TraceOf: run.TraceOf, WaitsChanged: w.leases.ReportPrefetch,
	})
	if err != nil {
		return err
	}
	w.runner, err = run.New(run.Options{
		Leases: w.leases, Client: w.client, Catalog: w.kinds, Scope: w.scope, Watcher: watcher, Dispatcher: dispatcher,
		Log: opts.Logger, ShouldLog: shouldLog,
		SpanAttributes: func(kind protocol.KindID) []attribute.KeyValue {
			return bus.SpanAttributes("process", bus.WorkSubject(kind, id))
		},
	})
	return err
}

// qualify gives the name that a controller or a singleton group has on the bus.
func (w *Worker) qualify(name string) string {
	if w.opts.Instance == "" {
		return name
	}
	return w.opts.Instance + "/" + name
}
