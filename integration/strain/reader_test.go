package strain_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/integration/testbed/bulk"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

const (
	// gadgetCount takes three pages of a list.
	gadgetCount = 1200
	// gadgetGroups is how many values the index of gadgets has.
	gadgetGroups = 100
)

// reader is a worker in this process, whose requests to the API server are recorded.
type reader struct {
	f      *fixture
	worker *workers.Worker
	proxy  *testbed.APIProxy

	mu       sync.Mutex
	runs     map[string]int
	failures []error
}

// readerStep is the reconcile of the widget with a name.
type readerStep func(ctx context.Context, c client.Client, name string) (reconcile.Result, error)

// newReader declares the controller of widgets, which reads some more kinds. Call run next.
func (f *fixture) newReader(concurrency int, step readerStep, reads ...client.Object) *reader {
	f.t.Helper()
	r := &reader{f: f, proxy: testbed.NewAPIProxy(f.t, f.cluster.Access), runs: map[string]int{}}
	r.worker = f.As(r.proxy.Access).NewWorker(f.t)
	builder := r.worker.Controller(controllerName).For(f.widgets.Empty()).Reads(reads...).Concurrency(concurrency)
	testbed.Must(f.t, builder.Complete(reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
		result, err := step(ctx, r.worker.Client(), request.Name)
		r.mu.Lock()
		defer r.mu.Unlock()
		r.runs[request.Name]++
		if err != nil {
			r.failures = append(r.failures, err)
		}
		return result, err
	})))
	return r
}

func (r *reader) run() { r.f.RunWorker(r.f.t, r.worker) }

func (r *reader) runsOf(name string) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.runs[name]
}

// awaitMoreRuns waits until a widget has been reconciled so many more times.
func (r *reader) awaitMoreRuns(name string, more int) {
	r.f.t.Helper()
	r.awaitRuns(name, r.runsOf(name)+more)
}

func (r *reader) awaitRuns(name string, count int) {
	r.f.t.Helper()
	testbed.Eventually(r.f.t, func() error {
		if runs := r.runsOf(name); runs < count {
			return fmt.Errorf("%s has had %d reconciles, and not %d", name, runs, count)
		}
		return nil
	})
}

func (r *reader) neverFailed() {
	r.f.t.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.failures) > 0 {
		r.f.t.Errorf("%d reconciles failed, the first with: %v", len(r.failures), r.failures[0])
	}
}

// listPages gives the requests for a page of a resource that have passed a proxy.
func listPages(proxy *testbed.APIProxy, resource string) []testbed.Request {
	return slices.DeleteFunc(proxy.Requests("/"+resource), func(r testbed.Request) bool {
		return r.Method != http.MethodGet || r.Watch() || !strings.HasSuffix(r.Path, "/"+resource)
	})
}

// wantLists checks how many lists of a resource the worker has begun, and that each was paged.
func (r *reader) wantLists(resource string, want int) {
	r.f.t.Helper()
	if lists := r.pagedLists(resource); lists != want {
		r.f.t.Errorf("the worker made %d lists of %s, want %d", lists, resource, want)
	}
}

func (r *reader) pagedLists(resource string) (lists int) {
	r.f.t.Helper()
	for _, page := range listPages(r.proxy, resource) {
		if !page.Query.Has("limit") {
			r.f.t.Fatalf("a list is not paged: %+v", page)
		}
		if !page.Query.Has("continue") {
			lists++
		}
	}
	return lists
}

// loadGadgets installs a second kind, whose objects nothing changes.
func (f *fixture) loadGadgets(count int) testbed.CRD {
	f.t.Helper()
	gadgets := testbed.NewCRD("Gadget")
	bulk.Load(f.t, f.cluster, gadgets, count, func(i int) *unstructured.Unstructured {
		return gadgets.Object(f.namespace, numbered(i), map[string]any{"group": fmt.Sprint(i % gadgetGroups)})
	})
	f.cluster.Install(f.t, gadgets)
	return gadgets
}

// listGroup makes an indexed List of gadgets, and checks its length.
func listGroup(ctx context.Context, c client.Client, gadgets testbed.CRD, total int) error {
	list := gadgets.EmptyList()
	if err := c.List(ctx, list, client.MatchingFields{"group": "7"}); err != nil {
		return err
	}
	if len(list.Items) != total/gadgetGroups {
		return fmt.Errorf("a List gave %d gadgets, want %d", len(list.Items), total/gadgetGroups)
	}
	return nil
}

// listsGroup is the step that only calls listGroup.
func listsGroup(gadgets testbed.CRD, total int) readerStep {
	return func(ctx context.Context, c client.Client, _ string) (reconcile.Result, error) {
		return reconcile.Result{}, listGroup(ctx, c, gadgets, total)
	}
}

func (r *reader) indexGadgets(gadgets testbed.CRD) {
	testbed.Must(r.f.t, r.worker.IndexField(gadgets.Empty(), "group", func(gadget client.Object) []string {
		group, _, _ := unstructured.NestedString(gadget.(*unstructured.Unstructured).Object, "spec", "group")
		return []string{group}
	}))
}

// pollGadgets runs a worker whose reconciles make an indexed List of gadgets, over and over.
func (f *fixture) pollGadgets(gadgets testbed.CRD) *reader {
	f.t.Helper()
	r := f.newReader(4, func(ctx context.Context, c client.Client, name string) (reconcile.Result, error) {
		err := c.Get(ctx, client.ObjectKey{Namespace: f.namespace, Name: name}, f.widgets.Empty())
		return reconcile.Result{RequeueAfter: 200 * time.Millisecond}, errors.Join(err, listGroup(ctx, c, gadgets, gadgetCount))
	}, gadgets.Empty())
	r.indexGadgets(gadgets)
	r.run()
	r.awaitRuns(numbered(0), 2)
	return r
}

// awaitDelay waits until status gives a reason for the controller's reads to wait.
func (f *fixture) awaitDelay(delay protocol.Delay) protocol.ControllerStatus {
	f.t.Helper()
	return f.awaitStatus(func(c protocol.ControllerStatus) bool {
		return slices.ContainsFunc(c.Problems, func(p protocol.Problem) bool { return p.Reason == string(delay) })
	})
}

func wantCount(what string, got, want int) error {
	if got != want {
		return fmt.Errorf("there are %d %s, want %d", got, what, want)
	}
	return nil
}
