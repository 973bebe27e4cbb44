package client

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"
	"unsafe"

	"github.com/go-logr/logr"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/rest"
	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/retry"
	"github.com/crdbus/crdbus/workers/internal/catalog"
	"github.com/crdbus/crdbus/workers/internal/mapper"
)

// A cluster's API servers learn of a new CRD at slightly different times. So a 404 for a kind that
// should exist is retried for newKindPatience, with waits between these bounds.
const (
	newKindPatience    = time.Second
	newKindFirstWait   = 10 * time.Millisecond
	newKindLongestWait = 200 * time.Millisecond
)

// apiServer finds how a kind is served, and makes the requests that do not go to the watcher.
type apiServer struct {
	catalog   *catalog.Copy
	config    *rest.Config
	discovery *discovery.DiscoveryClient
	// writerOptions lacks only the mapper.
	writerOptions ctrlclient.Options

	mu         sync.Mutex
	writers    map[protocol.KindID]kindWriter
	discovered map[protocol.Ref]protocol.Kind
}

// kindWriter is a client for one kind. controller-runtime's client remembers a kind's name and scope
// for ever, so it is replaced when a new CRD changes them.
type kindWriter struct {
	ctrlclient.Client
	kind       string
	namespaced bool
}

func newAPIServer(opts Options, config *rest.Config, httpClient *http.Client) (*apiServer, error) {
	discoveryClient, err := discovery.NewDiscoveryClientForConfigAndClient(config, httpClient)
	if err != nil {
		return nil, err
	}
	config = rest.CopyConfig(config)
	if config.WarningHandler == nil && config.WarningHandlerWithContext == nil {
		config.WarningHandlerWithContext = warningLog{opts.Log, opts.ShouldLog}
	}
	return &apiServer{
		catalog: opts.Catalog, config: config, discovery: discoveryClient,
		writerOptions: ctrlclient.Options{HTTPClient: httpClient, Scheme: opts.Scheme, Log: logr.FromSlogHandler(opts.Log.Handler())},
		writers:       map[protocol.KindID]kindWriter{}, discovered: map[protocol.Ref]protocol.Kind{},
	}, nil
}

type warningLog struct {
	log       *slog.Logger
	shouldLog func(string) bool
}

func (l warningLog) HandleWarningHeaderWithContext(ctx context.Context, _ int, _, text string) {
	if l.shouldLog(text) {
		l.log.WarnContext(ctx, "the API server warns", "warning", text)
	}
}

// getRequest starts a GET of a kind's collection, as JSON.
func (a *apiServer) getRequest(kind protocol.Kind, namespace string, options runtime.Object) *rest.Request {
	root := "/apis"
	if kind.Group == "" {
		root = "/api"
	}
	return a.discovery.RESTClient().Get().Timeout(a.config.Timeout).SetHeader("Accept", "application/json").
		AbsPath(root, kind.Group, kind.Version).NamespaceIfScoped(namespace, kind.Namespaced).Resource(kind.Resource).
		SpecificallyVersionedParams(options, metav1.ParameterCodec, metav1.SchemeGroupVersion)
}

func fetch(ctx context.Context, request *rest.Request) (document.Document, error) {
	doc, err := documentOf(request.Do(ctx))
	return doc, asKindError(err)
}

func documentOf(result rest.Result) (document.Document, error) {
	if err := result.Error(); err != nil {
		return "", err
	}
	data, err := result.Raw()
	// Nothing writes to data again, so the document can share it. That spares a copy of every body.
	return document.Document(unsafe.String(unsafe.SliceData(data), len(data))), err
}

func (a *apiServer) writer(kind protocol.Kind) (ctrlclient.Client, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if known, ok := a.writers[kind.KindID]; ok && known.kind == kind.Kind && known.namespaced == kind.Namespaced {
		return known.Client, nil
	}
	c, err := newKindClient(kind, a.config, a.writerOptions)
	if err != nil {
		return nil, err
	}
	a.writers[kind.KindID] = kindWriter{c, kind.Kind, kind.Namespaced}
	return c, nil
}

// withKind resolves a kind and runs a request against it. If the kind is missing, the caller's key waits for it.
func (a *apiServer) withKind(ctx context.Context, who caller, ref protocol.Ref, request func(protocol.Kind) error) error {
	try := func() error {
		kind, err := a.resolve(ctx, who, ref)
		if err != nil {
			return err
		}
		return request(kind)
	}
	if err := try(); !errors.Is(err, errKindNotServed) {
		return err
	}
	waits := retry.Schedule(newKindFirstWait, newKindLongestWait)
	for giveUpAt := time.Now().Add(newKindPatience); time.Now().Before(giveUpAt); {
		if !retry.Sleep(ctx, waits.NextBackOff()) {
			return context.Cause(ctx)
		}
		if err := try(); !errors.Is(err, errKindNotServed) {
			return err
		}
	}
	who.noteMissing(ref)
	return noMatch(ref)
}

// resolve finds how a kind is served, from the catalog if it can and otherwise from discovery.
func (a *apiServer) resolve(ctx context.Context, who caller, ref protocol.Ref) (protocol.Kind, error) {
	kind, current := a.catalog.LookupExpected(ctx, ref)
	if kind.Served() || kind.Reason == protocol.ReasonListing {
		return kind, nil
	}
	// A task can trust a record that is a moment behind, because its key is woken when the kind
	// arrives. Nothing would wake any other caller.
	trusted := kind.Missing() && current && who.task != nil
	if !trusted {
		discovered, found, err := a.discover(ctx, ref)
		if found || err != nil {
			return discovered, err
		}
	}
	if current && kind.State == protocol.Absent && who.task != nil {
		if task := &who.task.task; task.Deleting || kind.Is(task.For) {
			return kind, &goneKindError{ref, kind.GroupResource()}
		}
	}
	who.noteMissing(ref)
	return kind, noMatch(ref)
}

func (a *apiServer) discover(ctx context.Context, ref protocol.Ref) (_ protocol.Kind, found bool, _ error) {
	a.mu.Lock()
	kind := a.discovered[ref]
	a.mu.Unlock()
	if time.Since(kind.Since) < mapper.DiscoveryLifetime {
		return kind, true, nil
	}
	gv := schema.GroupVersion{Group: ref.Group, Version: ref.Version}
	list, err := a.discovery.ServerResourcesForGroupVersionWithContext(ctx, gv.String())
	if apierrors.IsNotFound(err) {
		return protocol.Kind{}, false, nil
	} else if err != nil {
		return protocol.Kind{}, false, fmt.Errorf("cannot tell whether %s exists: %w", ref, err)
	}
	i := slices.IndexFunc(list.APIResources, func(r metav1.APIResource) bool {
		isSubresource := strings.Contains(r.Name, "/")
		return r.Name == ref.Resource || (r.Kind == ref.Kind && !isSubresource)
	})
	if i < 0 {
		return protocol.Kind{}, false, nil
	}
	resource := list.APIResources[i]
	kind = protocol.Kind{
		KindID: protocol.KindID{Group: ref.Group, Version: ref.Version, Resource: resource.Name},
		Kind:   resource.Kind, Namespaced: resource.Namespaced, Since: time.Now(),
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.discovered[ref] = kind
	return kind, true, nil
}
