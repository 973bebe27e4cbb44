package main

import (
	"encoding/json"
	"net/url"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/crdbus/crdbus/integration/bench/apps"
	"github.com/crdbus/crdbus/integration/bench/load"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/integration/testbed/bulk"
)

// estate is what the readers read: some apps, and Widgets that each name one.
type estate struct {
	*apps.Apps
	cluster       *testbed.Cluster
	group         string
	apps, widgets int
	// indexOwners has every side index the Pods by their owners.
	indexOwners bool
}

func (b *bench) estate(appCount, widgets int) *estate {
	crd := testbed.NewCRD("Widget")
	bulk.Load(b, b.cluster(), crd, widgets, func(i int) *unstructured.Unstructured {
		return crd.Object(load.Namespace, load.WidgetName(i), map[string]any{"settings": map[string]any{"app": load.AppName(i % appCount)}})
	})
	b.cluster().Install(b, crd)
	return &estate{Apps: apps.Install(b, b.cluster(), appCount), cluster: b.cluster(), group: crd.Spec.Group, apps: appCount, widgets: widgets}
}

// wake changes the ConfigMap that wakes the first Widgets.
func (e *estate) wake(t testbed.T, keys int) {
	e.cluster.Apply(t, &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Namespace: load.Namespace, Name: load.RoundName},
		Data:       map[string]string{load.RoundKeys: strconv.Itoa(keys), "at": time.Now().String()},
	})
}

// readerSide is one way to run the operator integration/bench/reader.
type readerSide struct {
	name       string
	engine     load.Engine
	replicas   int
	cacheBytes int64
}

// readers is a side's running processes.
type readers struct {
	*fleet
	estate    *estate
	operators []*subject
	// due is how many reconciles have been asked for.
	due int
}

// readers returns once every Widget has been reconciled, with no pattern.
func (b *bench) readers(t testbed.T, e *estate, side readerSide) *readers {
	e.wake(t, 0)
	executable := testbed.Build(t, "integration/bench/reader")
	r := &readers{fleet: b.fleet(t, load.Spec{Engine: side.engine, Concurrency: sharedConcurrency, Group: e.group}), estate: e, due: e.widgets}
	for range side.replicas {
		spec := load.ReaderSpec{Spec: r.spec, Apps: e.apps, CacheBytes: side.cacheBytes, IndexOwners: e.indexOwners}
		spec.Listen = testbed.FreeAddress(t)
		argument, err := json.Marshal(spec)
		testbed.Must(t, err)
		r.operators = append(r.operators, &subject{t: t, url: "http://" + spec.Listen, Process: r.spawn(executable, string(argument))})
	}
	r.awaitDue()
	return r
}

// awaitDue looks only now and then, since each look costs the operators CPU.
func (r *readers) awaitDue() {
	for end := time.Now().Add(slowPatience); ; time.Sleep(25 * time.Millisecond) {
		runs := runsOf(r.operators)
		if runs >= r.due {
			r.due = runs
			return
		}
		if time.Now().After(end) {
			r.t.Fatalf("%d of %d reconciles", runs, r.due)
		}
	}
}

// round reconciles the first Widgets once each.
func (r *readers) round(keys int) {
	r.estate.wake(r.t, keys)
	r.due += keys
	r.awaitDue()
}

// warmUp changes to a pattern, and runs it until informers and caches are full.
func (r *readers) warmUp(pattern load.Pattern, keys int) {
	for _, operator := range r.operators {
		_, err := testbed.Fetch(r.t.Context(), operator.url+"/pattern/"+url.PathEscape(string(pattern)))
		testbed.Must(r.t, err)
	}
	for range 2 * len(r.operators) {
		r.round(keys)
	}
}

// cost gives the µs of CPU that every process, the API server included, spends on each reconcile of some rounds.
func (r *readers) cost(rounds func()) float64 {
	spent := func() time.Duration { return r.usage().CPU + usageOf(r.t, r.estate.cluster.Server.Process).CPU }
	before, runs := spent(), r.due
	rounds()
	return float64((spent() - before).Microseconds()) / float64(r.due-runs)
}

// memory gives the first operator's resident memory, and then its heap after a collection, in MB.
func (r *readers) memory() (resident, live float64) {
	operator := r.operators[0]
	resident = megabytes(usageOf(r.t, operator.Process).Resident)
	var heap load.Heap
	testbed.Must(r.t, fetchJSON(r.t, operator.url+"/heap", &heap))
	return resident, megabytes(heap.Live)
}
