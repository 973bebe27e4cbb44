package pipeline_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

// This test counts the process's goroutines, so it does not run in parallel.
func TestDeletedCRDLeavesNoRequestsLogsOrGoroutines(t *testing.T) {
	f := newFixtureOn(t, testbed.Shared(t))
	proxy := f.throughProxy()
	f.Start(t)
	r := f.run(controller{})
	cycle := func(name string) {
		f.cluster.Install(t, f.widgets)
		f.applyWidgets(name)
		r.waitNames(name)
		f.cluster.Uninstall(t, f.widgets)
		r.waitGone(name)
	}
	cycle("first")
	f.waitKind("widgets", "widgets", protocol.Absent, protocol.ReasonNotInstalled)
	before := runtime.NumGoroutine()

	for _, name := range numbered(50) {
		cycle(name)
	}

	f.waitKind("widgets", "widgets", protocol.Absent, protocol.ReasonNotInstalled)
	testbed.Eventually(t, func() error {
		if now := runtime.NumGoroutine(); now > before+10 {
			return fmt.Errorf("goroutines went from %d to %d in 50 cycles", before, now)
		}
		if open := proxy.OpenWatches("/widgets"); len(open) > 0 {
			return fmt.Errorf("%d watches of the kind are open", len(open))
		}
		if log := f.Log.String(); strings.LastIndex(log, f.widgets.Name+" (NotInstalled)") < strings.LastIndex(log, "its kinds are established") {
			return errors.New("the worker has yet to name the missing kind")
		}
		return nil
	})
	staysAt(t, "log lines and requests about the kind", func() int {
		return f.mentions(f.widgets.Spec.Group) + len(proxy.Requests(f.widgets.Spec.Group))
	})
}

func alwaysFail(context.Context, client.Client, *unstructured.Unstructured) (reconcile.Result, error) {
	return reconcile.Result{}, errors.New("broken on purpose")
}

func TestRecreatedObjectInheritsNoBackoff(t *testing.T) {
	f := newFixture(t)
	f.cluster.Install(t, f.widgets)
	old := f.applyWidgets("one")
	proxy := f.throughProxy()
	f.Start(t)
	r := f.run(controller{declare: func(b *workers.Builder) { b.Backoff(time.Hour, time.Hour) }, step: alwaysFail})
	// An event and a resync may each cause a run, so attempts are compared with the object's own runs.
	waitAttempts := func(object client.Object, least int) {
		t.Helper()
		f.WaitController(t, "widgets", func(c protocol.ControllerStatus) bool {
			runs := slices.DeleteFunc(r.all(), func(made call) bool { return made.object == nil || made.object.GetUID() != object.GetUID() })
			return c.Keys.Retrying == 1 && c.Failures[0].UID == object.GetUID() &&
				c.Failures[0].Attempts >= least && c.Failures[0].Attempts <= len(runs)
		})
	}
	waitAttempts(old, 1)
	f.cluster.Patch(t, old, `{"spec":{"size":2}}`)
	waitAttempts(old, 2)

	// The watcher learns of the deletion only when the replacement exists.
	release := proxy.HoldWatches("/apis/")
	f.cluster.Uninstall(t, f.widgets)
	f.cluster.Install(t, f.widgets)
	replacement := f.applyWidgets("one")
	release()
	waitAttempts(replacement, 1)
}

func writeEverything(ctx context.Context, c client.Client, object *unstructured.Unstructured) (reconcile.Result, error) {
	object.SetLabels(map[string]string{"seen": "yes"})
	if err := c.Update(ctx, object); err != nil {
		return reconcile.Result{}, err
	}
	object.Object["status"] = map[string]any{"ready": true}
	if err := c.Status().Update(ctx, object); err != nil {
		return reconcile.Result{}, err
	}
	list := &unstructured.UnstructuredList{}
	list.SetGroupVersionKind(object.GroupVersionKind().GroupVersion().WithKind(object.GetKind() + "List"))
	if err := c.List(ctx, list, client.InNamespace(object.GetNamespace()), client.HasLabels{"seen"}); err != nil || len(list.Items) != 1 {
		return reconcile.Result{}, errors.Join(err, fmt.Errorf("listed %d objects", len(list.Items)))
	}
	return reconcile.Result{}, nil
}

func TestKindReturnsWithTheOtherScope(t *testing.T) {
	t.Parallel()
	// After an outage, a relist shows the deletion and the creation as one update.
	for name, outage := range map[string]bool{"watched": false, "during an outage": true} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.StartDispatcher(t)
			r := f.run(controller{step: writeEverything})
			proxy := f.throughProxy()
			f.StartWatcher(t)
			installAndCheck := func(crd testbed.CRD, namespace string) {
				f.cluster.Install(t, crd)
				object := crd.Object(namespace, "one", nil)
				f.cluster.Apply(t, object)
				proxy.Restore(t)
				r.waitCall("read the status that it wrote", func(c call) bool {
					return c.err == nil && c.key.Namespace == namespace && c.object != nil &&
						c.object.GetUID() == object.GetUID() && c.object.Object["status"] != nil
				})
				if outage {
					proxy.Cut()
				}
				f.cluster.Uninstall(t, crd)
			}
			installAndCheck(f.widgets, f.namespace)
			installAndCheck(f.widgets.ClusterScoped(), "")
			installAndCheck(f.widgets, f.namespace)
		})
	}
}

func TestObjectReplacedBetweenListsIsADeleteAndACreate(t *testing.T) {
	f := newFixture(t)
	f.cluster.Install(t, f.widgets)
	old := f.applyWidgets("one")
	type queue = workqueue.TypedRateLimitingInterface[reconcile.Request]
	// The handler turns each event into a key, where the recorder finds it.
	note := func(what string, object client.Object, q queue) {
		q.Add(reconcile.Request{NamespacedName: client.ObjectKey{Namespace: f.namespace, Name: what + string(object.GetUID())}})
	}
	f.StartDispatcher(t)
	r := f.run(controller{declare: func(b *workers.Builder) {
		b.Watches(f.widgets.Empty(), handler.Funcs{
			CreateFunc: func(_ context.Context, e event.CreateEvent, q queue) { note("created-", e.Object, q) },
			UpdateFunc: func(_ context.Context, e event.UpdateEvent, q queue) { note("updated-", e.ObjectNew, q) },
			DeleteFunc: func(_ context.Context, e event.DeleteEvent, q queue) { note("deleted-", e.Object, q) },
		})
	}})
	proxy := f.throughProxy()
	f.StartWatcher(t)
	r.waitGone("created-" + string(old.GetUID()))

	release := proxy.HoldWatches("/widgets")
	testbed.Must(t, f.cluster.Client.Delete(t.Context(), old))
	replacement := f.applyWidgets("one")
	proxy.ExpireWatches("/widgets")
	release()

	r.waitSaw(replacement)
	r.waitGone("created-" + string(replacement.GetUID()))
	r.waitGone("deleted-" + string(old.GetUID()))
	if slices.ContainsFunc(r.all(), func(c call) bool { return strings.HasPrefix(c.key.Name, "updated-") }) {
		t.Error("the handler saw an update from one object to another")
	}
}

func TestCRDGoesOnceItsObjectsAreFinalized(t *testing.T) {
	const ours, theirs = "example.com/ours", "example.com/theirs"
	f := newFixture(t)
	required := testbed.NewCRD("Gadget")
	f.cluster.Install(t, f.widgets, required)
	names := numbered(20)
	shared := f.applyWidgets(names...)
	f.cluster.Patch(t, shared, `{"metadata":{"finalizers":["`+theirs+`"]}}`)
	f.Start(t)
	r := f.run(controller{
		declare: func(b *workers.Builder) { b.Requires(required.Empty()).Concurrency(4) },
		step: func(ctx context.Context, c client.Client, object *unstructured.Unstructured) (reconcile.Result, error) {
			change := controllerutil.AddFinalizer
			if object.GetDeletionTimestamp() != nil {
				change = controllerutil.RemoveFinalizer
			}
			if !change(object, ours) {
				return reconcile.Result{}, nil
			}
			return reconcile.Result{}, c.Update(ctx, object)
		},
	})
	r.waitNames(names...)

	// Deletions pass a shut gate too.
	f.cluster.Uninstall(t, required)
	f.waitKind("widgets", "gadgets", protocol.Absent, protocol.ReasonNotInstalled)
	testbed.Must(t, f.cluster.Client.Delete(t.Context(), f.widgets.DeepCopy()))
	onlyTheirsIsLeft := func() error {
		left := f.widgets.EmptyList()
		testbed.Must(t, f.cluster.Client.List(t.Context(), left))
		if len(left.Items) != 1 || !slices.Equal(left.Items[0].GetFinalizers(), []string{theirs}) {
			return fmt.Errorf("%d objects are left", len(left.Items))
		}
		return nil
	}
	testbed.Eventually(t, onlyTheirsIsLeft)
	if kind := f.waitKind("widgets", "widgets", protocol.Terminating, ""); !strings.Contains(kind.Message, "finalizers") {
		t.Errorf("the kind's record does not say what it waits for: %q", kind.Message)
	}
	if err := r.worker.Client().Create(t.Context(), f.widget("late")); !apierrors.IsForbidden(err) && !apierrors.IsMethodNotSupported(err) {
		t.Errorf("a create in a terminating kind: %v", err)
	}
	testbed.Consistently(t, quietPeriod, onlyTheirsIsLeft)

	f.cluster.Patch(t, shared, `{"metadata":{"finalizers":null}}`)
	f.cluster.WaitGone(t, f.widgets.CustomResourceDefinition)
	f.waitKind("widgets", "widgets", protocol.Absent, protocol.ReasonNotInstalled)
}
