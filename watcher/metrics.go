package watcher

import (
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/crdbus/crdbus/internal/telemetry"
	"github.com/crdbus/crdbus/watcher/internal/watches"
)

// observe reports the size of each watched kind until stop is called.
func observe(watched *watches.Set) (stop func(), err error) {
	var in telemetry.Instruments
	objects := in.ObservedGauge("crdbus_watcher_objects", "Objects stored, by kind.")
	bytes := in.ObservedGauge("crdbus_watcher_stored_bytes", "JSON stored, by kind.")
	return in.Observe(func(o metric.Observer) {
		for _, size := range watched.Sizes() {
			kind := metric.WithAttributes(attribute.Stringer("resource", size.Kind.GroupResource()), attribute.String("version", size.Kind.Version))
			o.ObserveFloat64(objects, float64(size.Objects), kind)
			o.ObserveFloat64(bytes, float64(size.Bytes), kind)
		}
	})
}
