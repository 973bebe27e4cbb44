package main

import (
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
)

func init() {
	register(row{name: "hook-activation", about: "from a missing child kind's Established to a waiting controller's first hook call", run: hookActivation})
	register(row{name: "hook-parents", about: "from a new CompositeController to 400 parents with 3 ConfigMaps each and a status that counts them", run: hookParents})
	register(row{name: "hook-growth", about: "time to convergence of hook controllers of several shapes, at one size and at ten times that", run: hookGrowth})
}

var (
	firstHookCall = measure{"Established to first hook call", "ms"}
	hookTime      = measure{"time to convergence", "ms"}
	hookCPU       = measure{"CPU of the controller's process, for crdbus with every role and NATS", "ms"}
	hookRequests  = measure{"API requests a parent, start-up and Leases included", "requests"}
	hookCalls     = measure{"hook calls a parent", "calls"}
)

func hookActivation(b *bench) {
	cluster := b.cluster()
	testbed.StartHookRunner(b, cluster.Access, "crdbus-system")
	b.trials(func(t testbed.T) {
		parents, late := testbed.NewCRD("Thing"), testbed.NewCRD("Late")
		cluster.Install(t, parents)
		cluster.Apply(t, parents.Object(metav1.NamespaceDefault, "parent", nil))
		called := newFirstCall()
		load := &hookLoad{hookShape: hookShape{childKind: late.GVK()}, cluster: cluster, kind: parents}
		controller := load.applyController(t, func(w http.ResponseWriter, _ *http.Request) {
			called.note()
			_, _ = w.Write([]byte("{}"))
		})
		cluster.WaitEvent(t, controller, "WaitingForKind", late.Name)

		established := establish(t, cluster, late)
		b.record(firstHookCall, "crdbus", milliseconds(called.await(t).Sub(established)))
	})
	median := b.summary(firstHookCall, "crdbus").Median
	b.target(median <= 100, "the median, %s ms, is at most 100 ms", figure(median))
}

func hookParents(b *bench) {
	const ours, direct, theirs = "crdbus", "the same writes sent directly", "Metacontroller"
	const concurrency = 16 // Metacontroller's best
	cluster, count, workers := b.cluster(), b.size(400, 40), "--workers="+strconv.Itoa(concurrency)
	shape := hookShape{parents: count, children: 3, childKind: configMapKind}
	served := func(side string, start func(testbed.T) testbed.HookRunner) func(testbed.T) {
		return func(t testbed.T) {
			load := newHookLoad(t, cluster, shape)
			runner := start(t)
			var calls atomic.Int64
			before := runner.Metrics(t)
			b.record(hookTime, side, load.time(t, func() {
				load.applyController(t, func(w http.ResponseWriter, r *http.Request) {
					calls.Add(1)
					load.serve(w, r)
				})
			}))
			// The syncs that follow the last status write are part of the cost.
			for seen := int64(-1); seen != calls.Load(); time.Sleep(200 * time.Millisecond) {
				seen = calls.Load()
			}
			after := runner.Metrics(t)
			spent := func(metric string) float64 { return metricTotal(t, after, metric) - metricTotal(t, before, metric) }
			b.record(hookCPU, side, 1000*spent("process_cpu_seconds_total"))
			b.record(hookRequests, side, spent("rest_client_requests_total")/float64(count))
			b.record(hookCalls, side, float64(calls.Load())/float64(count))
		}
	}
	sides := []func(testbed.T){
		served(ours, func(t testbed.T) testbed.HookRunner {
			return testbed.StartHookRunner(t, cluster.Access, cluster.Namespace(t), workers)
		}),
		func(t testbed.T) {
			load := newHookLoad(t, cluster, shape)
			b.record(hookTime, direct, load.time(t, func() { load.writeDirectly(t, concurrency) }))
		},
	}
	withPeer := os.Getenv(testbed.MetacontrollerVariable) != ""
	if withPeer {
		sides = append(sides, served(theirs, func(t testbed.T) testbed.HookRunner {
			return testbed.StartMetacontroller(t, cluster.Access, workers)
		}))
	}
	b.trials(sides...)

	ratio := func(m measure, other string) float64 { return b.summary(m, ours).Median / b.summary(m, other).Median }
	b.target(ratio(hookTime, direct) <= 1.25, "crdbus takes %s times as long as the direct writes; at most 1.25", figure(ratio(hookTime, direct)))
	requests := b.summary(hookRequests, ours).Median
	b.target(requests < 5.1, "%s requests a parent; 5, and under 0.1 for start-up and Leases", figure(requests))
	if withPeer {
		b.target(ratio(hookCPU, theirs) <= 0.7, "crdbus uses %s of Metacontroller's CPU; at most 0.7", figure(ratio(hookCPU, theirs)))
	}
}

func hookGrowth(b *bench) {
	cluster, n := b.cluster(), b.size(10, 1)
	testbed.StartHookRunner(b, cluster.Access, "crdbus-system")
	var sides []func(testbed.T)
	for _, c := range []struct {
		name  string
		size  int
		shape func(size int) hookShape
	}{
		{"one parent's children", 10 * n, func(size int) hookShape { return hookShape{parents: 1, children: size, childKind: configMapKind} }},
		{"parents with 3 Secrets", 2 * n, func(size int) hookShape {
			return hookShape{parents: size, children: 3, childKind: configMapKind.GroupVersion().WithKind("Secret")}
		}},
		{"decorated objects with 3 attachments", 2 * n, func(size int) hookShape {
			return hookShape{parents: size, children: 3, childKind: configMapKind, decorator: true}
		}},
		{"parents with 3 related objects", 2 * n, func(size int) hookShape {
			return hookShape{parents: size, children: 3, childKind: configMapKind, related: true}
		}},
		// Each step sends the hook every child, so this one must grow with the square.
		{"children rolled one by one", n, func(size int) hookShape {
			return hookShape{parents: 1, children: size, childKind: configMapKind, rolling: true}
		}},
	} {
		for _, size := range []int{c.size, 10 * c.size} {
			sides = append(sides, func(t testbed.T) {
				load := newHookLoad(t, cluster, c.shape(size))
				took := load.time(t, func() { load.applyController(t, load.serve) })
				if load.rolling {
					testbed.Must(t, cluster.Client.Get(t.Context(), client.ObjectKeyFromObject(load.parents[0]), load.parents[0]))
					took = load.time(t, func() { cluster.Patch(t, load.parents[0], `{"spec":{"version":"2"}}`) })
				}
				b.record(measure{c.name, "ms"}, strconv.Itoa(size), took)
			})
		}
	}
	b.trials(sides...)
}

// metricTotal adds up the series of one metric.
func metricTotal(t testbed.T, metrics, name string) (total float64) {
	found := false
	for line := range strings.Lines(metrics) {
		if strings.HasPrefix(line, name+" ") || strings.HasPrefix(line, name+"{") {
			value, err := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndex(line, " "):]), 64)
			testbed.Must(t, err)
			total, found = total+value, true
		}
	}
	if !found {
		t.Fatalf("there is no metric %s", name)
	}
	return total
}
