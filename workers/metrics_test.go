package workers

import (
	"reflect"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/topics"
	"github.com/crdbus/crdbus/workers/internal/cache"
)

// readFiveTimes misses twice, which gets the object into the cache, and then hits.
func readFiveTimes(t *testing.T, c *cache.Cache) {
	t.Helper()
	query := &cache.Query{Type: reflect.TypeFor[corev1.Pod](), Key: protocol.Key{Name: "a"}, Topics: []topics.Topic{topics.OfKey("a")}}
	for range 5 {
		reading, _, _, hit := c.Lookup(query, cache.Need{})
		if hit {
			continue
		}
		reading.Prepare(&protocol.Read{}, false)
		items, err := reading.Take(&protocol.Answer{CacheNews: protocol.CacheNews{Serial: 1, Serials: []uint64{1}}}, []document.Document{"{}"})
		if err != nil {
			t.Fatal(err)
		}
		reading.Keep(items)
	}
}

func TestCacheMetricsAddUpTheWorkersOfAProcess(t *testing.T) {
	want := map[string]float64{"crdbus_cache_hits_total": 6, "crdbus_cache_misses_total": 4}
	for range 2 {
		c := cache.New(1 << 20)
		stop, err := observeCache(c)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(stop)
		readFiveTimes(t, c)
		want["crdbus_cache_bytes"] += float64(c.Stats().Bytes)
	}
	families, err := metrics.Registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	got := map[string]float64{}
	for _, family := range families {
		for _, series := range family.GetMetric() {
			got[family.GetName()] += series.GetCounter().GetValue() + series.GetGauge().GetValue()
		}
	}
	for name, value := range want {
		if got[name] != value || value == 0 {
			t.Errorf("%s is %v, want %v", name, got[name], value)
		}
	}
}
