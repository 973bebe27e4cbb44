package sdk

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/workers"
)

// cacheSizes has the default, and one that holds only a few objects.
var cacheSizes = map[string]int64{"default": 0, "evicting": 16 << 10}

func colourOf(object client.Object) []string { return []string{object.GetLabels()["colour"]} }

// survey reads the gadgets in every way that the cache tells apart, and then spoils what it was given.
// byIndex selects the red ones.
func (r *rig) survey(ctx context.Context, c client.Reader, byIndex client.ListOption) (string, error) {
	var seen strings.Builder
	note := func(gadget *unstructured.Unstructured) {
		fmt.Fprint(&seen, gadget.GetName(), gadget.GetResourceVersion(), gadget.GetLabels(), " ")
		clear(gadget.Object["metadata"].(map[string]any))
	}
	for _, name := range []string{"g0", "g1"} {
		gadget := r.gadgets.Empty()
		if err := c.Get(ctx, client.ObjectKey{Namespace: r.namespace, Name: name}, gadget); err == nil {
			note(gadget)
		} else if client.IgnoreNotFound(err) != nil {
			return "", err
		}
	}
	here, blue := client.InNamespace(r.namespace), client.MatchingLabels{"colour": "blue"}
	for _, options := range [][]client.ListOption{{}, {here}, {blue}, {here, blue}, {here, byIndex}, {here, client.HasLabels{"colour"}}} {
		list := r.gadgets.EmptyList()
		if err := c.List(ctx, list, options...); err != nil {
			return "", err
		}
		for i := range list.Items {
			note(&list.Items[i])
		}
		seen.WriteString("\n")
	}
	return seen.String(), nil
}

func (r *rig) paint(name, colour string) {
	r.t.Helper()
	gadget := r.gadgets.Object(r.namespace, name, specOf("edit", fmt.Sprint(rand.Int())))
	gadget.SetLabels(map[string]string{"colour": colour})
	r.cluster.Apply(r.t, gadget)
}

func TestTheReconcileThatAChangeWakesSeesItThroughTheCache(t *testing.T) {
	t.Parallel()
	for name, size := range cacheSizes {
		t.Run(name, func(t *testing.T) {
			r := newIdleRig(t)
			r.cluster.Install(t, r.widgets, r.gadgets)
			leader := r.StartWatcher(t)
			r.StartDispatcher(t)
			var last atomic.Value
			for range 2 {
				w := r.worker(func(o *workers.Options) { o.CacheBytes = size })
				r.must(w.IndexField(r.gadgets.Empty(), "colour", colourOf))
				toOneKey := handler.EnqueueRequestsFromMapFunc(func(context.Context, client.Object) []reconcile.Request {
					return []reconcile.Request{{NamespacedName: client.ObjectKey{Namespace: r.namespace, Name: "all"}}}
				})
				r.must(w.Controller("surveys").For(r.widgets.Empty()).Watches(r.gadgets.Empty(), toOneKey).Complete(
					reconcile.Func(func(ctx context.Context, _ reconcile.Request) (reconcile.Result, error) {
						seen, err := r.survey(ctx, w.Client(), client.MatchingFields{"colour": "red"})
						last.Store(seen)
						return reconcile.Result{}, err
					})))
				r.run(w, "surveys")
			}

			random := rand.New(rand.NewPCG(1, 0))
			for step := range 40 {
				name := fmt.Sprint("g", random.IntN(4))
				r.paint(name, []string{"red", "blue", "green"}[random.IntN(3)])
				if random.IntN(4) == 0 {
					r.delete(r.gadgets.Object(r.namespace, name, nil))
				}
				if step == 20 {
					r.StartWatcher(t)
					leader.Stop()
				}
				// Nothing else wakes the key, so a stale answer would be the last.
				want, err := r.survey(t.Context(), r.cluster.Client, client.MatchingLabels{"colour": "red"})
				r.must(err)
				r.eventually(func() error {
					if got := last.Load(); got != want {
						return fmt.Errorf("after step %d the reconcile saw\n%s\nand the API server has\n%s", step, got, want)
					}
					return nil
				})
			}
		})
	}
}

func TestRepeatedReadsComeFromMemoryAndStillSeeChanges(t *testing.T) {
	const surveys = 200
	r := newRig(t)
	r.paint("g0", "red")
	var requests atomic.Int64
	tap := r.NATS.Connect(t)
	_, err := tap.Subscribe(bus.SubjectRead, func(*nats.Msg) { requests.Add(1) })
	r.must(err)
	r.must(tap.Flush())

	w := r.worker()
	r.must(w.IndexField(r.gadgets.Empty(), "colour", colourOf))
	polling, finished := make(chan struct{}), make(chan error, 1)
	work := func(ctx context.Context) (err error) {
		survey := func() (string, error) { return r.survey(ctx, w.Client(), client.MatchingFields{"colour": "red"}) }
		began := time.Now()
		for i := 0; i < surveys && err == nil; i++ {
			_, err = survey()
		}
		if err != nil {
			return err
		}
		// The cache asks the watcher again every 50 ms.
		if made := requests.Load(); made > surveys+int64(time.Since(began)/(50*time.Millisecond)) {
			return fmt.Errorf("%d surveys of eight reads each made %d requests", surveys, made)
		}
		if err := w.Client().Patch(ctx, r.gadgets.Object(r.namespace, "g0", nil), mergePatch(`{"metadata":{"labels":{"colour":"own"}}}`)); err != nil {
			return err
		}
		if seen, err := survey(); err != nil || strings.Contains(seen, "red") {
			return fmt.Errorf("after its own write it saw %s: %w", seen, err)
		}
		close(polling)
		return wait.PollUntilContextCancel(ctx, 1, true, func(context.Context) (bool, error) {
			seen, err := survey()
			return strings.Contains(seen, "blue"), err
		})
	}
	r.must(w.Controller("polls").For(r.widgets.Empty()).Reads(r.gadgets.Empty()).Complete(
		reconcile.Func(func(ctx context.Context, _ reconcile.Request) (reconcile.Result, error) {
			finished <- work(ctx)
			return reconcile.Result{}, nil
		})))
	r.run(w, "polls")
	r.put(r.widgets, "one")
	select {
	case <-polling:
	case err := <-finished:
		t.Fatal(err)
	}
	r.paint("g1", "blue")
	r.eventually(func() error {
		select {
		case err := <-finished:
			r.must(err)
			return nil
		default:
			return errors.New("the reconcile that polls has not seen the change")
		}
	})
}
