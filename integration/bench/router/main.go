// Router is the operator whose predicates and map functions the benchmarks measure, on crdbus or on controller-runtime.
package main

import (
	"context"
	_ "net/http/pprof" //nolint:gosec // It listens on the loopback address, for whoever tunes a row.
	"strings"
	"sync/atomic"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/predicate"

	"github.com/crdbus/crdbus/integration/bench/load"
	"github.com/crdbus/crdbus/integration/bench/program"
	"github.com/crdbus/crdbus/workers"
)

type router struct {
	load.RouterSpec
	events atomic.Int64
}

func main() {
	r := &router{}
	program.Main(&r.RouterSpec, r.run)
}

func (r *router) run(ctx context.Context) error {
	program.Serve(r.Listen, func() load.Stats { return load.Stats{Runs: int(r.events.Load())} })
	if r.Engine == load.Crdbus {
		return r.runWorker(ctx)
	}
	return r.runManager(ctx)
}

func (r *router) runWorker(ctx context.Context) error {
	w, err := workers.New(workers.Options{Build: r.Build})
	if err != nil {
		return err
	}
	b := w.Controller("pods").Concurrency(r.Concurrency)
	if r.Routing == load.ForWithPredicate {
		b = b.For(&corev1.Pod{}, r.predicate())
	} else {
		b = b.For(&appsv1.Deployment{}).Watches(&corev1.Pod{}, handler.EnqueueRequestsFromMapFunc(r.toDeployment), r.predicate())
	}
	if err := b.Complete(r); err != nil {
		return err
	}
	return w.Run(ctx)
}

// runManager leaves the client on its defaults, which ask for built-in kinds as protobuf.
func (r *router) runManager(ctx context.Context) error {
	mgr, err := ctrl.NewManager(ctrl.GetConfigOrDie(), ctrl.Options{Metrics: metricsserver.Options{BindAddress: "0"}})
	if err != nil {
		return err
	}
	b, predicates := ctrl.NewControllerManagedBy(mgr), builder.WithPredicates(r.predicate())
	if r.Routing == load.ForWithPredicate {
		b = b.For(&corev1.Pod{}, predicates)
	} else {
		b = b.For(&appsv1.Deployment{}).Watches(&corev1.Pod{}, handler.EnqueueRequestsFromMapFunc(r.toDeployment), predicates)
	}
	if err := b.WithOptions(controller.Options{MaxConcurrentReconciles: r.Concurrency}).Complete(r); err != nil {
		return err
	}
	return mgr.Start(ctx)
}

// predicate counts the events. It passes no creation, so that only the storm makes work.
func (r *router) predicate() predicate.Predicate {
	return predicate.Funcs{
		CreateFunc: func(event.CreateEvent) bool {
			r.events.Add(1)
			return false
		},
		UpdateFunc: func(e event.UpdateEvent) bool {
			r.events.Add(1)
			was, is := e.ObjectOld.GetAnnotations()[load.EditAnnotation], e.ObjectNew.GetAnnotations()[load.EditAnnotation]
			return was != is && (r.Routing != load.ForWithPredicate || strings.HasSuffix(is, "0"))
		},
	}
}

func (r *router) toDeployment(_ context.Context, pod client.Object) []ctrl.Request {
	if r.Routing == load.WatchesSlowly {
		time.Sleep(load.SlowMapTakes)
	}
	return []ctrl.Request{{NamespacedName: client.ObjectKey{Namespace: pod.GetNamespace(), Name: load.PartName(pod.GetLabels()[load.AppLabel], 0)}}}
}

// Reconcile does nothing, since other rows measure reconciles.
func (*router) Reconcile(context.Context, ctrl.Request) (ctrl.Result, error) {
	return ctrl.Result{}, nil
}
