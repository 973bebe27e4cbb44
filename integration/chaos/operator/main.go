// Operator is the worker of the fault runs and of the benchmark of faults. It records all that its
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
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"
	"sigs.k8s.io/controller-runtime/pkg/predicate"

	"github.com/crdbus/crdbus/integration/chaos/history"
	"github.com/crdbus/crdbus/internal/kube"
	"github.com/crdbus/crdbus/workers"
)

var (
	historyPath = flag.String("history", "", "file to record in")
	listen      = flag.String("http-listen", "", "address of /readyz and /metrics")
	build       = flag.String("build", "", "name of this build")
	rollout     = flag.Int("rollout", 0, "number of the rollout that brought this build")
	replica     = flag.String("replica", "", "name of this replica")
	cacheBytes  = flag.Int64("cache-bytes", 0, "bound of the cache, or 0 for the default")
	workload    = flag.String("workload", "all", "all or observer")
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
	o := &operator{history: file, host: history.Host{
		PID: os.Getpid(), Replica: *replica, Release: history.Release{Rollout: *rollout, Build: *build},
	}}

	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return wire{next} })
	w, err := workers.New(workers.Options{Config: config, HTTPListen: *listen, Build: *build, CacheBytes: *cacheBytes, DrainTimeout: time.Second})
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
	widget, gadget, ticket := empty(history.KindWidget), empty(history.KindGadget), empty(history.KindTicket)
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
		quick(history.Chores).For(empty(history.KindChore)).Complete(o.recorded(history.Chores, doChore)),
		quick(history.Tickets).For(ticket).Complete(o.recorded(history.Tickets, reading(history.KindTicket))),
		quick(history.RoutedTickets).For(ticket, predicate.GenerationChangedPredicate{}).
			Complete(o.recorded(history.RoutedTickets, reading(history.KindTicket))),
		quick(history.Relics).For(empty(history.KindRelic)).Complete(o.recorded(history.Relics, reading(history.KindRelic))),
	)
}
