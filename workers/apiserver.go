package workers

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/go-logr/logr"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/kube"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	// discoveryMemory bounds how stale a kind's scope can be while there is no watcher.
	discoveryMemory = 5 * time.Second
	// newKindPatience is how long a 404 is retried for a kind that another API server has established.
	newKindPatience = time.Second
)

// apiServer makes the requests that do not go to the watcher.
type apiServer struct {
	worker    *Worker
	discovery *discovery.DiscoveryClient
	probe     func(context.Context) error

	mu         sync.Mutex
	writers    map[protocol.KindID]kindWriter
	discovered map[protocol.Ref]protocol.Kind
}

// kindWriter is a client for one kind. controller-runtime's client remembers a kind's scope for
// ever, so it is replaced when the kind is.
type kindWriter struct {
	client.Client
	kind       string
	namespaced bool
}

func newAPIServer(w *Worker) (a *apiServer, err error) {
	a = &apiServer{worker: w, writers: map[protocol.KindID]kindWriter{}, discovered: map[protocol.Ref]protocol.Kind{}}
	if a.discovery, err = discovery.NewDiscoveryClientForConfigAndClient(w.config, w.http); err != nil {
		return nil, err
	}
	a.probe, err = kube.Probe(w.opts.Config)
	return a, err
}

// get starts a GET of a kind's collection, as JSON.
func (a *apiServer) get(kind protocol.Kind, namespace string) *rest.Request {
	root := "/apis"
	if kind.Group == "" {
		root = "/api"
	}
	return a.discovery.RESTClient().Get().Timeout(a.worker.config.Timeout).SetHeader("Accept", "application/json").
		AbsPath(root, kind.Group, kind.Version).NamespaceIfScoped(namespace, kind.Namespaced).Resource(kind.Resource)
}

func (a *apiServer) writer(kind protocol.Kind) (client.Client, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if known, ok := a.writers[kind.KindID]; ok && known.kind == kind.Kind && known.namespaced == kind.Namespaced {
		return known.Client, nil
	}
	w := a.worker
	config := rest.CopyConfig(w.config)
	if config.WarningHandler == nil && config.WarningHandlerWithContext == nil {
		config.WarningHandlerWithContext = warningLog{w}
	}
	c, err := client.New(config, client.Options{
		HTTPClient: w.http, Scheme: w.scheme, Mapper: mapperOf([]protocol.Kind{kind}), Log: logr.FromSlogHandler(w.log.Handler()),
	})
	if err == nil {
		a.writers[kind.KindID] = kindWriter{c, kind.Kind, kind.Namespaced}
	}
	return c, err
}

type warningLog struct{ worker *Worker }

func (l warningLog) HandleWarningHeaderWithContext(ctx context.Context, _ int, _, text string) {
	if l.worker.throttle.Allow(text) {
		l.worker.log.WarnContext(ctx, "the API server warns", "warning", text)
	}
}

// resolve finds how a kind is served. If it is not, the session's key waits for it.
func (a *apiServer) resolve(ctx context.Context, s *session, ref protocol.Ref) (protocol.Kind, error) {
	kinds := a.worker.kinds
	kind, current := kinds.lookup(ref)
	if kind.Missing() {
		kinds.awaitExpected(ctx, ref.Group)
		kind, current = kinds.lookup(ref)
	}
	if kind.Served() || kind.Reason == protocol.ReasonListing {
		return kind, nil
	}
	// Outside a task nothing would wake the caller, so a record that is a moment behind will not do.
	if !kind.Missing() || !current || s.task == nil {
		if discovered, err := a.discover(ctx, ref); err != nil || discovered.Resource != "" {
			return discovered, err
		}
	}
	if current && kind.State == protocol.Absent && s.task != nil && (s.task.Deleting || names(s.task.controller.spec.Sources[0].Ref, kind)) {
		return kind, &goneKindError{noMatch(ref), apierrors.NewNotFound(kind.GroupResource(), "")}
	}
	s.noteMissing(ref)
	return kind, noMatch(ref)
}

// discover gives the zero Kind if the API server does not list ref.
func (a *apiServer) discover(ctx context.Context, ref protocol.Ref) (protocol.Kind, error) {
	a.mu.Lock()
	kind := a.discovered[ref]
	a.mu.Unlock()
	if time.Since(kind.Since) < discoveryMemory {
		return kind, nil
	}
	gv := schema.GroupVersion{Group: ref.Group, Version: ref.Version}
	list, err := a.discovery.ServerResourcesForGroupVersionWithContext(ctx, gv.String())
	if apierrors.IsNotFound(err) {
		return protocol.Kind{}, nil
	} else if err != nil {
		return protocol.Kind{}, fmt.Errorf("cannot tell whether %s exists: %w", ref, err)
	}
	i := slices.IndexFunc(list.APIResources, func(r metav1.APIResource) bool {
		return r.Name == ref.Resource || (r.Kind == ref.Kind && !strings.Contains(r.Name, "/"))
	})
	if i < 0 {
		return protocol.Kind{}, nil
	}
	found := list.APIResources[i]
	kind = protocol.Kind{
		KindID: protocol.KindID{Group: ref.Group, Version: ref.Version, Resource: found.Name},
		Kind:   found.Kind, Namespaced: found.Namespaced, Since: time.Now(),
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.discovered[ref] = kind
	return kind, nil
}

// errKindNotServed is a 404 for the kind, not for an object. It must not pass for "deleted".
var errKindNotServed = errors.New("the API server does not serve the kind")

// asKindError tells the two 404s apart.
func asKindError(err error) error {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	if !ok || !apierrors.IsNotFound(err) {
		return err
	}
	if details := status.Status().Details; details == nil || details.Name == "" || apierrors.IsUnexpectedServerError(err) {
		return errKindNotServed
	}
	return err
}

// withKind runs a request against a kind, again for a moment if that gives errKindNotServed.
func (a *apiServer) withKind(ctx context.Context, s *session, ref protocol.Ref, request func(protocol.Kind) error) error {
	var schedule backoff.BackOff
	for {
		kind, err := a.resolve(ctx, s, ref)
		if err == nil {
			err = request(kind)
		}
		if !errors.Is(err, errKindNotServed) {
			return err
		}
		if schedule == nil {
			schedule = retrySchedule(ctx, 200*time.Millisecond, newKindPatience)
		}
		wait := schedule.NextBackOff()
		if wait == backoff.Stop {
			s.noteMissing(ref)
			return noMatch(ref)
		}
		time.Sleep(wait)
	}
}

func noMatch(ref protocol.Ref) error {
	if ref.Kind == "" {
		return &meta.NoResourceMatchError{PartialResource: schema.GroupVersionResource{Group: ref.Group, Version: ref.Version, Resource: ref.Resource}}
	}
	return &meta.NoKindMatchError{GroupKind: schema.GroupKind{Group: ref.Group, Kind: ref.Kind}, SearchedVersions: []string{ref.Version}}
}

// goneKindError says both that a kind is missing and that its objects are not found, so that
// clean-up code need not know that a CRD can go first.
type goneKindError struct{ noMatch, notFound error }

func (e *goneKindError) Error() string   { return e.noMatch.Error() }
func (e *goneKindError) Unwrap() []error { return []error{e.noMatch, e.notFound} }
