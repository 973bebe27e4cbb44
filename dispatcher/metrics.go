package dispatcher

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/crdbus/crdbus/dispatcher/internal/core"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/telemetry"
)

// measureTimeout is how long a scrape waits for the leader's loop.
const measureTimeout = time.Second

// metrics are reported by the leader alone.
type metrics struct {
	keys, workers, controllerState, kindState, oldestHeld, depth metric.Float64Observable
	adds, retries, leasesLost, resyncs                           metric.Float64Observable
	queueWait                                                    metric.Float64Histogram
}

// observe reports the controllers until stop is called. Once term has ended, it reports nothing.
func observe(term context.Context, state *sharedCore) (_ *metrics, stop func(), err error) {
	var in telemetry.Instruments
	m := &metrics{
		keys:            in.ObservedGauge("crdbus_keys", "Keys, by controller and state."),
		workers:         in.ObservedGauge("crdbus_workers", "Live workers, by controller."),
		controllerState: in.ObservedGauge("crdbus_controller_state", "1 for the state that a controller is in."),
		kindState:       in.ObservedGauge("crdbus_kind_state", "1 for the state and reason of each kind that a controller uses."),
		oldestHeld:      in.ObservedGauge("crdbus_held_oldest_seconds", "How long a controller's oldest key has waited for a kind."),
		leasesLost:      in.ObservedCounter("crdbus_leases_lost_total", "Leases that ended without their worker's report."),
		resyncs:         in.ObservedCounter("crdbus_resyncs_total", "Times that a controller was shown all of its objects again."),
		depth:           in.ObservedGauge(telemetry.Shared("workqueue_depth")),
		adds:            in.ObservedCounter(telemetry.Shared("workqueue_adds_total")),
		retries:         in.ObservedCounter(telemetry.Shared("workqueue_retries_total")),
		queueWait:       in.Seconds(telemetry.Shared("workqueue_queue_duration_seconds")),
	}
	stop, err = in.Observe(func(o metric.Observer) {
		ctx, cancel := context.WithTimeout(term, measureTimeout)
		defer cancel()
		var measures []core.Measure
		state.call(ctx, func() { measures = state.core.Measures() })
		kinds := map[protocol.KindID]protocol.Condition{}
		for _, measure := range measures {
			m.observeController(o, measure)
			for _, kind := range measure.Kinds {
				kinds[kind.KindID] = kind.Condition
			}
		}
		for id, condition := range kinds {
			o.ObserveFloat64(m.kindState, 1, metric.WithAttributes(
				attribute.Stringer("resource", id.GroupResource()), attribute.String("version", id.Version),
				attribute.String("state", string(condition.State)), attribute.String("reason", string(condition.Reason))))
		}
	})
	return m, stop, err
}

func (m *metrics) observeController(o metric.Observer, ctl core.Measure) {
	name := attribute.String("controller", ctl.Name)
	controller, queue := metric.WithAttributes(name), queueLabels(ctl.Name)
	o.ObserveFloat64(m.controllerState, 1, metric.WithAttributes(name, attribute.String("state", string(ctl.State))))
	o.ObserveFloat64(m.workers, float64(ctl.Workers), controller)
	o.ObserveFloat64(m.oldestHeld, ctl.OldestHeld.Seconds(), controller)
	o.ObserveFloat64(m.leasesLost, float64(ctl.LeasesLost), controller)
	o.ObserveFloat64(m.resyncs, float64(ctl.Resyncs), controller)
	o.ObserveFloat64(m.depth, float64(ctl.Keys.Queued), queue)
	o.ObserveFloat64(m.adds, float64(ctl.Adds), queue)
	o.ObserveFloat64(m.retries, float64(ctl.Retries), queue)
	for state, count := range map[string]int{
		"gated": ctl.Keys.Gated, "parked": ctl.Keys.Parked, "queued": ctl.Keys.Queued, "running": ctl.Keys.Running,
		"retrying": ctl.Keys.Retrying, "failed": ctl.Keys.Failed, "timed": ctl.Keys.Timed, "unclaimed": ctl.Keys.Unclaimed,
	} {
		o.ObserveFloat64(m.keys, float64(count), metric.WithAttributes(name, attribute.String("state", state)))
	}
}

// recordWaits records how long each key was queued. Time spent held for a kind does not count.
func (m *metrics) recordWaits(ctx context.Context, delivery *core.Delivery) {
	var controller string
	var labels []metric.RecordOption
	now := time.Now()
	for i, wait := range delivery.Waits {
		if name := delivery.Grants.Tasks[i].Controller; name != controller {
			controller, labels = name, []metric.RecordOption{queueLabels(name)}
		}
		m.queueWait.Record(ctx, now.Sub(wait.Queued()).Seconds(), labels...)
	}
}

func queueLabels(controller string) metric.MeasurementOption {
	return metric.WithAttributes(attribute.String("name", controller), attribute.String("controller", controller))
}
