package workers

import (
	"go.opentelemetry.io/otel/metric"

	"github.com/crdbus/crdbus/internal/telemetry"
	"github.com/crdbus/crdbus/workers/internal/cache"
)

// observeCache reports a worker's cache until stop is called.
func observeCache(c *cache.Cache) (stop func(), err error) {
	var in telemetry.Instruments
	hits := in.ObservedCounter("crdbus_cache_hits_total", "Reads that a worker answered from its cache.")
	misses := in.ObservedCounter("crdbus_cache_misses_total", "Reads for which a worker asked the watcher.")
	bytes := in.ObservedLevel("crdbus_cache_bytes", "Memory that a worker's cache holds.")
	return in.Observe(func(o metric.Observer) {
		stats := c.Stats()
		o.ObserveFloat64(hits, float64(stats.Hits))
		o.ObserveFloat64(misses, float64(stats.Misses))
		o.ObserveFloat64(bytes, float64(stats.Bytes))
	})
}
