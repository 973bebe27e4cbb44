package sdk

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

// steadyLease keeps a busy machine from repeating a reconcile in the tests that count them.
const steadyLease = 20 * time.Second

// rig is one test's pipeline, namespace and two custom kinds, on the shared cluster.
type rig struct {
	*testbed.Pipeline
	t                *testing.T
	cluster          *testbed.Cluster
	namespace, group string
	widgets, gadgets testbed.CRD
}

// newIdleRig installs and starts nothing.
func newIdleRig(t *testing.T) *rig {
	t.Helper()
	t.Parallel()
	return idleRigOn(t, testbed.Shared(t))
}

func idleRigOn(t *testing.T, cluster *testbed.Cluster) *rig {
	t.Helper()
	r := &rig{Pipeline: testbed.NewPipeline(t, cluster), t: t, cluster: cluster, namespace: cluster.Namespace(t)}
	r.group = r.namespace + ".example.com"
	r.widgets, r.gadgets = kindsIn(r.group)
	return r
}

func newRig(t *testing.T) *rig {
	t.Helper()
	r := newIdleRig(t)
	r.cluster.Install(t, r.widgets, r.gadgets)
	r.Start(t)
	return r
}

func kindsIn(group string) (widgets, gadgets testbed.CRD) {
	return testbed.NewCRDIn(group, "Widget"), testbed.NewCRDIn(group, "Gadget")
}

func (r *rig) must(err error) {
	r.t.Helper()
	testbed.Must(r.t, err)
}

func (r *rig) eventually(check func() error) {
	r.t.Helper()
	testbed.Eventually(r.t, check)
}

func (r *rig) worker(configure ...func(*workers.Options)) *workers.Worker {
	r.t.Helper()
	return r.NewWorker(r.t, configure...)
}

// background runs something until the test ends, or until stop, which waits for it.
func (r *rig) background(run func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(r.t.Context())
	done := make(chan error, 1)
	go func() { done <- run(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			r.t.Errorf("it ended with an error: %v", err)
		}
	})
	r.t.Cleanup(stop)
	return stop
}

// run starts a worker, and returns once the named controllers follow their kinds.
func (r *rig) run(w *workers.Worker, controllers ...string) (stop func()) {
	r.t.Helper()
	stop = r.RunWorker(r.t, w).Stop
	for _, name := range controllers {
		r.awaitStatus(name, "running", func(s protocol.ControllerStatus) bool {
			return s.State == protocol.ControllerRunning && !slices.ContainsFunc(s.Kinds, func(k protocol.KindStatus) bool { return k.Watch == 0 })
		})
	}
	return stop
}

func (r *rig) awaitStatus(controller, what string, holds func(protocol.ControllerStatus) bool) {
	r.t.Helper()
	r.eventually(func() error {
		status, err := r.Controller(r.t.Context(), controller)
		if err != nil || holds(status) {
			return err
		}
		return fmt.Errorf("%s is not %s: %s", controller, what, protocol.Encode(status))
	})
}

// awaitWatcher repeats a read until it makes no request whose path has part. A worker's catalog may be a
// moment behind the dispatcher's, and then the API server answers.
func (r *rig) awaitWatcher(proxy *testbed.APIProxy, part string, read func() error) {
	r.t.Helper()
	r.eventually(func() error {
		before := len(proxy.Requests(part))
		r.must(read())
		return same(before, len(proxy.Requests(part)))
	})
}

func (r *rig) awaitWorkers(controller string, count int) {
	r.t.Helper()
	r.awaitStatus(controller, fmt.Sprint("on ", count, " workers"), func(s protocol.ControllerStatus) bool { return s.Workers == count })
}

// put creates or replaces an object, whose spec is given as names and values in turn.
func (r *rig) put(kind testbed.CRD, name string, spec ...string) *unstructured.Unstructured {
	r.t.Helper()
	object := kind.Object(r.namespace, name, specOf(spec...))
	r.cluster.Apply(r.t, object)
	return object
}

func specOf(pairs ...string) map[string]any {
	spec := map[string]any{}
	for pair := range slices.Chunk(pairs, 2) {
		spec[pair[0]] = pair[1]
	}
	return spec
}

func (r *rig) delete(object client.Object) {
	r.t.Helper()
	r.must(r.cluster.Client.Delete(r.t.Context(), object))
}

func (r *rig) key(name string) client.ObjectKey {
	return client.ObjectKey{Namespace: r.namespace, Name: name}
}

func (r *rig) meta(name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: r.namespace, Name: name}
}

// awaitField waits until an object's field at a dotted path prints as want.
func (r *rig) awaitField(object *unstructured.Unstructured, path, want string) {
	r.t.Helper()
	r.eventually(func() error {
		if err := r.cluster.Client.Get(r.t.Context(), client.ObjectKeyFromObject(object), object); err != nil {
			return err
		}
		return same(want, field(object, path))
	})
}

// field prints the value at a dotted path, or gives "".
func field(object client.Object, path string) string {
	value, found, _ := unstructured.NestedFieldNoCopy(object.(*unstructured.Unstructured).Object, strings.Split(path, ".")...)
	if !found {
		return ""
	}
	return fmt.Sprint(value)
}

func ownedBy[T client.Object](owner client.Object, child T) T {
	child.SetOwnerReferences([]metav1.OwnerReference{*metav1.NewControllerRef(owner, owner.GetObjectKind().GroupVersionKind())})
	return child
}

func labelled[T client.Object](object T, name, value string) T {
	object.SetLabels(map[string]string{name: value})
	return object
}

func requestFor(namespace, name string) []reconcile.Request {
	return []reconcile.Request{{NamespacedName: client.ObjectKey{Namespace: namespace, Name: name}}}
}

// toTarget maps an object to the key that its spec.target names.
func toTarget(_ context.Context, object client.Object) []reconcile.Request {
	return requestFor(object.GetNamespace(), field(object, "spec.target"))
}

func same[T any](want, got T) error {
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		return fmt.Errorf("-want +got:\n%s", diff)
	}
	return nil
}

func mentions(err error, parts ...string) error {
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			return fmt.Errorf("want an error that mentions %q, got %q", part, fmt.Sprint(err))
		}
	}
	return nil
}

func (r *rig) mustMention(err error, parts ...string) {
	r.t.Helper()
	r.must(mentions(err, parts...))
}

// journal is a list of what happened. As a reconciler it notes each key's name.
type journal struct {
	mu    sync.Mutex
	notes []string
}

func (j *journal) Reconcile(_ context.Context, request reconcile.Request) (reconcile.Result, error) {
	j.note("%s", request.Name)
	return reconcile.Result{}, nil
}

func (j *journal) note(format string, args ...any) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.notes = append(j.notes, fmt.Sprintf(format, args...))
}

func (j *journal) all() []string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.notes)
}

func (j *journal) distinct() []string { return slices.Compact(slices.Sorted(slices.Values(j.all()))) }

func (j *journal) count(note string) int {
	return len(slices.DeleteFunc(j.all(), func(other string) bool { return other != note }))
}

func (r *rig) awaitCount(j *journal, note string, least int) {
	r.t.Helper()
	r.eventually(func() error {
		if count := j.count(note); count < least {
			return fmt.Errorf("%q was noted %d times, not %d; noted: %q", note, count, least, j.distinct())
		}
		return nil
	})
}

func (r *rig) await(j *journal, notes ...string) {
	r.t.Helper()
	for _, note := range notes {
		r.awaitCount(j, note, 1)
	}
}

// awaitOnly waits for some notes, and fails if any other comes before them or soon after.
func (r *rig) awaitOnly(j *journal, notes ...string) {
	r.t.Helper()
	r.await(j, notes...)
	testbed.Consistently(r.t, 200*time.Millisecond, func() error { return same(slices.Sorted(slices.Values(notes)), j.distinct()) })
}

// act makes a reconciler of a function that sets no timer.
func act(f func(ctx context.Context, key client.ObjectKey) error) reconcile.Reconciler {
	return reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
		return reconcile.Result{}, f(ctx, request.NamespacedName)
	})
}

// onObject makes a reconciler of a function that is called only while the key's object exists.
func onObject(c client.Client, kind testbed.CRD, f func(context.Context, *unstructured.Unstructured) error) reconcile.Reconciler {
	return act(func(ctx context.Context, key client.ObjectKey) error {
		object := kind.Empty()
		if err := c.Get(ctx, key, object); err != nil {
			return client.IgnoreNotFound(err)
		}
		return f(ctx, object)
	})
}

func namesIn(list *unstructured.UnstructuredList) (names []string) {
	for _, item := range list.Items {
		names = append(names, item.GetName())
	}
	return names
}
