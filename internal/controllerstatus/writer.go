package controllerstatus

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v4"
	"golang.org/x/time/rate"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"

	"github.com/crdbus/crdbus/internal/election"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/telemetry"
)

// What a Writer notes on the dispatcher's Lease. No note means that it has not caught up yet, and
// any other text says why it cannot write.
const (
	NoteCurrent   = "Current"
	NoteNoWatcher = "NoWatcher"
)

const (
	passInterval   = 500 * time.Millisecond
	requestTimeout = 10 * time.Second
	// Together, all objects get writesPerSecond, after a burst that covers a large installation's start.
	writesPerSecond = 10
	writeBurst      = 250
)

// Dispatcher is the source of a Writer's facts. Its methods may give up when ctx ends.
type Dispatcher interface {
	Status(ctx context.Context) protocol.Status
	Remember(ctx context.Context, controller string, finalizers []string)
	Forget(ctx context.Context, controller string) protocol.Forgotten
}

// Writer keeps a bus's objects up to date for one term.
type Writer struct {
	client     dynamic.ResourceInterface
	term       *election.Term
	lease      string
	dispatcher Dispatcher
	logger     *slog.Logger
	throttle   telemetry.Throttle
	budget     *rate.Limiter
	writtenAt  map[string]time.Time

	// mu is never held during a request. The maps are by controller name, and Objects are not modified.
	mu      sync.Mutex
	objects map[string]*Object
	retired sets.Set[string]
}

// NewWriter returns a writer for the bus whose dispatcher holds term.
func NewWriter(client dynamic.Interface, term *election.Term, dispatcher Dispatcher, logger *slog.Logger) *Writer {
	return &Writer{
		client: client.Resource(Resource), term: term, lease: term.Lease.String(), dispatcher: dispatcher, logger: logger,
		budget: rate.NewLimiter(writesPerSecond, writeBurst), writtenAt: map[string]time.Time{}, retired: sets.New[string](),
	}
}

// Run writes until ctx ends, and retries whatever fails.
func (w *Writer) Run(ctx context.Context) {
	retry := backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(passInterval), backoff.WithMaxInterval(5*time.Second), backoff.WithMaxElapsedTime(0))
	for {
		err := w.follow(ctx)
		if ctx.Err() != nil {
			return
		}
		if err != nil {
			w.fail(err)
		} else {
			retry.Reset()
		}
		select {
		case <-time.After(retry.NextBackOff()):
		case <-ctx.Done():
			return
		}
	}
}

// Retire has the object of a forgotten controller removed, and returns it if there is one. It does not block.
func (w *Writer) Retire(controller string) *Object {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.retired.Insert(controller)
	return w.objects[controller]
}

// follow lists the bus's objects, and keeps them up to date for as long as its watch lasts.
func (w *Writer) follow(ctx context.Context) error {
	ours := metav1.ListOptions{LabelSelector: busLabel + "=" + hash(w.lease)}
	listCtx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	list, err := w.client.List(listCtx, ours)
	if err != nil {
		return err
	}
	w.mu.Lock()
	w.objects = map[string]*Object{}
	w.mu.Unlock()
	for i := range list.Items {
		w.observe(watch.Added, &list.Items[i])
	}
	ours.ResourceVersion = list.GetResourceVersion()
	changes, err := w.client.Watch(ctx, ours)
	if err != nil {
		return err
	}
	defer changes.Stop()

	next := time.NewTimer(0)
	defer next.Stop()
	for {
		select {
		case change := <-changes.ResultChan():
			raw, isObject := change.Object.(*unstructured.Unstructured)
			if !isObject || change.Type == watch.Error {
				return nil
			}
			w.observe(change.Type, raw)
		case <-next.C:
			w.pass(ctx)
			next.Reset(passInterval)
		case <-ctx.Done():
			return nil
		}
	}
}

// observe records a change, unless the response to a later write has overtaken it.
func (w *Writer) observe(change watch.EventType, raw *unstructured.Unstructured) {
	object, err := Decode(raw)
	if err != nil || object.Spec.Lease != w.lease || object.Name != object.Spec.ObjectName() {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if known := w.objects[object.Spec.Name]; known != nil {
		if order, err := resourceversion.CompareResourceVersion(object.ResourceVersion, known.ResourceVersion); err == nil && order < 0 {
			return
		}
	}
	if change == watch.Deleted {
		delete(w.objects, object.Spec.Name)
	} else {
		w.objects[object.Spec.Name] = object
	}
}

func (w *Writer) fail(err error) {
	switch {
	case apierrors.IsNotFound(err):
		err = fmt.Errorf("the %s CRD is not installed: run `crdbus install`", Resource.GroupResource())
	case apierrors.IsForbidden(err):
		err = fmt.Errorf("%w; allow the dispatcher get, list, watch, create, update and delete on %s", err, Resource.GroupResource())
	}
	w.term.Note(err.Error())
	if w.throttle.Allow("") {
		w.logger.Warn("controllers' status is not being written; work goes on", "error", err)
	}
}
