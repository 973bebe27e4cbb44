package pipeline_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

func TestControllerWaitsQuietlyAndStartsWhenItsCRDComes(t *testing.T) {
	f := newFixture(t)
	proxy := f.throughProxy()
	f.Start(t)
	r := f.run(controller{})

	f.waitKind("widgets", "widgets", protocol.Absent, protocol.ReasonNotInstalled)
	testbed.Eventually(t, func() error {
		if f.mentions("waiting for kinds") == 0 || f.mentions(f.widgets.Name) < 2 {
			return errors.New("the worker and the watcher have not both named the missing kind")
		}
		return r.role.Ready(t.Context())
	})
	staysAt(t, "log lines and requests about the kind", func() int {
		return f.mentions(f.widgets.Spec.Group) + len(proxy.Requests(f.widgets.Spec.Group))
	})

	f.cluster.Install(t, f.widgets)
	r.waitSaw(f.applyWidgets("one"))
}

func TestControllerStartsOnceAfterItsSecondCRD(t *testing.T) {
	t.Parallel()
	for _, first := range []string{"widgets", "gadgets"} {
		t.Run(first+" first", func(t *testing.T) {
			f := newFixture(t)
			gadgets, others := testbed.NewCRD("Gadget"), testbed.NewCRD("Other")
			f.cluster.Install(t, others)
			f.Start(t)
			r := f.run(controller{declare: func(b *workers.Builder) { b.Requires(gadgets.Empty()) }})
			bystander := f.run(controller{name: "others", kind: others.Empty()})
			bystanderWorks := func(name string) {
				f.cluster.Apply(t, others.Object(f.namespace, name, nil))
				bystander.waitNames(name)
			}
			install := map[string]func(){
				"widgets": func() {
					f.cluster.Install(t, f.widgets)
					if first == "gadgets" {
						f.waitResynced("widgets") // Or both the resync and its own event may wake the widget.
					}
					f.applyWidgets("one")
				},
				"gadgets": func() { f.cluster.Install(t, gadgets) },
			}
			bystanderWorks("before")

			install[first]()
			delete(install, first)
			f.waitKind("widgets", first, protocol.Established, "")
			bystanderWorks("between")
			if r.count() != 0 {
				t.Fatalf("it reconciled with only %s installed", first)
			}

			for _, second := range install {
				second()
			}
			r.waitNames("one")
			bystanderWorks("after")
			f.waitKeys("widgets", protocol.KeyCounts{})
			if r.count() != 1 {
				t.Fatalf("one object was reconciled %d times", r.count())
			}
		})
	}
}

// A create in a kind that is under two seconds old stalls for as long as a lease lasts, so this
// also shows that the lease is renewed meanwhile.
func TestParentsReconcileAgainWhenTheirChildKindComes(t *testing.T) {
	f := newFixture(t)
	gadgets := testbed.NewCRD("Gadget")
	f.cluster.Install(t, f.widgets)
	f.applyWidgets("one", "two")
	f.Start(t)
	r := f.run(controller{
		declare: func(b *workers.Builder) { b.Owns(gadgets.Empty()).Concurrency(2) },
		step: func(ctx context.Context, c client.Client, parent *unstructured.Unstructured) (reconcile.Result, error) {
			child := gadgets.Object(parent.GetNamespace(), parent.GetName(), nil)
			_, err := controllerutil.CreateOrUpdate(ctx, c, child, func() error {
				child.Object["spec"] = map[string]any{"colour": "blue"}
				return controllerutil.SetControllerReference(parent, child, c.Scheme())
			})
			if meta.IsNoMatchError(err) {
				err = nil
			}
			return reconcile.Result{}, err
		},
	})
	r.waitNames("one", "two")
	f.waitKeys("widgets", protocol.KeyCounts{Parked: 2})

	f.cluster.Install(t, gadgets)
	waitBlue := func(name string) *unstructured.Unstructured {
		child := gadgets.Empty()
		testbed.Eventually(t, func() error {
			err := f.cluster.Client.Get(t.Context(), client.ObjectKey{Namespace: f.namespace, Name: name}, child)
			if colour, _, _ := unstructured.NestedString(child.Object, "spec", "colour"); colour != "blue" {
				return errors.Join(err, fmt.Errorf("the child %s is %q", name, colour))
			}
			return nil
		})
		return child
	}
	waitBlue("one")
	child := waitBlue("two")
	f.waitKeys("widgets", protocol.KeyCounts{})

	f.cluster.Patch(t, child, `{"spec":{"colour":"red"}}`)
	waitBlue("two")
}

func TestKindsAreUnknownWhileTheAPIServerIsUnreachable(t *testing.T) {
	f := newFixture(t)
	f.cluster.Install(t, f.widgets)
	widget := f.applyWidgets("one")
	proxy := f.throughProxy()
	proxy.Cut()
	roles := []*testbed.Role{f.StartWatcher(t), f.StartDispatcher(t)}
	r := f.run(controller{})
	roles = append(roles, r.role)

	testbed.Consistently(t, quietPeriod, func() error {
		if kind, err := r.worker.Kind(t.Context(), f.widgets.Empty()); err != nil || kind.State != workers.KindUnknown {
			return errors.Join(err, fmt.Errorf("the kind is %s", kind.State))
		}
		// Code that prunes acts on an empty list, on NotFound, or on a missing kind.
		if err := r.worker.Client().List(t.Context(), f.widgets.EmptyList()); err == nil || apierrors.IsNotFound(err) || meta.IsNoMatchError(err) {
			return errors.Join(errors.New("a List claimed to know that there are no objects"), err)
		}
		if slices.ContainsFunc(roles, func(role *testbed.Role) bool { return role.Ready(t.Context()) == nil }) {
			return errors.New("a role is ready")
		}
		return nil
	})

	proxy.Restore(t)
	r.waitSaw(widget)
	r.neverSawGone()
	for _, role := range roles {
		testbed.Eventually(t, func() error { return role.Ready(t.Context()) })
	}
}

func TestFailingCRDRequestsNeverMakeAKindAbsent(t *testing.T) {
	f := newFixture(t)
	proxy := f.throughProxy()
	proxy.Intercept(answering("/customresourcedefinitions", unavailable))
	f.Start(t)
	r := f.run(controller{})
	f.waitKind("widgets", "widgets", protocol.Unknown, protocol.ReasonUnreachable)

	proxy.Intercept(nil)
	f.waitKind("widgets", "widgets", protocol.Absent, protocol.ReasonNotInstalled)
	f.cluster.Install(t, f.widgets)
	r.waitSaw(f.applyWidgets("one"))
}

// answering answers in the API server's place for paths that contain part.
func answering(part string, answer http.HandlerFunc) testbed.Interceptor {
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if strings.Contains(r.URL.Path, part) {
			next = answer
		}
		next.ServeHTTP(w, r)
	}
}

func TestNewKindIsListedBeforeItIsWatchedAndRetriedWithoutDelay(t *testing.T) {
	f := newFixture(t)
	proxy := f.throughProxy()
	var refused atomic.Bool
	proxy.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if strings.HasSuffix(r.URL.Path, "/widgets") && r.URL.Query().Has("watch") && !refused.Swap(true) {
			w.Header().Set("Retry-After", "600") // far longer than the test waits
			http.Error(w, "storage is initializing", http.StatusTooManyRequests)
			return
		}
		next.ServeHTTP(w, r)
	})
	f.Start(t)
	r := f.run(controller{})
	f.waitKind("widgets", "widgets", protocol.Absent, protocol.ReasonNotInstalled)

	f.cluster.Install(t, f.widgets)
	r.waitSaw(f.applyWidgets("one"))
	if first := proxy.Requests("/widgets")[0]; first.Watch() || !first.Query.Has("limit") || first.Query.Has("resourceVersion") {
		t.Errorf("the first request was not a consistent list with a limit: %+v", first)
	}
	if !refused.Load() {
		t.Error("no watch was refused")
	}
}

func TestNotFoundForAWholeKindIsNotADeletion(t *testing.T) {
	f := newFixture(t)
	f.cluster.Install(t, f.widgets)
	widget := f.applyWidgets("one")
	// This is how an API server answers until its own cache has the CRD.
	proxy := f.throughProxy()
	proxy.Intercept(answering("/widgets", http.NotFound))
	f.Start(t)
	r := f.run(controller{})
	f.waitKind("widgets", "widgets", protocol.Pending, protocol.ReasonNotEstablished)

	c, key := r.worker.Client(), client.ObjectKeyFromObject(widget)
	for verb, err := range map[string]error{
		"get":    c.Get(t.Context(), key, f.widgets.Empty()),
		"update": c.Update(t.Context(), widget.DeepCopy()),
		"delete": c.Delete(t.Context(), widget.DeepCopy()),
	} {
		if client.IgnoreNotFound(err) == nil {
			t.Errorf("%s: IgnoreNotFound would swallow %v", verb, err)
		}
	}

	proxy.Intercept(nil)
	r.waitSaw(widget)
	r.neverSawGone()
}

// The garbage collector never removes such a child, and learns of a new kind only after 30 s, so
// children may outlive their owner.
func TestClusterScopedChildOfANamespacedOwnerWakesNobody(t *testing.T) {
	f := newFixture(t)
	gadgets := testbed.NewCRD("Gadget").ClusterScoped()
	f.cluster.Install(t, f.widgets, gadgets)
	owner := f.applyWidgets("owner")
	f.Start(t)
	r := f.run(controller{declare: func(b *workers.Builder) { b.Owns(gadgets.Empty()) }})
	r.waitSaw(owner)

	child := gadgets.Object("", "child", nil)
	child.SetOwnerReferences([]metav1.OwnerReference{*metav1.NewControllerRef(owner, f.widgets.GVK())})
	f.cluster.Apply(t, child)
	testbed.Consistently(t, quietPeriod, func() error {
		if slices.ContainsFunc(r.all(), func(c call) bool { return c.key.Namespace == "" }) {
			return errors.New("a namespaced kind's controller got a key with no namespace")
		}
		return nil
	})
	testbed.Must(t, f.cluster.Client.Delete(t.Context(), owner))
	r.waitGone("owner")
}
