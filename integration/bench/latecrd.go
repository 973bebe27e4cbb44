package main

import (
	"context"
	"errors"
	"time"

	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
)

// startController returns once reconciler would run if the kind came.
type startController func(t testbed.T, crd testbed.CRD, reconciler reconcile.Reconciler)

// startOn runs the controller in a new worker of a pipeline.
func startOn(pipeline *testbed.Pipeline) startController {
	return func(t testbed.T, crd testbed.CRD, reconciler reconcile.Reconciler) {
		w := pipeline.NewWorker(t)
		testbed.Must(t, w.Controller(crd.Name).For(crd.Empty()).Complete(reconciler))
		pipeline.RunWorker(t, w)
		pipeline.WaitController(t, crd.Name, func(c protocol.ControllerStatus) bool { return c.Workers == 1 && c.Kinds[0].State == protocol.Absent })
	}
}

// timeLateCRD starts a controller, and then creates its CRD and one object. Both times run from
// the CRD's creation.
func (b *bench) timeLateCRD(t testbed.T, start startController) (stored, reconciled time.Duration) {
	crd, first := testbed.NewCRD("Widget"), newFirstCall()
	start(t, crd, reconcile.Func(func(context.Context, reconcile.Request) (reconcile.Result, error) {
		first.note()
		return reconcile.Result{}, nil
	}))
	began := time.Now()
	testbed.Must(t, b.cluster().Client.Create(t.Context(), crd.DeepCopy()))
	applyAtOnce(t, b.cluster(), crd)
	stored = time.Since(began)
	return stored, first.await(t).Sub(began)
}

// applyAtOnce uses server-side apply, because a create stalls for two seconds on a new kind.
func applyAtOnce(t testbed.T, cluster *testbed.Cluster, crd testbed.CRD) {
	object := crd.Object(metav1.NamespaceDefault, "first", nil)
	var refusal error
	err := wait.PollUntilContextTimeout(t.Context(), 2*time.Millisecond, testbed.Patience, true, func(ctx context.Context) (bool, error) {
		_, refusal = cluster.Objects(crd).Namespace(object.GetNamespace()).Apply(ctx, object.GetName(), object, metav1.ApplyOptions{FieldManager: "bench"})
		return refusal == nil, nil
	})
	testbed.Must(t, errors.Join(err, refusal))
}

// establish creates a CRD, and returns when a watch of its own saw it established.
func establish(t testbed.T, cluster *testbed.Cluster, crd testbed.CRD) time.Time {
	definitions, err := cluster.Client.Watch(t.Context(), &apiextensionsv1.CustomResourceDefinitionList{}, client.MatchingFields{"metadata.name": crd.Name})
	testbed.Must(t, err)
	testbed.Must(t, cluster.Client.Create(t.Context(), crd.DeepCopy()))
	return watchUntil(t, definitions, func(seen *apiextensionsv1.CustomResourceDefinition) bool {
		return apihelpers.IsCRDConditionTrue(seen, apiextensionsv1.Established)
	})
}

// watchUntil returns the time at which done first holds.
func watchUntil[Object client.Object](t testbed.T, events watch.Interface, done func(Object) bool) time.Time {
	defer events.Stop()
	defer time.AfterFunc(5*testbed.Patience, events.Stop).Stop()
	for event := range events.ResultChan() {
		if object, ok := event.Object.(Object); ok && done(object) {
			return time.Now()
		}
	}
	t.Fatalf("the watch ended before what it waited for")
	return time.Time{}
}

// firstCall holds the time at which a reconciler or a hook was first called.
type firstCall chan time.Time

func newFirstCall() firstCall { return make(firstCall, 1) }

func (c firstCall) note() {
	select {
	case c <- time.Now():
	default:
	}
}

func (c firstCall) await(t testbed.T) (at time.Time) {
	select {
	case at = <-c:
	case <-time.After(testbed.Patience):
		t.Fatalf("the controller was never called")
	case <-t.Context().Done():
		t.Fatalf("interrupted")
	}
	return at
}
