// Package operator is what the benchmarks measure: one reconciler, on crdbus or on controller-runtime.
package operator

import (
	"context"
	"net/http"
	"os"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"

	"github.com/crdbus/crdbus/integration/bench/load"
	"github.com/crdbus/crdbus/integration/bench/program"
	"github.com/crdbus/crdbus/workers"
)

type reconciler struct {
	load.Spec
	client  client.Client
	journal *os.File

	mu    sync.Mutex
	stats load.Stats
}

// NewWorker makes the worker for a side that runs on crdbus, and gives the function that runs it.
type NewWorker func(workers.Options) (_ *workers.Worker, run func(context.Context) error, _ error)

// Main runs the operator that the first argument describes.
func Main(newWorker NewWorker) {
	r := &reconciler{}
	program.Main(&r.Spec, func(ctx context.Context) error { return r.run(ctx, newWorker) })
}

func (r *reconciler) run(ctx context.Context, newWorker NewWorker) error {
	if r.Work == load.Follow {
		var err error
		if r.journal, err = os.OpenFile(r.Journal, os.O_WRONLY|os.O_APPEND, 0); err != nil {
			return err
		}
	}
	program.Serve(r.Listen, func() load.Stats {
		r.mu.Lock()
		defer r.mu.Unlock()
		return r.stats
	})
	scheme := load.NewScheme(r.Group)
	if r.Engine != load.Crdbus && r.Engine != load.Standalone {
		return r.runManager(ctx, scheme)
	}
	w, run, err := newWorker(workers.Options{Scheme: scheme, Build: r.Build})
	if err != nil {
		return err
	}
	return r.runWorker(ctx, w, run)
}

func (r *reconciler) runWorker(ctx context.Context, w *workers.Worker, run func(context.Context) error) error {
	r.client = w.Client()
	builder := w.Controller("widgets").For(r.object()).Concurrency(r.Concurrency)
	if r.Requires {
		builder.Requires(workers.Resource(r.Group+"/v1", "gates"))
	}
	if r.Work == load.Follow {
		builder.Reads(r.listedKind())
	}
	if err := builder.Complete(r); err != nil {
		return err
	}
	for _, group := range r.IdleGroups {
		if err := w.Controller(group).For(workers.Resource(group+"/v1", "widgets")).Complete(r); err != nil {
			return err
		}
	}
	serveCheck("/readyz", func(ctx context.Context) bool { return w.Ready(ctx) == nil })
	return run(ctx)
}

func (r *reconciler) runManager(ctx context.Context, scheme *runtime.Scheme) error {
	mgr, err := ctrl.NewManager(ctrl.GetConfigOrDie(), ctrl.Options{
		Scheme: scheme, Metrics: metricsserver.Options{BindAddress: "0"}, Client: client.Options{Cache: &client.CacheOptions{Unstructured: true}},
		LeaderElection: r.ElectionNamespace != "", LeaderElectionNamespace: r.ElectionNamespace, LeaderElectionID: "subject",
	})
	if err != nil {
		return err
	}
	r.client = mgr.GetClient()
	options := controller.Options{MaxConcurrentReconciles: r.Concurrency}
	if r.Work == load.Follow {
		// A standby then fills its caches and its queue, which gives the quickest takeover.
		options.EnableWarmup = new(true)
		for _, kind := range []client.Object{r.object(), r.listedKind()} {
			if _, err := mgr.GetCache().GetInformer(ctx, kind); err != nil {
				return err
			}
		}
	}
	if err := ctrl.NewControllerManagedBy(mgr).For(r.object()).WithOptions(options).Complete(r); err != nil {
		return err
	}
	serveCheck("/readyz", mgr.GetCache().WaitForCacheSync)
	serveCheck("/leads", func(context.Context) bool {
		select {
		case <-mgr.Elected():
			return true
		default:
			return false
		}
	})
	return mgr.Start(ctx)
}

func serveCheck(path string, passes func(context.Context) bool) {
	http.HandleFunc(path, func(w http.ResponseWriter, request *http.Request) {
		if !passes(request.Context()) {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})
}

func (r *reconciler) object() client.Object {
	if r.Engine != load.Unstructured {
		return &load.Widget{}
	}
	object := &unstructured.Unstructured{}
	object.SetGroupVersionKind(schema.GroupVersionKind{Group: r.Group, Version: "v1", Kind: "Widget"})
	return object
}

func (r *reconciler) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	if r.Work == load.Follow {
		return ctrl.Result{}, r.follow(ctx, request)
	}
	began, object := time.Now(), r.object()
	if err := r.client.Get(ctx, request.NamespacedName, object); err != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	var sentAt int64
	var written string
	switch o := object.(type) {
	case *load.Widget:
		sentAt, written, o.Status.Build = o.Spec.SentAt, o.Status.Build, r.Build
	case *unstructured.Unstructured:
		sentAt, _, _ = unstructured.NestedInt64(o.Object, "spec", "sentAt")
		written, _, _ = unstructured.NestedString(o.Object, "status", "build")
		o.Object["status"] = map[string]any{"build": r.Build}
	}
	switch r.Work {
	case load.Read:
	case load.Sleep:
		time.Sleep(load.SleepFor)
	case load.WriteStatus:
		if written == r.Build {
			return ctrl.Result{}, nil
		}
		if err := r.client.Status().Update(ctx, object); err != nil {
			return ctrl.Result{}, err
		}
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	if r.stats.Runs++; r.stats.First.IsZero() {
		r.stats.First = began
	} else if sent := time.Unix(0, sentAt); sent.After(r.stats.First) {
		r.stats.Delays = append(r.stats.Delays, began.Sub(sent))
	}
	r.stats.Last = time.Now()
	return ctrl.Result{}, nil
}
