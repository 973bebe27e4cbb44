package sdk

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

const childrenWanted = 3

// addChildCounter makes one child in each reconcile, and asks for the next at once. A stale count
// would make one too many.
func addChildCounter(w *workers.Worker, group string) error {
	widgets, gadgets := kindsIn(group)
	c := w.Client()
	return w.Controller("counter").For(widgets.Empty()).Owns(gadgets.Empty()).Concurrency(2).
		Complete(onObject(c, widgets, func(ctx context.Context, widget *unstructured.Unstructured) error {
			children := gadgets.EmptyList()
			if err := c.List(ctx, children, client.MatchingLabels{"parent": widget.GetName()}); err != nil {
				return err
			}
			if len(children.Items) >= childrenWanted {
				widget.Object["status"] = specOf("children", fmt.Sprint(len(children.Items)))
				return c.Status().Update(ctx, widget)
			}
			child := labelled(ownedBy(widget, gadgets.Object(widget.GetNamespace(), "", nil)), "parent", widget.GetName())
			child.SetGenerateName(widget.GetName() + "-")
			if err := c.Create(ctx, child); err != nil {
				return err
			}
			fmt.Println("created", child.GetName())
			return workers.RetryAfter(errors.New("more to make"), time.Millisecond)
		}))
}

// firstToLog waits until one of some children has written text.
func (r *rig) firstToLog(children []*process.Process, text string) (first *process.Process) {
	r.t.Helper()
	r.eventually(func() error {
		for _, first = range children {
			if strings.Contains(first.Log(), text) {
				return nil
			}
		}
		return fmt.Errorf("no child has written %q", text)
	})
	return first
}

func TestCountingChildrenBehindSlowWatchesNeverMakesOneTooMany(t *testing.T) {
	r := newIdleRig(t)
	r.cluster.Install(t, r.widgets, r.gadgets)
	proxy := r.behindProxy()
	r.StartDispatcher(t)
	replicas := []*process.Process{r.spawn("counter", r.group), r.spawn("counter", r.group), r.spawn("counter", r.group)}
	r.awaitStatus("counter", "running on three", func(s protocol.ControllerStatus) bool { return s.State == protocol.ControllerRunning && s.Workers == 3 })
	proxy.DelayWatches(r.group, 2*time.Second)

	var parents []*unstructured.Unstructured
	for i := range 4 {
		parents = append(parents, r.put(r.widgets, fmt.Sprint("parent", i)))
	}
	// It dies holding the lease, with a child that the watcher has yet to see.
	r.firstToLog(replicas, "created").Kill()
	for _, parent := range parents {
		r.awaitField(parent, "status.children", fmt.Sprint(childrenWanted))
	}
	children := r.gadgets.EmptyList()
	r.must(r.cluster.Client.List(t.Context(), children))
	r.must(same(len(parents)*childrenWanted, len(children.Items)))
}

func TestOutsideEffectIsRecordedOnceThoughTheDispatcherIsKilled(t *testing.T) {
	r := newIdleRig(t)
	r.cluster.Install(t, r.widgets)
	r.StartWatcher(t)
	dispatcher := r.spawn("dispatcher", r.Namespace)
	var cloud, events journal
	made := make(chan struct{})
	for range 2 {
		w := r.worker()
		r.must(w.Controller("widgets").For(r.widgets.Empty()).
			Complete(onObject(w.Client(), r.widgets, func(ctx context.Context, widget *unstructured.Unstructured) error {
				if field(widget, "status.id") != "" {
					events.note("found the record")
					return nil
				}
				cloud.note("resource")
				select {
				case <-made:
				case <-ctx.Done():
				}
				widget.Object["status"] = specOf("id", fmt.Sprint("resource-", cloud.count("resource")))
				err := w.Client().Status().Update(ctx, widget)
				events.note("recorded: %v", err)
				return err
			})))
		r.run(w, "widgets")
	}
	widget := r.put(r.widgets, "one")
	r.await(&cloud, "resource")
	dispatcher.Kill()

	// The resource takes longer than the lease lasts. The write then waits for a dispatcher.
	testbed.Consistently(t, 2500*time.Millisecond, func() error { return same(nil, events.all()) })
	close(made)
	testbed.Consistently(t, 500*time.Millisecond, func() error { return same(nil, events.all()) })
	r.StartDispatcher(t)
	r.awaitOnly(&events, "recorded: <nil>", "found the record")
	r.awaitField(widget, "status.id", "resource-1")
	r.must(same(1, cloud.count("resource")))
}

// addStoreFillers makes two controllers that fill one store, and prints it after each change.
func addStoreFillers(w *workers.Worker, group string) (err error) {
	var mu sync.Mutex
	store := map[string]bool{}
	widgets, gadgets := kindsIn(group)
	for _, kind := range []testbed.CRD{widgets, gadgets} {
		err = errors.Join(err, w.Controller(kind.Spec.Names.Plural).For(kind.Empty()).Complete(act(func(ctx context.Context, key client.ObjectKey) error {
			err := w.Client().Get(ctx, key, kind.Empty())
			mu.Lock()
			defer mu.Unlock()
			if err == nil {
				store[key.Name] = true
			} else if apierrors.IsNotFound(err) {
				delete(store, key.Name)
			}
			fmt.Println("store:", slices.Sorted(maps.Keys(store)))
			return client.IgnoreNotFound(err)
		})))
	}
	return err
}

func (r *rig) awaitStore(replica *process.Process, want string) {
	r.t.Helper()
	r.eventually(func() error {
		stores := strings.Split(replica.Log(), "store: ")
		last, _, _ := strings.Cut(stores[len(stores)-1], "\n")
		return same(want, last)
	})
}

func TestSingletonsStoreIsCompleteAfterItsWorkerIsKilled(t *testing.T) {
	r := newIdleRig(t)
	r.cluster.Install(t, r.widgets, r.gadgets)
	r.StartWatcher(t)
	stopDispatcher := r.StartDispatcher(t).Stop
	replicas := []*process.Process{r.spawn("singleton", r.group), r.spawn("singleton", r.group)}
	r.awaitWorkers("widgets", 2)
	for _, name := range []string{"1", "2", "3"} {
		r.put(r.widgets, "w"+name)
		r.put(r.gadgets, "g"+name)
	}
	active := r.firstToLog(replicas, "store:")
	standby := replicas[1-slices.Index(replicas, active)]
	r.awaitStore(active, "[g1 g2 g3 w1 w2 w3]")
	r.must(same(false, strings.Contains(standby.Log(), "store:")))

	active.Kill()
	r.put(r.widgets, "w4")
	r.delete(r.gadgets.Object(r.namespace, "g1", nil))
	r.awaitStore(standby, "[g2 g3 w1 w2 w3 w4]")

	// A resync presents only the objects that exist, yet the store must lose this one.
	stopDispatcher()
	r.delete(r.widgets.Object(r.namespace, "w1", nil))
	r.StartDispatcher(t)
	r.awaitStore(standby, "[g2 g3 w2 w3 w4]")
}
