package main

import (
	"fmt"
	"time"

	"github.com/crdbus/crdbus/integration/bench/load"
	"github.com/crdbus/crdbus/integration/testbed"
)

func init() {
	register(row{name: "relist", about: "the memory of the process that holds 111 MiB of 900 kB objects, when a 410 makes it list them again", run: relist})
}

func relist(b *bench) {
	before, peak := measure{"resident after the first list", "MB"}, measure{"peak by the end of the second list", "MB"}
	objects := b.size(126, 4)
	crd := b.widgets(objects, 900*kilobyte)
	side := func(engine load.Engine) func(testbed.T) {
		return func(t testbed.T) {
			proxy := testbed.NewAPIProxy(t, b.cluster().Access)
			f := b.fleetOn(t, load.Spec{Engine: engine, Work: load.Read, Concurrency: 1, Group: crd.Spec.Group}, 1, "KUBECONFIG="+proxy.Kubeconfig)
			operator := f.operator()
			holder := operator.Process
			if engine == load.Crdbus {
				holder = f.watcher
			}
			operator.await(objects)
			b.record(before, string(engine), megabytes(usageOf(t, holder).Resident))

			// The watch never delivers this edit of the last object, so its reconcile shows that the list is over.
			release := proxy.HoldWatches(widgetsPath)
			b.cluster().Patch(t, crd.Object("default", widgetName(objects-1), nil), fmt.Sprintf(`{"spec":{"sentAt":%d}}`, time.Now().UnixNano()))
			expired := proxy.ExpireWatches(widgetsPath)
			release()
			if expired == 0 {
				t.Fatalf("no watch was open")
			}
			operator.await(objects + 1)
			most, err := holder.PeakResident()
			testbed.Must(t, err)
			b.record(peak, string(engine), megabytes(most))
		}
	}
	b.trials(side(load.Crdbus), side(load.Typed))
	share := b.medianOf(peak, load.Crdbus) / b.medianOf(peak, load.Typed)
	b.target(share <= 1, "the watcher's peak is at most that of controller-runtime: %.2f times", share)
}
