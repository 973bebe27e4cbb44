package watcher

import (
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/crdbus/crdbus/internal/telemetry"
)

// observe reports the size of each watched kind until stop is called.
func (l *leader) observe() (stop func(), err error) {
	var in telemetry.Instruments
	objects := in.ObservedGauge("crdbus_watcher_objects", "Objects stored, by kind.")
	size := in.ObservedGauge("crdbus_watcher_stored_bytes", "JSON stored, by kind.")
	return in.Observe(func(o metric.Observer) {
		l.mu.RLock()
		defer l.mu.RUnlock()
		for id, w := range l.watches {
			kind := metric.WithAttributes(attribute.Stringer("resource", id.GroupResource()), attribute.String("version", id.Version))
			count, bytes := w.store.count.Load(), w.store.stored.Load()
			o.ObserveFloat64(objects, float64(count), kind)
			o.ObserveFloat64(size, float64(bytes), kind)
		}
	})
}
