// Operator is the worker of the fault runs and of the failover benchmarks. It records all that its
// reconciles do in a history.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/predicate"

	"github.com/crdbus/crdbus/integration/chaos/history"
	"github.com/crdbus/crdbus/internal/health"
	"github.com/crdbus/crdbus/internal/kube"
	"github.com/crdbus/crdbus/workers"
)

var (
	historyPath = flag.String("history", "", "file to record in")
	listen      = flag.String("http-listen", "", "address of /readyz and /metrics")
	build       = flag.String("build", "", "name of this build")
	workload    = flag.String("workload", "all", "all, observer, or baseline: the observer on controller-runtime's manager")
)

func main() {
	flag.Parse()
	ctrllog.SetLogger(logr.FromSlogHandler(slog.Default().Handler()))
	if err := serve(signals.SetupSignalHandler()); err != nil {
		fmt.Fprintln(os.Stderr, "operator:", err)
		os.Exit(1)
	}
}

func serve(ctx context.Context) error {
	file, err := history.Open(*historyPath)
	if err != nil {
		return err
	}
	config, err := kube.Load("")
	if err != nil {
		return err
	}
	o := &operator{history: file}
	if *workload == "baseline" {
		return o.serveBaseline(ctx, config)
	}

	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return wire{next} })
	w, err := workers.New(workers.Options{Config: config, HTTPListen: *listen, Build: *build, DrainTimeout: time.Second})
	if err != nil {
		return err
	}
	o.client = w.Client()
	if o.guarded, err = rest.TransportFor(w.Config()); err != nil {
		return err
	}
	err = w.Controller(history.Observer).For(empty(history.KindWidget)).Concurrency(history.Concurrency).
		Complete(o.recorded(history.Observer, observe))
	if *workload == "all" {
		err = errors.Join(err, o.addControllers(w))
	}
	if err != nil {
		return err
	}
	return w.Run(ctx)
}

func (o *operator) addControllers(w *workers.Worker) error {
	widget, gadget := empty(history.KindWidget), empty(history.KindGadget)
	alarmEdited := predicate.Funcs{
		CreateFunc: func(event.CreateEvent) bool { return false },
		DeleteFunc: func(event.DeleteEvent) bool { return false },
		UpdateFunc: func(e event.UpdateEvent) bool { return e.ObjectNew.GetName() == history.AlarmKey },
	}
	// A short back-off keeps the wait after an outage short.
	quick := func(name string) *workers.Builder {
		return w.Controller(name).Concurrency(history.Concurrency).Backoff(20*time.Millisecond, time.Second)
	}
	return errors.Join(
		quick(history.Widgets).For(widget).Owns(&corev1.ConfigMap{}).Owns(gadget).
			Watches(&corev1.Secret{}, handler.EnqueueRequestsFromMapFunc(o.widgetsUsingSecret)).
			Complete(o.recorded(history.Widgets, reconcileWidget)),
		quick(history.Gadgets).For(gadget).Complete(o.recorded(history.Gadgets, reconcileGadget)),
		quick(history.Gated).For(widget, predicate.GenerationChangedPredicate{}).Requires(gadget).
			Complete(o.recorded(history.Gated, observe)),
		quick(history.Alarm).For(widget, alarmEdited).Complete(o.recorded(history.Alarm, ring)),
		quick(history.Stranded).For(empty(history.KindPhantom)).Complete(o.recorded(history.Stranded, observe)),
	)
}

// serveBaseline leaves the election's timing, and all else about it, at the defaults.
func (o *operator) serveBaseline(ctx context.Context, config *rest.Config) error {
	m, err := manager.New(config, manager.Options{
		LeaderElection: true, LeaderElectionID: "baseline", LeaderElectionNamespace: history.Namespace,
		Metrics: metricsserver.Options{BindAddress: "0"},
	})
	if err != nil {
		return err
	}
	o.client = m.GetClient()
	err = builder.ControllerManagedBy(m).Named(history.Observer).For(empty(history.KindWidget)).
		WithOptions(controller.Options{MaxConcurrentReconciles: history.Concurrency}).Complete(o.recorded(history.Observer, observe))
	if err != nil {
		return err
	}
	stop, err := health.Serve(ctx, *listen, func(context.Context) error { return nil })
	if err != nil {
		return err
	}
	defer stop()
	return m.Start(ctx)
}
