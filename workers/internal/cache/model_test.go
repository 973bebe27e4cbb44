package cache_test

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"testing"

	"go.uber.org/goleak"
	corev1 "k8s.io/api/core/v1"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/topics"
	"github.com/crdbus/crdbus/workers/internal/cache"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var configMaps = protocol.Kind{KindID: protocol.KindID{Version: "v1", Resource: "configmaps"}, Kind: "ConfigMap"}

// state is the cluster's objects, by name, after some number of changes. That number is its resourceVersion.
type state map[string]object

type object struct {
	colour  string
	version uint64
}

// question is a Get by name, or else a List by colour.
type question struct{ name, colour string }

func (q question) query() *cache.Query {
	query := &cache.Query{Kind: configMaps, Type: reflect.TypeFor[corev1.ConfigMap](), Key: protocol.Key{Name: q.name}, Selection: q.colour}
	query.Topics = []topics.Topic{topics.OfKey(q.name)}
	if q.name == "" {
		query.Topics = []topics.Topic{topics.OfNamespace(""), topics.OfLabel("", "colour", q.colour)}
	}
	return query
}

func (q question) matches(objects state) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(objects)), func(name string) bool { return name != q.name && objects[name].colour != q.colour })
}

// watcher is a model of a watcher's store, which lags behind the cluster.
type watcher struct {
	id protocol.WatchID
	// forgetsOldLabels plants a fault: a change does not touch the label that the object had before.
	forgetsOldLabels bool

	objects state
	version uint64
	serials map[string]uint64
	serial  uint64
	touched topics.Table
}

// apply brings the store to the cluster's state at a version.
func (w *watcher) apply(objects state, version uint64) {
	for _, name := range names {
		before, after := w.objects[name], objects[name]
		if before == after {
			continue
		}
		w.serial++
		w.serials[name] = w.serial
		w.touched.Touch(topics.OfKey(name), w.serial)
		w.touched.Touch(topics.OfNamespace(""), w.serial)
		w.touched.Touch(topics.OfLabel("", "colour", after.colour), w.serial)
		if !w.forgetsOldLabels {
			w.touched.Touch(topics.OfLabel("", "colour", before.colour), w.serial)
		}
	}
	w.objects, w.version = objects, version
}

func (w *watcher) answer(q question, cached protocol.Cached) (answer protocol.Answer, docs []document.Document) {
	answer = protocol.Answer{Watch: w.id, Version: w.version, CacheNews: protocol.CacheNews{Serial: w.serial}}
	if cached.Watch == w.id {
		answer.Touched, answer.AllTouched = w.touched.List(cached.Serial)
	} else {
		cached = protocol.Cached{}
	}
	for _, name := range q.matches(w.objects) {
		o, doc := w.objects[name], ""
		if w.serials[name] > cached.Answered {
			doc = fmt.Sprintf(`{"metadata":{"name":%q,"resourceVersion":"%d","labels":{"colour":%q}}}`, name, o.version, o.colour)
		}
		docs, answer.Serials = append(docs, document.Document(doc)), append(answer.Serials, w.serials[name])
	}
	return answer, docs
}
