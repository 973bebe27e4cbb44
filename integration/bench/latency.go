package main

import (
	"fmt"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/integration/bench/load"
	"github.com/crdbus/crdbus/integration/testbed"
)

func init() {
	register(row{name: "latency", about: "from sending an edit to the start of its reconcile, at 50 edits a second", run: latency})
}

func latency(b *bench) {
	const objects = 100
	p50, p99 := measure{"edit to reconcile, p50", "ms"}, measure{"edit to reconcile, p99", "ms"}
	crd, edits := b.widgets(objects, kilobyte), b.size(300, 50)
	b.trials(eachEngine(func(t testbed.T, engine load.Engine) {
		operator := b.fleet(t, load.Spec{Engine: engine, Work: load.Read, Concurrency: 1, Group: crd.Spec.Group}).operator()
		operator.await(objects)
		pace := time.NewTicker(time.Second / 50)
		defer pace.Stop()
		for i := range edits {
			<-pace.C
			patch := fmt.Appendf(nil, `{"spec":{"sentAt":%d}}`, time.Now().UnixNano())
			_, err := b.cluster().Objects(crd).Namespace("default").Patch(t.Context(), widgetName(i%objects), types.MergePatchType, patch, metav1.PatchOptions{})
			testbed.Must(t, err)
		}
		delays := operator.await(objects + edits).Delays
		slices.Sort(delays)
		b.record(p50, string(engine), milliseconds(delays[len(delays)/2]))
		b.record(p99, string(engine), milliseconds(delays[(len(delays)-1)*99/100]))
	})...)
	over := func(m measure) float64 {
		return b.medianOf(m, load.Crdbus) - min(b.medianOf(m, load.Typed), b.medianOf(m, load.Unstructured))
	}
	b.target(over(p50) <= 1, "at most 1 ms more than controller-runtime at p50: %.2f", over(p50))
	b.target(over(p99) <= 5, "at most 5 ms more at p99: %.2f", over(p99))
}
