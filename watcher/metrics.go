package watcher

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/crdbus/crdbus/internal/telemetry"
)

// observe reports the size of each watched kind until stop is called.
func (l *leader) observe() (stop func(), err error) {
	meter := telemetry.Meter()
	objects, objectsErr := meter.Int64ObservableGauge("crdbus.watcher.objects", metric.WithDescription("Objects stored, by kind."))
	size, sizeErr := meter.Int64ObservableGauge("crdbus.watcher.stored", metric.WithUnit("By"), metric.WithDescription("JSON stored, by kind."))
	if err := errors.Join(objectsErr, sizeErr); err != nil {
		return nil, err
	}
	registration, err := meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		l.mu.RLock()
		defer l.mu.RUnlock()
		for id, w := range l.watches {
			kind := metric.WithAttributes(attribute.Stringer("resource", id.GroupResource()), attribute.String("version", id.Version))
			count, bytes := w.store.size()
			o.ObserveInt64(objects, int64(count), kind)
			o.ObserveInt64(size, bytes, kind)
		}
		return nil
	}, objects, size)
	if err != nil {
		return nil, err
	}
	return func() { _ = registration.Unregister() }, nil
}
