package pipeline_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

// watchLag is how far behind the tests keep the watcher.
const watchLag = 200 * time.Millisecond

// write is one kind of write, and the check that a read shows it.
type write struct {
	// target exists before the write, unless creates is set.
	target  client.Object
	creates bool
	do      func(ctx context.Context, c client.Client, target client.Object) error
	// shows is nil if the target must be gone.
	shows func(client.Object) bool
	// live says that the write leaves nothing to wait for, so the API server must be asked.
	live bool
}

func (f *fixture) writes() map[string]write {
	labelled := func(object client.Object) bool { return object.GetLabels()["written"] == "yes" }
	label := func(ctx context.Context, c client.Client, target client.Object) error {
		target.SetLabels(map[string]string{"written": "yes"})
		return c.Update(ctx, target)
	}
	remove := func(ctx context.Context, c client.Client, target client.Object) error { return c.Delete(ctx, target) }
	finalized := func(name string) client.Object {
		object := f.configMap(name)
		object.Finalizers = []string{"example.com/hold"}
		return object
	}
	named := func(name string) metav1.ObjectMeta { return f.configMap(name).ObjectMeta }
	pod := func(name string) client.Object {
		return &corev1.Pod{ObjectMeta: named(name), Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "c", Image: "none"}}}}
	}
	exists := func(client.Object) bool { return true }

	return map[string]write{
		"create": {target: f.configMap("create"), creates: true, shows: exists,
			do: func(ctx context.Context, c client.Client, target client.Object) error { return c.Create(ctx, target) }},
		"update": {target: f.configMap("update"), do: label, shows: labelled},
		"no-op": {target: f.configMap("no-op"), shows: exists,
			do: func(ctx context.Context, c client.Client, target client.Object) error { return c.Update(ctx, target) }},
		"delete":     {target: f.configMap("delete"), do: remove},
		"delete-pod": {target: pod("delete-pod"), do: remove},
		"delete-service": {do: remove, target: &corev1.Service{
			ObjectMeta: named("delete-service"), Spec: corev1.ServiceSpec{Ports: []corev1.ServicePort{{Port: 80}}}}},
		"delete-finalized": {target: finalized("delete-finalized"), do: remove,
			shows: func(object client.Object) bool { return object.GetDeletionTimestamp() != nil }},
		"last-finalizer": {target: finalized("last-finalizer"),
			do: func(ctx context.Context, c client.Client, target client.Object) error {
				if err := errors.Join(c.Delete(ctx, target), c.Get(ctx, client.ObjectKeyFromObject(target), target)); err != nil {
					return err
				}
				target.SetFinalizers(nil)
				return c.Update(ctx, target)
			}},
		"delete-all-of": {target: f.configMap("delete-all-of"), live: true,
			do: func(ctx context.Context, c client.Client, target client.Object) error {
				return c.DeleteAllOf(ctx, target, client.InNamespace(f.namespace), client.MatchingFields{"metadata.name": target.GetName()})
			}},
		"evict": {target: pod("evict"), live: true,
			do: func(ctx context.Context, c client.Client, target client.Object) error {
				return c.SubResource("eviction").Create(ctx, target, &policyv1.Eviction{})
			}},
		"time-out": {target: f.configMap("time-out"), shows: labelled, live: true,
			do: func(ctx context.Context, c client.Client, target client.Object) error {
				if err := label(ctx, c, target); !apierrors.IsTimeout(err) {
					return errors.Join(errors.New("the write did not time out"), err)
				}
				return nil
			}},
	}
}

func (w write) check(ctx context.Context, c client.Client) error {
	object := w.target.DeepCopyObject().(client.Object)
	err := c.Get(ctx, client.ObjectKeyFromObject(object), object)
	if (w.shows == nil && !apierrors.IsNotFound(err)) || (w.shows != nil && (err != nil || !w.shows(object))) {
		return errors.Join(errors.New("a read does not show the write"), err)
	}
	return nil
}

func TestReconcileReadsEveryKindOfWriteThroughALaggingWatch(t *testing.T) {
	f := newFixture(t)
	f.cluster.Install(t, f.widgets)
	testbed.Eventually(t, func() error { // Pods need it
		return f.cluster.Client.Get(t.Context(), client.ObjectKey{Namespace: f.namespace, Name: "default"}, &corev1.ServiceAccount{})
	})
	writes := f.writes()
	for _, w := range writes {
		if !w.creates {
			f.cluster.Apply(t, w.target)
		}
	}
	f.StartDispatcher(t)
	watcherProxy := f.throughProxy()
	watcherProxy.DelayWatches("/api/v1/", watchLag)
	f.StartWatcher(t)
	workerProxy := f.throughProxy()
	workerProxy.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if r.Method != http.MethodPut || !strings.HasSuffix(r.URL.Path, "/time-out") {
			next.ServeHTTP(w, r)
			return
		}
		next.ServeHTTP(httptest.NewRecorder(), r)
		http.Error(w, "the write landed, and its answer is lost", http.StatusGatewayTimeout)
	})

	// Each write is read back by its own reconcile, and then by the key's next.
	verdicts, done := make(chan error, 2), map[string]int{}
	f.run(controller{
		declare: func(b *workers.Builder) {
			b.Reads(&corev1.ConfigMap{}, &corev1.Pod{}, &corev1.Service{}).Lease(10 * time.Second)
		},
		step: func(ctx context.Context, c client.Client, widget *unstructured.Unstructured) (reconcile.Result, error) {
			name := widget.GetName()
			switch done[name]++; done[name] {
			case 1:
				verdicts <- errors.Join(writes[name].do(ctx, c, writes[name].target), writes[name].check(ctx, c))
				return reconcile.Result{RequeueAfter: time.Nanosecond}, nil
			case 2:
				verdicts <- writes[name].check(ctx, c)
			}
			return reconcile.Result{}, nil
		},
	})

	for _, resource := range []string{"configmaps", "pods", "services"} {
		f.waitKind("widgets", resource, protocol.Established, "")
	}

	// A write of unknown outcome sends later reads to the API server, so those writes come last.
	for _, live := range []bool{false, true} {
		for name, w := range writes {
			if w.live != live {
				continue
			}
			f.applyWidgets(name)
			if err := errors.Join(receive(t, verdicts), receive(t, verdicts)); err != nil {
				t.Errorf("%s: %v", name, err)
			}
			asked := slices.ContainsFunc(workerProxy.Requests("/"+name), func(r testbed.Request) bool {
				return r.Method == http.MethodGet && strings.HasPrefix(r.Path, "/api/v1/") && strings.HasSuffix(r.Path, "/"+name)
			})
			if asked != live {
				t.Errorf("%s: read from the API server: %t", name, asked)
			}
		}
	}
}

func TestKeySeesItsLastReconcileOnAnotherWorker(t *testing.T) {
	const steps = 10
	f := newFixture(t)
	f.cluster.Install(t, f.widgets)
	f.throughProxy().DelayWatches("/widgets", watchLag)
	f.Start(t)
	count := func(ctx context.Context, c client.Client, widget *unstructured.Unstructured) (reconcile.Result, error) {
		n, _, _ := unstructured.NestedInt64(widget.Object, "status", "count")
		if n == steps {
			return reconcile.Result{}, nil
		}
		widget.Object["status"] = map[string]any{"count": n + 1}
		return reconcile.Result{RequeueAfter: time.Nanosecond}, c.Status().Update(ctx, widget)
	}
	a, b := f.run(controller{step: count}), f.run(controller{step: count})
	f.WaitController(t, "widgets", func(c protocol.ControllerStatus) bool { return c.Workers == 2 })

	f.applyWidgets("counter")
	testbed.Eventually(t, func() error {
		if total := a.count() + b.count(); total <= steps || a.count() == 0 || b.count() == 0 {
			return fmt.Errorf("the workers reconciled %d and %d times", a.count(), b.count())
		}
		return nil
	})
	for _, c := range append(a.all(), b.all()...) {
		if apierrors.IsConflict(c.err) {
			t.Errorf("a reconcile wrote from a stale read: %v", c.err)
		}
	}
}

func TestNewSchemaFieldIsNeitherHiddenNorErased(t *testing.T) {
	f := newFixture(t)
	withFields := func(names ...string) testbed.CRD {
		crd := testbed.CRD{CustomResourceDefinition: f.widgets.DeepCopy()}
		fields := map[string]apiextensionsv1.JSONSchemaProps{}
		for _, name := range names {
			fields[name] = apiextensionsv1.JSONSchemaProps{Type: "string"}
		}
		crd.Spec.Versions[0].Schema.OpenAPIV3Schema = &apiextensionsv1.JSONSchemaProps{
			Type: "object", Properties: map[string]apiextensionsv1.JSONSchemaProps{"spec": {Type: "object", Properties: fields}},
		}
		return crd
	}
	f.cluster.Install(t, withFields("old"))
	widget := f.applyWidgets("one")
	proxy := f.throughProxy()
	f.Start(t)
	r := f.run(controller{step: func(ctx context.Context, c client.Client, widget *unstructured.Unstructured) (reconcile.Result, error) {
		widget.SetLabels(map[string]string{"generation": fmt.Sprint(widget.GetGeneration())})
		return reconcile.Result{}, c.Update(ctx, widget)
	}})
	r.waitSaw(widget)
	hasNewField := func(object *unstructured.Unstructured) error {
		if value, _, _ := unstructured.NestedString(object.Object, "spec", "new"); value != "kept" {
			return fmt.Errorf("the new field is missing from %v", object.Object["spec"])
		}
		return nil
	}

	// The API server's old watch goes on pruning the field for a second or more.
	f.cluster.Apply(t, withFields("old", "new").DeepCopy())
	testbed.Eventually(t, func() error {
		f.cluster.Patch(t, widget, `{"spec":{"new":"kept"}}`)
		return hasNewField(widget)
	})
	testbed.Must(t, hasNewField(r.waitSaw(widget).object))

	testbed.Eventually(t, func() error {
		before := len(proxy.Requests("/widgets/one"))
		testbed.Must(t, r.worker.Client().Get(t.Context(), client.ObjectKeyFromObject(widget), widget))
		testbed.Must(t, hasNewField(widget))
		if len(proxy.Requests("/widgets/one")) != before {
			return errors.New("reads have not gone back to the watcher")
		}
		return nil
	})
}

// shortWatches closes a kind's watches soon after they open, as the server does to a slow reader.
func shortWatches(part string) testbed.Interceptor {
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if strings.Contains(r.URL.Path, part) && r.URL.Query().Has("watch") {
			query := r.URL.Query()
			query.Set("timeoutSeconds", "1")
			r.URL.RawQuery = query.Encode()
		}
		next.ServeHTTP(w, r)
	}
}

func TestClosedWatchesLoseNoChange(t *testing.T) {
	f := newFixture(t)
	f.cluster.Install(t, f.widgets)
	proxy := f.throughProxy()
	proxy.Intercept(shortWatches("/widgets"))
	f.Start(t)
	r := f.run(controller{})

	var names []string
	testbed.Eventually(t, func() error {
		names = append(names, f.applyWidgets(fmt.Sprint("n", len(names))).GetName())
		if watches := slices.DeleteFunc(proxy.Requests("/widgets"), func(r testbed.Request) bool { return !r.Watch() }); len(watches) < 4 {
			return fmt.Errorf("there were only %d watches", len(watches))
		}
		return nil
	})
	r.waitNames(names...)
}

func TestPausedWatcherServesNothingStaleAfterItsSuccessorLeads(t *testing.T) {
	f := newFixture(t)
	f.cluster.Install(t, f.widgets)
	widget := f.applyWidgets("one")
	f.StartDispatcher(t)
	first := f.SpawnWatcher(t)
	r := f.run(controller{})
	r.waitSaw(widget)

	first.Pause()
	f.StartWatcher(t)
	f.cluster.Patch(t, widget, `{"spec":{"size":2}}`)
	r.waitSaw(widget)
	first.Resume()
	testbed.Consistently(t, quietPeriod, func() error {
		read := f.widgets.Empty()
		if err := r.worker.Client().Get(t.Context(), client.ObjectKeyFromObject(widget), read); err != nil || read.GetGeneration() == 2 {
			return err
		}
		return fmt.Errorf("a read gave generation %d", read.GetGeneration())
	})
	if first.Exited() {
		t.Errorf("the old watcher exited: %v", first.Wait(t.Context()))
	}
}

func TestPipelineFollowsAnEtcdRestore(t *testing.T) {
	t.Parallel()
	cluster := testbed.NewCluster(t, devcluster.Options{})
	f := newFixtureOn(t, cluster)
	cluster.Install(t, f.widgets)
	kept := f.applyWidgets("kept")
	data, backup := filepath.Join(cluster.Server.Dir, "etcd"), filepath.Join(t.TempDir(), "etcd")
	f.Start(t)
	r := f.run(controller{})
	r.waitSaw(kept)

	cluster.Server.Kill()
	testbed.Must(t, os.CopyFS(backup, os.DirFS(data)))
	testbed.Must(t, cluster.Server.Restart(t.Context()))
	lost := numbered(100) // enough to keep the watcher's version ahead of the restored cluster's
	f.applyWidgets(lost...)
	r.waitNames(lost...)

	cluster.Server.Kill()
	testbed.Must(t, errors.Join(os.RemoveAll(data), os.CopyFS(data, os.DirFS(backup)), cluster.Server.Restart(t.Context())))
	r.waitSaw(f.applyWidgets("after"))
	list := f.widgets.EmptyList()
	testbed.Must(t, r.worker.Client().List(t.Context(), list))
	if len(list.Items) != 2 {
		t.Errorf("the worker lists %d objects, and the restored cluster has 2", len(list.Items))
	}
}

func TestClientHasNoRateLimit(t *testing.T) {
	f := newFixture(t)
	settings := f.configMap("settings")
	f.cluster.Apply(t, settings)
	w := f.NewWorker(t, func(o *workers.Options) {
		o.Config = rest.CopyConfig(o.Config)
		o.Config.QPS = 0
	})
	f.RunWorker(t, w)

	// At client-go's five requests a second, these would need more time than they have.
	ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
	defer cancel()
	for range 350 {
		testbed.Must(t, w.Client().Get(ctx, client.ObjectKeyFromObject(settings), settings))
	}
}

func TestStatusWriteWithoutASubresourceSettles(t *testing.T) {
	f := newFixture(t)
	f.widgets.Spec.Versions[0].Subresources = nil
	f.cluster.Install(t, f.widgets)
	f.applyWidgets("one")
	f.Start(t)
	r := f.run(controller{step: func(ctx context.Context, c client.Client, widget *unstructured.Unstructured) (reconcile.Result, error) {
		widget.Object["status"] = map[string]any{"ready": true}
		return reconcile.Result{}, c.Update(ctx, widget)
	}})

	r.waitCall("saw the generation that its status write raised", func(c call) bool { return c.object != nil && c.object.GetGeneration() == 2 })
	f.waitKeys("widgets", protocol.KeyCounts{})
	staysAt(t, "reconciles", r.count)
	if kind, err := r.worker.Kind(t.Context(), f.widgets.Empty()); err != nil || kind.HasStatus {
		t.Errorf("the kind is %+v, with error %v", kind, err)
	}
}
