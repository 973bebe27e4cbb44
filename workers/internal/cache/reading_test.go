package cache_test

import (
	"encoding/json"
	"fmt"
	"reflect"
	"runtime"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/topics"
	"github.com/crdbus/crdbus/workers/internal/cache"
)

// answer takes a reading through a request, in a store whose last change is serial.
func answer(t *testing.T, reading *cache.Reading, serial uint64, serials []uint64, docs ...document.Document) {
	t.Helper()
	reading.Prepare(&protocol.Read{}, false)
	items, err := reading.Take(&protocol.Answer{Watch: protocol.WatchID{Epoch: 1}, CacheNews: protocol.CacheNews{Serial: serial, Serials: serials}}, docs)
	if err != nil {
		t.Fatal(err)
	}
	reading.Keep(items)
}

// fill reads often enough to get an answer into the cache.
func fill(t *testing.T, c *cache.Cache, q *cache.Query, serial uint64, serials []uint64, docs ...document.Document) {
	t.Helper()
	for range 2 {
		reading, _, _, _ := c.Lookup(q, cache.Need{Gone: true})
		answer(t, &reading, serial, serials, docs...)
	}
}

func TestAnotherReadersRequestSaysNothingOfADeletion(t *testing.T) {
	c, q, deletedAt := cache.New(1<<20), question{name: "a"}.query(), time.Now()
	fill(t, c, q, 1, []uint64{1}, "{}")
	fill(t, c, q, 1, []uint64{1}, "{}")
	read := &protocol.Read{}
	if _, _, _, hit := c.Lookup(q, cache.NeedOf(read, deletedAt)); !hit {
		t.Fatal("the object is not cached")
	}
	read.Mark.Gone = append(read.Mark.Gone, "uid")
	if _, _, _, hit := c.Lookup(q, cache.NeedOf(read, deletedAt)); hit {
		t.Error("the reader was given an object that it may have deleted")
	}
}

func TestReadsOfOneBatchShareARequest(t *testing.T) {
	c, a, b := cache.New(1<<20), question{name: "a"}.query(), question{name: "b"}.query()
	fill(t, c, a, 2, []uint64{1}, "{}")
	fill(t, c, b, 2, []uint64{2}, "{}")
	need := cache.Need{Since: time.Now().Add(time.Nanosecond)}
	time.Sleep(time.Millisecond) // The clock may be coarse.
	first, _, _, _ := c.Lookup(a, need)
	second, _, _, hit := c.Lookup(b, need)
	if hit || first.Join(need) != nil {
		t.Fatal("nobody has to ask the watcher")
	}
	answered := second.Join(need)
	if answered == nil {
		t.Fatal("both ask the watcher")
	}
	if !first.Confirms() {
		t.Error("the request is taken for more than a confirmation")
	}
	higher := cache.Need{Since: need.Since, Floor: 7}
	if third, _, _, _ := c.Lookup(b, higher); third.Join(higher) != nil {
		t.Error("a read waits for a request that does not carry its floor")
	}
	answer(t, &first, 2, []uint64{1}, "")
	<-answered
	if _, _, _, hit := c.Lookup(b, need); !hit {
		t.Error("the first read's answer did not serve the second")
	}
}

func TestAnObjectThatOneAnswerDropsLeavesTheRestOfAnother(t *testing.T) {
	c, one, all := cache.New(1<<20), question{name: "a"}.query(), question{colour: "red"}.query()
	fill(t, c, one, 2, []uint64{1}, "{}")
	fill(t, c, all, 2, []uint64{1, 2}, "{}", "{}")
	fill(t, c, one, 3, []uint64{3}, "{}")

	reading, _, _, hit := c.Lookup(all, cache.Need{})
	var read protocol.Read
	reading.Prepare(&read, false)
	if hit || read.Cached.Answered != 2 {
		t.Fatalf("hit is %t, and the watcher is told %+v", hit, read.Cached)
	}
	answer(t, &reading, 3, []uint64{3, 2}, "{}", "")
}

func ordinaryPod(t *testing.T) document.Document {
	pod := corev1.Pod{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}, Spec: corev1.PodSpec{Containers: make([]corev1.Container, 2)}}
	pod.Name, pod.Labels, pod.Annotations = "web-7c9d8f6b54-x2x9k", map[string]string{"app": "web"}, map[string]string{}
	for i := range 15 {
		text := strings.Repeat("x", 3+4*i)
		pod.Annotations[text] = text
		container := &pod.Spec.Containers[i%2]
		container.Env = append(container.Env, corev1.EnvVar{Name: text, Value: text})
		container.ReadinessProbe = &corev1.Probe{ProbeHandler: corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Path: "/readyz"}}}
	}
	for i := range 5 {
		pod.Status.Conditions = append(pod.Status.Conditions, corev1.PodCondition{Type: "Ready", Status: "True", LastTransitionTime: metav1.Now()})
		fields := &metav1.FieldsV1{}
		if err := fields.UnmarshalJSON([]byte(`{` + strings.Repeat(`"f:spec":{"f:name":{}},`, 10*i) + `".":{}}`)); err != nil {
			t.Fatal(err)
		}
		pod.ManagedFields = append(pod.ManagedFields, metav1.ManagedFieldsEntry{Manager: "kubelet", FieldsV1: fields})
	}
	text, err := json.Marshal(pod)
	if err != nil {
		t.Fatal(err)
	}
	return document.Document(text)
}

func liveHeap() int64 {
	runtime.GC()
	runtime.GC() // The second empties the sync.Pools.
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestTheHeapOfAFullCacheIsWithinItsBound(t *testing.T) {
	const bound, fixedTables = 4 << 20, 64 << 10
	pod := ordinaryPod(t)
	for _, test := range []struct {
		name   string
		goType reflect.Type
		doc    document.Document
		count  uint64
	}{
		{"typed", reflect.TypeFor[corev1.Pod](), pod, 800},
		{"unstructured", reflect.TypeFor[unstructured.Unstructured](), pod, 400},
		{"metadata", reflect.TypeFor[metav1.PartialObjectMetadata](), pod, 1200},
		{"tiny", reflect.TypeFor[corev1.ConfigMap](), `{"metadata":{"name":"a"},"data":{"a":"b"}}`, 6000},
		{"large", reflect.TypeFor[corev1.ConfigMap](), document.Document(`{"data":{"a":"` + strings.Repeat("x", 33<<10) + `"}}`), 200},
	} {
		t.Run(test.name, func(t *testing.T) {
			read := func(c *cache.Cache, serial uint64) {
				name := fmt.Sprint("object-", serial)
				q := &cache.Query{Kind: configMaps, Type: test.goType, Key: protocol.Key{Name: name}, Topics: []topics.Topic{topics.OfKey(name)}}
				fill(t, c, q, serial, []uint64{serial}, document.Document(strings.Clone(string(test.doc))))
			}
			read(cache.New(bound), 1) // The decoder keeps what it learns of a type.
			c := cache.New(bound)
			before := liveHeap()
			for serial := range test.count {
				read(c, serial+1)
			}
			grown, counted := liveHeap()-before, c.Stats().Bytes
			t.Logf("the heap has grown by %d bytes, and the cache counts %d", grown, counted)
			if grown > bound+fixedTables || grown < bound/2 {
				t.Errorf("a full cache of %d bytes takes %d", bound, grown)
			}
		})
	}
}
