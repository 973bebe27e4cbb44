package cache_test

import (
	"encoding/json"
	"fmt"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	kuberuntime "k8s.io/apimachinery/pkg/runtime"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/topics"
	"github.com/crdbus/crdbus/workers/internal/cache"
)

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
				// A name is often a part of something long, such as the message that granted the key.
				name, _, _ := strings.Cut(fmt.Sprint("object-", serial, " ", strings.Repeat("x", 2000)), " ")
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

// meshRoute has a protobuf message for its spec, as Istio's types do. Such a message points at the
// descriptor of its type, which is shared and full of cycles.
type meshRoute struct {
	metav1.TypeMeta `json:",inline"`
	Spec            *structpb.Struct `json:"spec"`
}

func (m *meshRoute) DeepCopyObject() kuberuntime.Object {
	return &meshRoute{m.TypeMeta, proto.CloneOf(m.Spec)}
}

func TestAnObjectIsNotChargedForWhatItsTypeShares(t *testing.T) {
	c, q := cache.New(1<<20), question{name: "a"}.query()
	q.Type = reflect.TypeFor[meshRoute]()
	fill(t, c, q, 1, []uint64{1}, `{"spec":{"hosts":["a.example.com"]}}`)
	_, items, _, hit := c.Lookup(q, cache.Need{})
	if bytes := c.Stats().Bytes; !hit || bytes > 4<<10 {
		t.Fatalf("hit is %t, and the cache holds %d bytes", hit, bytes)
	}
	var route meshRoute
	if err := items[0].Into(&route, configMaps); err != nil || fmt.Sprint(route.Spec.AsMap()) != "map[hosts:[a.example.com]]" {
		t.Errorf("the copy is %v, and the error %v", route.Spec, err)
	}
}

// Decoded, an answer can be many times as large as its JSON.
func TestAnAnswerThatOutgrowsTheCacheIsNotHeldWhole(t *testing.T) {
	const bound, count = 4 << 20, 4000
	c, q := cache.New(bound), question{colour: "red"}.query()
	q.Type = reflect.TypeFor[unstructured.Unstructured]()
	docs := slices.Repeat([]document.Document{document.Document(`{"a":[` + strings.Repeat(`{"b":1},`, 30) + `{}]}`)}, count)
	serials := make([]uint64, count)
	for i := range serials {
		serials[i] = uint64(i) + 1
	}
	before := liveHeap()
	var items []cache.Item
	for range 3 {
		reading, _, _, _ := c.Lookup(q, cache.Need{})
		items = answer(t, &reading, count, serials, docs...)
	}
	if grown := liveHeap() - before; grown > 2*bound {
		t.Errorf("with a cache of %d bytes, a List holds %d before it has copied anything", bound, grown)
	}
	var last unstructured.Unstructured
	if err := items[count-1].Into(&last, configMaps); err != nil || last.Object["a"] == nil {
		t.Errorf("the last object is %v, and the error %v", last, err)
	}
}
