package controllerstatus

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/apimachinery/pkg/util/sets"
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
	// refused is set while the objects cannot be followed, for want of the CRD or a right.
	refused atomic.Bool

	// mu is never held during a request. The maps are by controller name, and Objects are not modified.
	mu      sync.Mutex
	objects map[string]*Object
	retired sets.Set[string]
}

// NewWriter returns a writer for the bus whose dispatcher holds term.
func NewWriter(client dynamic.Interface, term *election.Term, dispatcher Dispatcher, logger *slog.Logger) *Writer {
	return &Writer{
		client: client.Resource(Resource), term: term, lease: term.Lease.String(), dispatcher: dispatcher, logger: logger,
		budget: rate.NewLimiter(writesPerSecond, writeBurst), writtenAt: map[string]time.Time{},
		objects: map[string]*Object{}, retired: sets.New[string](),
	}
}

// Run writes until ctx ends, and retries whatever fails.
func (w *Writer) Run(ctx context.Context) {
	// Only this goroutine records changes, so that none comes between a write and the record of its response.
	sightings := make(chan sighting)
	informer := w.newInformer(ctx, sightings)
	var following sync.WaitGroup
	defer following.Wait()
	following.Go(func() { informer.RunWithContext(ctx) })

	listed, due := informer.HasSyncedChecker().Done(), (<-chan time.Time)(nil)
	for {
		select {
		case seen := <-sightings:
			w.observe(seen)
		case <-listed:
			listed, due = nil, time.After(0)
		case <-due:
			if !w.refused.Load() {
				w.pass(ctx)
			}
			due = time.After(passInterval)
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

// observe records a change, unless the response to a later write has overtaken it.
func (w *Writer) observe(seen sighting) {
	object, err := Decode(seen.object)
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
	if seen.deleted {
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
