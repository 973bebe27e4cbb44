// Reader is the operator whose reads the benchmarks measure, on crdbus or on controller-runtime.
// A reconcile fails unless its reads give what they should.
package main

import (
	"context"
	"encoding/json"
	"net/http"
	_ "net/http/pprof" //nolint:gosec // It listens on the loopback address, for whoever tunes a row.
	goruntime "runtime"
	"strconv"
	"sync/atomic"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	clientscheme "k8s.io/client-go/kubernetes/scheme"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/crdbus/crdbus/integration/bench/load"
	"github.com/crdbus/crdbus/integration/bench/program"
	"github.com/crdbus/crdbus/workers"
)

type reconciler struct {
	load.ReaderSpec
	client  client.Client
	pattern atomic.Pointer[load.Pattern]
	runs    atomic.Int64
}

func main() {
	r := &reconciler{}
	program.Main(&r.ReaderSpec, r.run)
}

func (r *reconciler) run(ctx context.Context) error {
	r.serve()
	scheme := load.NewScheme(r.Group)
	if err := clientscheme.AddToScheme(scheme); err != nil {
		return err
	}
	if r.Engine == load.Crdbus {
		return r.runWorker(ctx, scheme)
	}
	return r.runManager(ctx, scheme)
}

func (r *reconciler) serve() {
	http.HandleFunc("/pattern/{name}", func(_ http.ResponseWriter, request *http.Request) {
		r.pattern.Store(new(load.Pattern(request.PathValue("name"))))
	})
	http.HandleFunc("/heap", func(w http.ResponseWriter, _ *http.Request) {
		// The second collection empties the sync.Pools.
		goruntime.GC()
		goruntime.GC()
		var stats goruntime.MemStats
		goruntime.ReadMemStats(&stats)
		_ = json.NewEncoder(w).Encode(load.Heap{Live: int(stats.HeapAlloc)})
	})
	program.Serve(r.Listen, func() load.Stats { return load.Stats{Runs: int(r.runs.Load())} })
}

func (r *reconciler) runWorker(ctx context.Context, scheme *runtime.Scheme) error {
	w, err := workers.New(workers.Options{Scheme: scheme, Build: r.Build, CacheBytes: r.CacheBytes})
	if err != nil {
		return err
	}
	r.client = w.Client()
	if r.IndexOwners {
		if err := w.IndexField(&corev1.Pod{}, ownerField, ownerName); err != nil {
			return err
		}
	}
	err = w.Controller("widgets").For(&load.Widget{}).Watches(&corev1.ConfigMap{}, handler.EnqueueRequestsFromMapFunc(round)).
		Reads(&appsv1.Deployment{}).Reads(&corev1.Pod{}).Reads(&corev1.Secret{}).Concurrency(r.Concurrency).Complete(r)
	if err != nil {
		return err
	}
	return w.Run(ctx)
}

// runManager leaves the client on its defaults, which ask for built-in kinds as protobuf.
func (r *reconciler) runManager(ctx context.Context, scheme *runtime.Scheme) error {
	mgr, err := ctrl.NewManager(ctrl.GetConfigOrDie(), ctrl.Options{Scheme: scheme, Metrics: metricsserver.Options{BindAddress: "0"}})
	if err != nil {
		return err
	}
	r.client = mgr.GetClient()
	if r.IndexOwners {
		if err := mgr.GetFieldIndexer().IndexField(ctx, &corev1.Pod{}, ownerField, ownerName); err != nil {
			return err
		}
	}
	err = ctrl.NewControllerManagedBy(mgr).For(&load.Widget{}).Watches(&corev1.ConfigMap{}, handler.EnqueueRequestsFromMapFunc(round)).
		WithOptions(controller.Options{MaxConcurrentReconciles: r.Concurrency}).Complete(r)
	if err != nil {
		return err
	}
	return mgr.Start(ctx)
}

func round(_ context.Context, object client.Object) []ctrl.Request {
	keys, _ := strconv.Atoi(object.(*corev1.ConfigMap).Data[load.RoundKeys]) // Other ConfigMaps wake none.
	requests := make([]ctrl.Request, keys)
	for i := range requests {
		requests[i].NamespacedName = named(load.WidgetName(i))
	}
	return requests
}

func named(name string) client.ObjectKey {
	return client.ObjectKey{Namespace: load.Namespace, Name: name}
}

func (r *reconciler) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	widget := &load.Widget{}
	if err := r.client.Get(ctx, request.NamespacedName, widget); err != nil {
		return ctrl.Result{}, err
	}
	if pattern := r.pattern.Load(); pattern != nil {
		if err := r.read(ctx, *pattern, widget.Spec.Settings["app"]); err != nil {
			return ctrl.Result{}, err
		}
	}
	r.runs.Add(1)
	return ctrl.Result{}, nil
}
