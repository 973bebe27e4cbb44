package observe_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

func TestMetricsSitBesideControllerRuntimesOwn(t *testing.T) {
	t.Parallel()
	cluster := installed(t)
	p, widgets, late := testbed.NewPipeline(t, cluster), testbed.NewCRD("Widget"), testbed.NewCRD("Late")
	cluster.Install(t, widgets)
	object := widgets.Object(p.Namespace, "private-name", nil)
	cluster.Apply(t, object)
	p.Start(t)

	held, panics, stock := testbed.Unique("held"), testbed.Unique("panics"), testbed.Unique("stock")
	address := testbed.FreeAddress(t)
	w := p.NewWorker(t, func(o *workers.Options) { o.HTTPListen = address })
	testbed.Must(t, errors.Join(
		w.Controller(held).For(widgets.Empty()).Requires(late.Empty()).Concurrency(3).Complete(idle),
		w.Controller(panics).For(widgets.Empty()).Backoff(time.Hour, time.Hour).Complete(
			reconcile.Func(func(context.Context, reconcile.Request) (reconcile.Result, error) { panic("oops") }))))
	p.RunWorker(t, w)

	beside, err := controller.NewUnmanaged(stock, controller.Options{Reconciler: idle})
	testbed.Must(t, err)
	events := make(chan event.GenericEvent, 1)
	events <- event.GenericEvent{Object: object}
	testbed.Must(t, beside.Watch(source.Channel(events, &handler.EnqueueRequestForObject{})))
	go func() { _ = beside.Start(t.Context()) }()

	series := func(name, controller, rest string) string {
		return fmt.Sprintf(`%s{controller=%q%s`, name, controller, rest)
	}
	p.WaitController(t, held, func(status protocol.ControllerStatus) bool { return status.Keys.Gated == 1 })
	body := awaitHTTP(t, address, "/metrics", http.StatusOK,
		series("controller_runtime_reconcile_total", stock, `,result="success"} 1`),
		series("controller_runtime_reconcile_total", panics, `,result="error"} 1`),
		series("controller_runtime_reconcile_errors_total", panics, "} 1"),
		series("controller_runtime_reconcile_panics_total", panics, "} 1"),
		series("controller_runtime_reconcile_time_seconds_count", panics, "} 1"),
		series("controller_runtime_active_workers", panics, "} 0"),
		series("controller_runtime_max_concurrent_reconciles", held, "} 3"),
		series("workqueue_depth", held, ""), series("workqueue_adds_total", held, ""),
		series("workqueue_retries_total", panics, fmt.Sprintf(",name=%q} 1", panics)),
		series("workqueue_queue_duration_seconds_count", panics, ""),
		series("crdbus_keys", held, `,state="gated"} 1`), series("crdbus_workers", held, "} 1"),
		series("crdbus_controller_state", held, `,state="Waiting"} 1`),
		series("crdbus_leases_lost_total", held, "} 0"), series("crdbus_resyncs_total", held, ""),
		fmt.Sprintf(`crdbus_kind_state{reason="NotInstalled",resource=%q,state="Absent",version="v1"} 1`, late.Name),
		fmt.Sprintf(`crdbus_watcher_objects{resource=%q,version="v1"} 1`, widgets.Name), "crdbus_watcher_stored_bytes{", "crdbus_leader{",
		"\ncrdbus_cache_hits_total ", "\ncrdbus_cache_misses_total ", "\ncrdbus_cache_bytes ")
	if !regexp.MustCompile(regexp.QuoteMeta(series("crdbus_held_oldest_seconds", held, "} ")) + `[0.]*[1-9]`).MatchString(body) {
		t.Error("the held key has no age")
	}
	if strings.Contains(body, object.GetName()) {
		t.Error("a label holds an object's name")
	}
	// A manager's endpoint serves nothing at all if gathering reports an error.
	_, err = metrics.Registry.Gather()
	testbed.Must(t, err)
}
