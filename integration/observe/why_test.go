package observe_test

import (
	"context"
	"encoding/json"
	"errors"
	"strings"
	"testing"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

func TestWhyExplainsEachStateOfAKey(t *testing.T) {
	t.Parallel()
	cluster := installed(t)
	p := testbed.NewPipeline(t, cluster)
	widgets, required, touched := testbed.NewCRD("Widget"), testbed.NewCRD("Required"), testbed.NewCRD("Touched")
	cluster.Install(t, widgets)
	cluster.Apply(t, widgets.Object(p.Namespace, "a.b", nil))
	p.Start(t)
	runWorker(t, p, func(w *workers.Worker) {
		add := func(name string, do func(context.Context) error, result reconcile.Result) {
			testbed.Must(t, w.Controller(name).For(widgets.Empty()).Backoff(time.Hour, time.Hour).Complete(
				reconcile.Func(func(ctx context.Context, _ reconcile.Request) (reconcile.Result, error) { return result, do(ctx) })))
		}
		add("parks", func(ctx context.Context) error { return w.Client().List(ctx, touched.EmptyList()) }, reconcile.Result{})
		add("fails", func(context.Context) error { return errors.New("quota exceeded") }, reconcile.Result{})
		add("quits", func(context.Context) error { return reconcile.TerminalError(errors.New("bad spec")) }, reconcile.Result{})
		add("waits", func(context.Context) error { return nil }, reconcile.Result{RequeueAfter: time.Hour})
		add("rests", func(context.Context) error { return nil }, reconcile.Result{})
		add("works", func(ctx context.Context) error { <-ctx.Done(); return nil }, reconcile.Result{})
		testbed.Must(t, w.Controller("gated").For(widgets.Empty()).Requires(required.Empty()).Complete(idle))
		testbed.Must(t, w.Controller("early").For(required.Empty()).Complete(idle))
	})
	p.WaitController(t, "parks", func(status protocol.ControllerStatus) bool { return status.Keys.Parked == 1 })

	t.Log(mustPrint(t, p.Env(), []string{"why", "Widget/a.b", "-n", p.Namespace},
		"gated  Held for", "waits for "+required.Name, "remedy: install the CRD "+required.Name,
		"parks  Parked for", "waits for "+touched.Name,
		"fails  Backing off", "attempts: 1", "last error: quota exceeded", "quits  Failed", "bad spec",
		"waits  Timed", "timer: runs again in 5", "rests  Idle", "works  Running: on worker"))
	if tree := mustPrint(t, p.Env(), []string{"status", "parks"}, "held 1"); strings.Contains(tree, "Failing") {
		t.Errorf("a parked key is shown as failing:\n%s", tree)
	}
	mustPrint(t, p.Env(), []string{"status", "quits"}, "failing 1", "bad spec")
	mustPrint(t, []string{"NATS_URL=" + p.NATSURL}, []string{"why", widgets.Name, "a.b", "-n", p.Namespace, "-o", "json"}, `"state": "Gated"`)
	mustPrint(t, p.Env(), []string{"why", "widgets/typo", "-n", p.Namespace}, "the object does not exist")
	mustPrint(t, p.Env(), []string{"why", "required/any"}, "early  Idle", "Absent (NotInstalled)")
	mustPrint(t, p.Env(), []string{"why", "ns/default"}, "namespaces  default", "no controller reconciles it")
	mustFail(t, p.Env(), []string{"why", "wodget/a"}, `no kind "wodget"`)
}

func TestEventsFollowsOneKindFromBeforeItExists(t *testing.T) {
	t.Parallel()
	cluster := installed(t)
	p, widgets := testbed.NewPipeline(t, cluster), testbed.NewCRD("Widget")
	p.Start(t)
	runWorker(t, p, func(w *workers.Worker) {
		testbed.Must(t, w.Controller("widgets").For(widgets.Empty()).Reads(workers.Resource("v1", "namespaces")).Complete(idle))
	})
	awaitController(t, p, "widgets", inState(protocol.ControllerWaiting))
	text := p.Spawn(t, testbed.Crdbus(t), "events", "widget", "--since", "1h", "-n", p.Namespace)
	raw := p.Spawn(t, testbed.Crdbus(t), "events", widgets.Name, "--since", "1h", "-o", "json")
	testbed.Eventually(t, func() error { return contains(text.Log(), "kind  "+widgets.Name+"  v1  Absent (NotInstalled)") })

	cluster.Install(t, widgets)
	p.WaitController(t, "widgets", running)
	object := widgets.Object(p.Namespace, "mine", nil)
	cluster.Apply(t, widgets.Object(cluster.Namespace(t), "elsewhere", nil), object)
	testbed.Must(t, cluster.Client.Delete(t.Context(), object))
	testbed.Eventually(t, func() error {
		return errors.Join(contains(raw.Log(), "elsewhere", `"deleted"`),
			contains(text.Log(), "v1  Established", "added  "+widgets.Name+"  v1  "+p.Namespace+"/mine", "deleted  "+widgets.Name))
	})
	testbed.Must(t, errors.Join(text.Terminate(t.Context()), raw.Terminate(t.Context())))
	if log := text.Log(); strings.Contains(log, "elsewhere") || strings.Contains(log, "namespaces") {
		t.Errorf("other namespaces or kinds got through:\n%s", log)
	}
	for line := range strings.Lines(raw.Log()) {
		if !json.Valid([]byte(line)) {
			t.Errorf("not JSON: %s", line)
		}
	}
}
