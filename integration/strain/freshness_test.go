package strain_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
)

// startLaggingStandby starts a watcher that has listed a resource, and gets none of its later changes
// until release is called.
func (f *fixture) startLaggingStandby(resource string) (release func()) {
	f.t.Helper()
	proxy := f.startWatcherBehindProxy()
	testbed.Eventually(f.t, func() error { return wantCount("watches of the standby", len(proxy.OpenWatches("/"+resource)), 1) })
	return proxy.HoldWatches("/" + resource)
}

func (f *fixture) watcherEpoch() (epoch uint64) {
	f.t.Helper()
	testbed.Eventually(f.t, func() error {
		catalog, err := f.Bus.Watcher().Catalog(f.t.Context())
		epoch = catalog.Catalog.Epoch
		return err
	})
	return epoch
}

func (f *fixture) awaitWatcherAfter(epoch uint64) {
	f.t.Helper()
	testbed.Eventually(f.t, func() error {
		if f.watcherEpoch() <= epoch {
			return errors.New("no other watcher leads")
		}
		return nil
	})
}

// gadgetWrites are writes to the gadgets n00000 and n00001, each with the gadgets that it leaves.
var gadgetWrites = map[string]struct {
	do   func(ctx context.Context, c client.Client, first *unstructured.Unstructured) error
	left int
}{
	"create": {func(ctx context.Context, c client.Client, first *unstructured.Unstructured) error {
		first.SetName("new")
		return c.Create(ctx, first)
	}, 3},
	"delete": {func(ctx context.Context, c client.Client, first *unstructured.Unstructured) error {
		return c.Delete(ctx, first)
	}, 1},
	"delete all": {func(ctx context.Context, c client.Client, first *unstructured.Unstructured) error {
		return c.DeleteAllOf(ctx, first, client.InNamespace(first.GetNamespace()))
	}, 0},
}

func countGadgets(ctx context.Context, c client.Client, gadgets testbed.CRD, want int) error {
	list := gadgets.EmptyList()
	if err := c.List(ctx, list); err != nil {
		return err
	}
	return wantCount("gadgets", len(list.Items), want)
}

func TestAKeyReadsItsLastWritesFromAStandbyThatLags(t *testing.T) {
	t.Parallel()
	for name, write := range gadgetWrites {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, 0)
			gadgets := f.loadGadgets(2)
			f.StartDispatcher(t)
			leader := f.SpawnWatcher(t)
			epoch := f.watcherEpoch()
			written := false
			r := f.newReader(1, func(ctx context.Context, c client.Client, _ string) (reconcile.Result, error) {
				if written {
					return reconcile.Result{}, countGadgets(ctx, c, gadgets, write.left)
				}
				written = true
				return reconcile.Result{}, write.do(ctx, c, gadgets.Object(f.namespace, numbered(0), nil))
			}, gadgets.Empty())
			r.run()
			release := f.startLaggingStandby("gadgets")
			f.edit("key", "")
			r.awaitRuns("key", 1)
			f.awaitIdle(0)

			leader.Kill()
			f.awaitWatcherAfter(epoch)
			f.edit("key", "")
			f.awaitDelay(protocol.DelayCatchingUp)
			release()
			r.awaitRuns("key", 2)
			r.neverFailed()
			r.wantLists("gadgets", 0)
		})
	}
}

func TestAKeyReadsTheChangeThatWokeItFromAStandbyThatLags(t *testing.T) {
	f := newFixture(t, 1)
	f.StartDispatcher(t)
	leader := f.SpawnWatcher(t)
	epoch := f.watcherEpoch()
	f.runOperator(operator{Concurrency: 1})
	f.awaitIdle(1)
	defer f.startLaggingStandby("widgets")()

	// The edit waits for the only slot, while the watcher that told of it dies.
	f.awaitStarted(f.edit("blocker", doHang))
	edited := f.edit(numbered(0), "")
	f.awaitStatus(func(c protocol.ControllerStatus) bool { return c.Keys.Queued+c.Keys.Running == 2 })
	leader.Kill()
	f.awaitWatcherAfter(epoch)
	f.release()

	f.awaitDone(edited)
	if second := f.startsOf(numbered(0))[1]; second.Generation != edited.GetGeneration() {
		t.Errorf("the reconcile that the edit woke read generation %d, want %d", second.Generation, edited.GetGeneration())
	}
}

func TestADeposedWatcherGivesNoStaleAnswer(t *testing.T) {
	f := newFixture(t, 1)
	f.StartDispatcher(t)
	proxy := testbed.NewAPIProxy(t, f.cluster.Access)
	first := f.As(proxy.Access).SpawnWatcher(t)
	epoch := f.watcherEpoch()
	var last int64
	r := f.newReader(1, func(ctx context.Context, c client.Client, name string) (reconcile.Result, error) {
		widget := f.widgets.Empty()
		if err := c.Get(ctx, client.ObjectKey{Namespace: f.namespace, Name: name}, widget); err != nil {
			return reconcile.Result{}, err
		}
		if widget.GetGeneration() < last {
			return reconcile.Result{}, fmt.Errorf("read generation %d after writing %d", widget.GetGeneration(), last)
		}
		widget.Object["spec"] = map[string]any{"count": widget.GetGeneration()}
		err := c.Update(ctx, widget)
		last = widget.GetGeneration()
		return reconcile.Result{RequeueAfter: 20 * time.Millisecond}, err
	})
	r.run()
	f.StartWatcher(t)
	r.awaitRuns(numbered(0), 3)

	// The first watcher wakes with an old store, and with no API server to tell it that it was deposed.
	first.Pause()
	defer proxy.Stall()()
	f.awaitWatcherAfter(epoch)
	r.awaitMoreRuns(numbered(0), 3)
	first.Resume()
	r.awaitMoreRuns(numbered(0), 30)
	r.neverFailed()
}

func TestAKeyReadsAWriteWhoseAnswerWasLostUnderTheLastDispatcher(t *testing.T) {
	f := newFixture(t, 0)
	watcherProxy := f.startWatcherBehindProxy()
	leader := f.SpawnDispatcher(t)
	child := func() *corev1.ConfigMap {
		return &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: f.namespace, Name: "child"}}
	}
	written := false
	r := f.newReader(1, func(ctx context.Context, c client.Client, _ string) (reconcile.Result, error) {
		if !written {
			written = true
			_ = c.Create(ctx, child()) // Its answer is lost.
			return reconcile.Result{}, nil
		}
		var list corev1.ConfigMapList
		if err := c.List(ctx, &list, client.InNamespace(f.namespace), client.MatchingFields{"metadata.name": "child"}); err != nil {
			return reconcile.Result{}, err
		}
		return reconcile.Result{}, wantCount("children", len(list.Items), 1)
	}, &corev1.ConfigMap{})
	r.proxy.Intercept(func(w http.ResponseWriter, request *http.Request, next http.Handler) {
		if request.Method != http.MethodPost {
			next.ServeHTTP(w, request)
			return
		}
		next.ServeHTTP(httptest.NewRecorder(), request)
		http.Error(w, "the write landed, and its answer is lost", http.StatusGatewayTimeout)
	})
	r.run()
	testbed.Eventually(t, func() error { return wantCount("watches", len(watcherProxy.OpenWatches("/configmaps")), 1) })
	release := watcherProxy.HoldWatches("/configmaps")
	f.edit("key", "")
	r.awaitRuns("key", 1)
	f.awaitIdle(0)

	f.StartDispatcher(t)
	leader.Kill()
	f.edit("key", "")
	f.awaitDelay(protocol.DelayCatchingUp)
	release()
	r.awaitRuns("key", 2)
	r.neverFailed()
}
