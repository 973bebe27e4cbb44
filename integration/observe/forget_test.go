package observe_test

import (
	"context"
	"slices"
	"strings"
	"testing"

	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

const finalizer = "example.com/clean-up"

// finalizing puts the finalizer on every object but the one named "bare".
func finalizing(c client.Client, kind testbed.CRD) reconcile.Func {
	return func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
		object := kind.Empty()
		if err := c.Get(ctx, request.NamespacedName, object); err != nil || request.Name == "bare" || !controllerutil.AddFinalizer(object, finalizer) {
			return reconcile.Result{}, err
		}
		return reconcile.Result{}, c.Update(ctx, object)
	}
}

func knowsFinalizer(controller testbed.ReportedController) bool {
	return slices.Contains(controller.Finalizers, finalizer)
}

func TestForgetListsWhatIsLeftBehind(t *testing.T) {
	t.Parallel()
	for _, way := range []string{"bus", "kubeconfig", "wiped bus"} {
		t.Run(way, func(t *testing.T) {
			t.Parallel()
			cluster := installed(t)
			p, widgets := testbed.NewPipeline(t, cluster), testbed.NewCRD("Widget")
			env := p.Env()
			if way == "kubeconfig" {
				env = kubeconfigOnly(cluster.Access, p.Namespace)
			}
			cluster.Install(t, widgets)
			cluster.Apply(t, widgets.Object(p.Namespace, "kept", nil), widgets.Object(p.Namespace, "bare", nil))
			p.StartWatcher(t)
			dispatcher := p.StartDispatcher(t)
			worker := runWorker(t, p, func(w *workers.Worker) {
				testbed.Must(t, w.Controller("old").For(widgets.Empty()).Complete(finalizing(w.Client(), widgets)))
			})
			awaitController(t, p, "old", knowsFinalizer)
			mustFail(t, env, []string{"forget", "old"}, "a worker still runs it")

			worker.Stop()
			if way == "wiped bus" {
				dispatcher.Stop()
				p.NATS.Wipe(t)
				p.StartDispatcher(t)
			}
			awaitController(t, p, "old", inState(protocol.ControllerNoWorker))
			out := mustPrint(t, env, []string{"forget", "old"}, finalizer+": 1 object", widgets.Name+"  "+p.Namespace+"/kept")
			if strings.Contains(out, "bare") {
				t.Errorf("an object with no finalizer is listed:\n%s", out)
			}
			testbed.AwaitStatus(t, cluster.Access, p.Namespace, func(report testbed.StatusReport) bool { return len(report.Controllers) == 0 })
			mustFail(t, env, []string{"forget", "old"}, `"old"`)
		})
	}
}

func TestFinalizersSurviveAWipedBus(t *testing.T) {
	t.Parallel()
	cluster := installed(t)
	p, widgets := testbed.NewPipeline(t, cluster), testbed.NewCRD("Widget")
	cluster.Install(t, widgets)
	object := widgets.Object(p.Namespace, "moved", map[string]any{"provider": "acme"})
	cluster.Apply(t, object)
	p.StartWatcher(t)
	dispatcher := p.StartDispatcher(t)
	claim := func(w *workers.Worker, reconciler reconcile.Func) {
		testbed.Must(t, w.Controller("acme").For(widgets.Empty()).Claims("spec.provider", "acme").Complete(reconciler))
	}
	worker := runWorker(t, p, func(w *workers.Worker) { claim(w, finalizing(w.Client(), widgets)) })
	awaitController(t, p, "acme", knowsFinalizer)
	worker.Stop()
	dispatcher.Stop()
	p.NATS.Wipe(t)

	// Only its finalizer now ties the object to its former claimant.
	cluster.Patch(t, object, `{"spec":{"provider":"other"}}`)
	p.StartDispatcher(t)
	keys := make(chan reconcile.Request, 100)
	runWorker(t, p, func(w *workers.Worker) {
		claim(w, func(_ context.Context, request reconcile.Request) (reconcile.Result, error) {
			keys <- request
			return reconcile.Result{}, nil
		})
	})
	receive(t, keys)
}
