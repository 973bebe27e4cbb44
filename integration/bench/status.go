package main

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/install"
)

func init() {
	register(row{name: "status", about: "`crdbus status`, from process start to exit, with 200 controllers that each wait for a kind", run: statusRow})
}

func statusRow(b *bench) {
	cluster, controllers := b.cluster(), b.size(200, 20)
	p, widgets := testbed.NewPipeline(b, cluster), testbed.NewCRD("Widget")
	_, err := install.Run(b.Context(), install.Options{Config: cluster.Config, Namespace: p.Namespace})
	testbed.Must(b, err)
	cluster.Install(b, widgets)
	cluster.Apply(b, widgets.Object(p.Namespace, "held", nil))
	p.Start(b)
	worker := p.NewWorker(b)
	for i := range controllers {
		testbed.Must(b, worker.Controller(fmt.Sprint("controller-", i)).For(widgets.Empty()).Requires(testbed.NewCRD("Late").Empty()).Complete(
			reconcile.Func(func(context.Context, reconcile.Request) (reconcile.Result, error) { return reconcile.Result{}, nil })))
	}
	p.RunWorker(b, worker)

	executable := testbed.Crdbus(b)
	status := func(format string) ([]byte, error) {
		return testbed.Command(executable, []string{"KUBECONFIG=" + cluster.Kubeconfig}, "status", "-o", format).Output()
	}
	testbed.Eventually(b, func() error {
		var report testbed.StatusReport
		out, err := status("json")
		if err == nil {
			err = json.Unmarshal(out, &report)
		}
		holding := slices.DeleteFunc(report.Controllers, func(c testbed.ReportedController) bool { return c.Status == nil || c.Held != 1 })
		if err == nil && len(holding) != controllers {
			err = fmt.Errorf("%d of %d controllers show their held key", len(holding), controllers)
		}
		return err
	})

	answer := measure{Name: "time to answer", Unit: "ms"}
	var slowest time.Duration
	b.trials(func(t testbed.T) {
		began := time.Now()
		_, err := status("text")
		took := time.Since(began)
		testbed.Must(t, err)
		b.record(answer, "crdbus", milliseconds(took))
		slowest = max(slowest, took)
	})
	b.target(slowest < time.Second, "every answer with %d controllers takes under a second", controllers)
}
