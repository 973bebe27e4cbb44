// Package pipeline_test runs watcher, dispatcher and workers together, on a real API server and a
// real NATS server. A role that ends before its test does fails that test.
package pipeline_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

func TestMain(m *testing.M) {
	if group := os.Getenv(childVariable); group != "" {
		runChildWorker(group)
		return
	}
	testbed.Main(m)
}

// quietPeriod is how long a test watches for something that must not happen.
const quietPeriod = 2 * time.Second

// fixture is a pipeline with nothing running in it, a namespace, and a kind that is not installed.
type fixture struct {
	*testbed.Pipeline
	t         *testing.T
	cluster   *testbed.Cluster
	namespace string
	widgets   testbed.CRD
}

func newFixture(t *testing.T) *fixture {
	t.Helper()
	t.Parallel()
	return newFixtureOn(t, testbed.Shared(t))
}

func newFixtureOn(t *testing.T, cluster *testbed.Cluster) *fixture {
	t.Helper()
	return &fixture{
		Pipeline: testbed.NewPipeline(t, cluster), t: t, cluster: cluster,
		namespace: cluster.Namespace(t), widgets: testbed.NewCRD("Widget"),
	}
}

// throughProxy makes the roles that start from now on reach the API server through a proxy.
func (f *fixture) throughProxy() *testbed.APIProxy {
	proxy := testbed.NewAPIProxy(f.t, f.cluster.Access)
	f.Pipeline = f.As(proxy.Access)
	return proxy
}

func (f *fixture) widget(name string) *unstructured.Unstructured {
	return f.widgets.Object(f.namespace, name, nil)
}

// applyWidgets creates widgets with the given names, and returns the first.
func (f *fixture) applyWidgets(names ...string) (first *unstructured.Unstructured) {
	f.t.Helper()
	for _, name := range slices.Backward(names) {
		first = f.widget(name)
		f.cluster.Apply(f.t, first)
	}
	return first
}

func (f *fixture) configMap(name string) *corev1.ConfigMap {
	return &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: f.namespace, Name: name}}
}

func numbered(count int) (names []string) {
	for i := range count {
		names = append(names, fmt.Sprintf("n%03d", i))
	}
	return names
}

// step is what a test's reconciler does with an object that exists.
type step func(ctx context.Context, c client.Client, object *unstructured.Unstructured) (reconcile.Result, error)

// controller describes a controller for run.
type controller struct {
	// name and kind default to "widgets" and the fixture's widgets.
	name    string
	kind    *unstructured.Unstructured
	declare func(*workers.Builder)
	step    step
}

// run starts a worker with one controller.
func (f *fixture) run(c controller) *recorder {
	f.t.Helper()
	if c.name == "" {
		c.name = "widgets"
	}
	if c.kind == nil {
		c.kind = f.widgets.Empty()
	}
	w := f.NewWorker(f.t)
	r := &recorder{t: f.t, worker: w, controller: c}
	builder := w.Controller(c.name).For(c.kind)
	if c.declare != nil {
		c.declare(builder)
	}
	testbed.Must(f.t, builder.Complete(r))
	r.role = f.RunWorker(f.t, w)
	return r
}

// waitKind waits until a controller sees a resource in a state, and returns the kind's record.
func (f *fixture) waitKind(controller, resource string, state protocol.State, reason protocol.Reason) (record protocol.Kind) {
	f.t.Helper()
	f.WaitController(f.t, controller, func(c protocol.ControllerStatus) bool {
		return slices.ContainsFunc(c.Kinds, func(k protocol.KindStatus) bool {
			record = k.Kind
			return k.Resource == resource && k.State == state && k.Reason == reason && (!state.Usable() || k.Watch != 0)
		})
	})
	return record
}

// waitResynced waits until the resync of a controller's For kind has ended.
func (f *fixture) waitResynced(controller string) {
	f.t.Helper()
	resynced := func(p protocol.SourcePosition) bool { return p.Role == protocol.For && p.Version != 0 && !p.Resync }
	testbed.Eventually(f.t, func() error {
		stored, err := f.Bus.LoadCheckpoints(f.t.Context())
		for _, checkpoint := range stored.Checkpoints {
			if checkpoint.Controller == controller && slices.ContainsFunc(checkpoint.Sources, resynced) {
				return nil
			}
		}
		return errors.Join(errors.New("no checkpoint shows the end of the resync"), err)
	})
}

// waitKeys waits until a running controller's keys are exactly these.
func (f *fixture) waitKeys(controller string, want protocol.KeyCounts) protocol.ControllerStatus {
	f.t.Helper()
	return f.WaitController(f.t, controller, func(c protocol.ControllerStatus) bool { return c.Keys == want && c.Workers > 0 })
}

// mentions counts the log lines that hold text.
func (f *fixture) mentions(text string) (count int) {
	for line := range strings.Lines(f.Log.String()) {
		if strings.Contains(line, text) {
			count++
		}
	}
	return count
}

// staysAt fails the test if count changes during quietPeriod.
func staysAt(t *testing.T, what string, count func() int) {
	t.Helper()
	before := count()
	testbed.Consistently(t, quietPeriod, func() error {
		if now := count(); now != before {
			return fmt.Errorf("%s went from %d to %d", what, before, now)
		}
		return nil
	})
}

// receive waits for one value.
func receive[V any](t *testing.T, values <-chan V) (value V) {
	t.Helper()
	select {
	case value = <-values:
	case <-time.After(testbed.Patience):
		t.Fatalf("no %T came", value)
	}
	return value
}

// call is one finished reconcile.
type call struct {
	key client.ObjectKey
	// object is what the reconcile read, or nil if it found none.
	object *unstructured.Unstructured
	err    error
}

// recorder is a reconciler that reads its object, runs a step, and remembers how that went.
type recorder struct {
	t          *testing.T
	worker     *workers.Worker
	role       *testbed.Role
	controller controller

	mu    sync.Mutex
	calls []call
}

func (r *recorder) Reconcile(ctx context.Context, request reconcile.Request) (result reconcile.Result, err error) {
	made := call{key: request.NamespacedName}
	object := r.controller.kind.DeepCopy()
	if err = r.worker.Client().Get(ctx, made.key, object); err != nil {
		err = client.IgnoreNotFound(err)
	} else if made.object = object.DeepCopy(); r.controller.step != nil {
		result, err = r.controller.step(ctx, r.worker.Client(), object)
	}
	made.err = err
	r.mu.Lock()
	defer r.mu.Unlock()
	r.calls = append(r.calls, made)
	return result, err
}

func (r *recorder) all() []call {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.calls)
}

func (r *recorder) count() int { return len(r.all()) }

// waitCall waits for a reconcile that matches.
func (r *recorder) waitCall(what string, matches func(call) bool) (found call) {
	r.t.Helper()
	testbed.Eventually(r.t, func() error {
		calls := r.all()
		if i := slices.IndexFunc(calls, matches); i >= 0 {
			found = calls[i]
			return nil
		}
		if len(calls) == 0 {
			return fmt.Errorf("no reconcile %s, nor any other", what)
		}
		last := calls[len(calls)-1]
		return fmt.Errorf("no reconcile %s; the last of %d was of %s, with error %v", what, len(calls), last.key, last.err) //nolint:errorlint // it may be nil
	})
	return found
}

// waitSaw waits for a reconcile that read this generation of this object, and succeeded.
func (r *recorder) waitSaw(object client.Object) call {
	r.t.Helper()
	return r.waitCall(fmt.Sprintf("saw generation %d of %s", object.GetGeneration(), object.GetName()), func(c call) bool {
		return c.err == nil && c.object != nil && c.object.GetUID() == object.GetUID() && c.object.GetGeneration() == object.GetGeneration()
	})
}

// waitNames waits for a successful reconcile of each name.
func (r *recorder) waitNames(names ...string) {
	r.t.Helper()
	for _, name := range names {
		r.waitCall("of "+name, func(c call) bool { return c.key.Name == name && c.object != nil && c.err == nil })
	}
}

func (r *recorder) waitGone(name string) {
	r.t.Helper()
	r.waitCall("found "+name+" gone", func(c call) bool { return c.key.Name == name && c.object == nil && c.err == nil })
}

// neverSawGone fails the test if a reconcile was told that its object does not exist.
func (r *recorder) neverSawGone() {
	r.t.Helper()
	for _, c := range r.all() {
		if c.object == nil && c.err == nil {
			r.t.Fatalf("a reconcile was told that %s is gone", c.key)
		}
	}
}
