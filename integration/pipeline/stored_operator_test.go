package pipeline_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
)

// These are the kinds in the stored test data. Widgets and Badges were installed; the others were not.
var (
	storedWidgets = testbed.NewCRDIn("stored.example.com", "Widget")
	storedBadges  = testbed.NewCRDIn("stored.example.com", "Badge").ClusterScoped()
	storedGates   = testbed.NewCRDIn("stored.example.com", "Gate")
	storedExtras  = testbed.NewCRDIn("stored.example.com", "Extra")
)

// century keeps the stored timers in the future.
const century = 100 * 365 * 24 * time.Hour

// runStoredOperator runs the operator whose keys are in the stored test data. It logs a line for
// each reconcile that leaves nothing to wait for.
func runStoredOperator(t *testing.T, p *testbed.Pipeline) *testbed.Log {
	w, runs := p.NewWorker(t), &testbed.Log{}
	testbed.Must(t, w.Controller("gated").For(storedWidgets.Empty()).Requires(storedGates.Empty()).Complete(
		reconcile.Func(func(_ context.Context, request reconcile.Request) (reconcile.Result, error) {
			fmt.Fprintln(runs, "gated ran", request.Name)
			return reconcile.Result{}, nil
		})))
	testbed.Must(t, w.Controller("waiting").For(storedWidgets.Empty()).Finalizers("example.com/tidy").Backoff(century, century).Complete(
		reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
			switch request.Name {
			case "failing":
				return reconcile.Result{}, errors.New("out of order")
			case "timed":
				return reconcile.Result{RequeueAfter: century}, nil
			case "parked":
				if err := w.Client().List(ctx, storedExtras.EmptyList(), client.InNamespace(request.Namespace)); err != nil {
					return reconcile.Result{}, err
				}
			}
			fmt.Fprintln(runs, "waiting ran", request.Name)
			return reconcile.Result{}, nil
		})))
	p.RunWorker(t, w)
	return runs
}
