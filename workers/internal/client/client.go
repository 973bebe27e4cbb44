// Package client is a worker's view of the cluster: controller-runtime's client interface, served
// from the watcher where that is safe and from the API server otherwise. It guarantees:
//
//   - A read with a task's context includes the task's own writes, and all that its floors and fences
//     stand for, whichever watcher answers.
//   - A List waits for a watcher that is away or listing. What the API server must answer is paged, shared
//     between callers, and bounded.
//   - A Secret's body comes from memory only if the watcher has the same version, and the API server has said
//     within the last minute that the worker may read it.
//   - A write with a task's context is not sent without the task's permit, or after the task has ended.
//   - A missing kind is never mistaken for a missing object, and is noted so that the key can wait for it.
//   - A call without a task's context counts only for the task on whose goroutines it was made.
//     The one exception protects Secrets: see Journal.Close.
//
// The user's objects are decoded or copied afresh for each call, so changing one changes no later read.
package client

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net/http"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	authorizationclient "k8s.io/client-go/kubernetes/typed/authorization/v1"
	"k8s.io/client-go/rest"
	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/cache"
	"github.com/crdbus/crdbus/workers/internal/catalog"
	"github.com/crdbus/crdbus/workers/internal/mapper"
	"github.com/crdbus/crdbus/workers/internal/objects"
	"github.com/crdbus/crdbus/workers/internal/scope"
	"github.com/crdbus/crdbus/workers/internal/writes"
)

// Options is what a Client is made of. Every field but Scope, Instance and WaitsChanged is required.
type Options struct {
	Config  *rest.Config
	Scheme  *runtime.Scheme
	Scope   scope.Scope
	Watcher protocol.Watcher
	Catalog *catalog.Copy
	Cache   *cache.Cache
	// Build and Instance keep this worker's indexes apart from those of other code.
	Build, Instance string
	// SecretOutlines is the read option by which a caller accepts the watcher's copy of a Secret's metadata.
	SecretOutlines ReadOption

	Log *slog.Logger
	// ShouldLog reports whether to log now about a fault that may repeat.
	ShouldLog func(fault string) bool
	// TraceOf gives the trace context to send to the watcher.
	TraceOf func(context.Context) string
	// WaitsChanged is called when the answer of Stalled may have changed. It must not block.
	WaitsChanged func()
}

// ReadOption is an option of both Get and List.
type ReadOption interface {
	ctrlclient.GetOption
	ctrlclient.ListOption
}

// Client is safe for concurrent use, and works before Run and after it.
type Client struct {
	// config has the write guard in its transport.
	config  *rest.Config
	scheme  *runtime.Scheme
	catalog *catalog.Copy
	callers *callers
	watcher *watcherSource
	indexes *indexes
	// scoped uses the watcher and the worker's scope. direct uses neither.
	scoped, direct *reader
	writer         *writer
}

// New checks the config, and sends no request.
func New(opts Options) (*Client, error) {
	callers := newCallers(opts.Catalog)
	config, httpClient, err := guard(opts.Config, callers)
	if err != nil {
		return nil, fmt.Errorf("the kubeconfig cannot be used: %w", err)
	}
	api, err := newAPIServer(opts, config, httpClient)
	if err != nil {
		return nil, err
	}
	// Rights are reviewed without the write guard, which would take each review for a write.
	unguarded := rest.CopyConfig(opts.Config)
	unguarded.QPS, unguarded.UserAgent = config.QPS, config.UserAgent
	reviews, err := authorizationclient.NewForConfig(unguarded)
	if err != nil {
		return nil, err
	}
	source := newWatcherSource(opts, reviews)
	bodies := newSecretBodies(opts, api, source.undeclared.rightsTo(secretsResource))
	c := &Client{
		config: config, scheme: opts.Scheme, catalog: opts.Catalog, callers: callers,
		watcher: source,
		indexes: &indexes{build: opts.Build, instance: opts.Instance, log: opts.Log, shouldLog: opts.ShouldLog},
		direct:  &reader{scheme: opts.Scheme, callers: callers, api: api, indexes: &indexes{}},
	}
	lists := newServerLists(api)
	c.scoped = &reader{
		scheme: opts.Scheme, callers: callers, api: api, indexes: c.indexes,
		scope: opts.Scope, watcher: c.watcher, secrets: bodies, secretOutlines: opts.SecretOutlines,
		lists: lists, standIns: &standIns{lists: lists, byKind: map[protocol.KindID]*standIn{}},
	}
	discover := func() (meta.RESTMapper, error) { return apiutil.NewDynamicRESTMapper(config, httpClient) }
	// The methods of a RESTMapper take no context.
	noteMissing := func(ref protocol.Ref) { callers.of(context.Background()).noteMissing(ref) }
	c.writer = &writer{scheme: opts.Scheme, callers: callers, api: api, secrets: bodies, mapper: mapper.New(opts.Catalog, discover, noteMissing)}
	return c, nil
}

// guard gives a copy of config whose requests pass through the write guard.
func guard(config *rest.Config, callers *callers) (*rest.Config, *http.Client, error) {
	server, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return nil, nil, err
	}
	config = rest.CopyConfig(config)
	config.UserAgent = cmp.Or(config.UserAgent, rest.DefaultKubernetesUserAgent())
	config.QPS = cmp.Or(config.QPS, -1) // A negative rate turns client-go's own limit off.
	authorOf := func(ctx context.Context) writes.Author { return callers.of(ctx) }
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return &writes.Guard{Prefix: server.Path, AuthorOf: authorOf, Next: next}
	})
	httpClient, err := rest.HTTPClientFor(config)
	return config, httpClient, err
}

// Run flushes the writes that are made outside any task, until ctx ends.
func (c *Client) Run(ctx context.Context) {
	defer c.watcher.stopped.Store(true)
	c.callers.backgroundWrites.Run(ctx, func(ctx context.Context, marks []protocol.Mark) protocol.Floors { return c.Flush(ctx, marks, "") })
}

// Kubernetes is the client that reconcilers use.
func (c *Client) Kubernetes() ctrlclient.Client { return readWriter{c.scoped, c.writer} }

type readWriter struct {
	*reader
	*writer
}

// APIReader reads from the API server only, and is not confined to the worker's scope.
func (c *Client) APIReader() ctrlclient.Reader { return c.direct }

// Config gives a config for other Kubernetes clients, whose writes are then guarded too.
func (c *Client) Config() *rest.Config { return rest.CopyConfig(c.config) }

// Kind gives the record of an object's kind. If the kind is not usable, the caller's key waits for it.
func (c *Client) Kind(ctx context.Context, object ctrlclient.Object) (protocol.Kind, error) {
	ref, err := objects.RefOf(c.scheme, object)
	if err != nil {
		return protocol.Kind{}, err
	}
	kind := c.kind(ctx, ref)
	if !kind.State.Usable() {
		c.callers.of(ctx).noteMissing(ref)
	}
	return kind, nil
}

// PeekKind is Kind without the wait.
func (c *Client) PeekKind(ctx context.Context, object ctrlclient.Object) (protocol.Kind, error) {
	ref, err := objects.RefOf(c.scheme, object)
	if err != nil {
		return protocol.Kind{}, err
	}
	return c.kind(ctx, ref), nil
}

func (c *Client) kind(ctx context.Context, ref protocol.Ref) protocol.Kind {
	kind, current := c.catalog.LookupExpected(ctx, ref)
	if !current && kind.State == protocol.Absent {
		kind.Condition = protocol.Condition{State: protocol.Unknown, Reason: protocol.ReasonNoWatcher, Message: "the watcher has stopped answering"}
	}
	return kind
}
