package main

import (
	"context"
	"errors"
	"sync"
	"time"

	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	clientfeatures "k8s.io/client-go/features"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
)

func init() {
	register(row{name: "activation", about: "from a CRD's creation to the first reconcile of an object applied as soon as it can be", run: activation})
}

var activationDelay = measure{"CRD created to first reconcile", "ms"}

func activation(b *bench) {
	const (
		ours     = "crdbus"
		defaults = "controller-runtime behind a CRD watch"
		tuned    = "the same with WatchListClient=false"
		floor    = "floor: the object is stored"
	)
	cluster := b.cluster()
	pipeline := testbed.NewPipeline(b, cluster)
	pipeline.SpawnWatcher(b)
	pipeline.SpawnDispatcher(b)

	// side times one new kind. start returns once reconciler would run if the kind came.
	side := func(name string, start func(t testbed.T, crd testbed.CRD, reconciler reconcile.Reconciler)) func(testbed.T) {
		return func(t testbed.T) {
			crd := testbed.NewCRD("Widget")
			reconciled := make(chan time.Time, 1)
			note := sync.OnceFunc(func() { reconciled <- time.Now() })
			start(t, crd, reconcile.Func(func(context.Context, reconcile.Request) (reconcile.Result, error) {
				note()
				return reconcile.Result{}, nil
			}))

			began := time.Now()
			testbed.Must(t, cluster.Client.Create(t.Context(), crd.DeepCopy()))
			applyAtOnce(t, cluster, crd)
			stored := time.Since(began)
			select {
			case at := <-reconciled:
				b.record(activationDelay, name, milliseconds(at.Sub(began)))
			case <-time.After(testbed.Patience):
				t.Fatalf("%s never reconciled", name)
			case <-t.Context().Done():
				t.Fatalf("interrupted")
			}
			if name == ours {
				b.record(activationDelay, floor, milliseconds(stored))
			}
		}
	}

	b.trials(
		side(ours, func(t testbed.T, crd testbed.CRD, reconciler reconcile.Reconciler) {
			w := pipeline.NewWorker(t)
			testbed.Must(t, w.Controller(crd.Name).For(crd.Empty()).Complete(reconciler))
			pipeline.RunWorker(t, w)
			pipeline.WaitController(t, crd.Name, func(c protocol.ControllerStatus) bool { return c.Workers == 1 && c.Kinds[0].State == protocol.Absent })
		}),
		side(defaults, func(t testbed.T, crd testbed.CRD, reconciler reconcile.Reconciler) {
			startBehindCRDWatch(t, cluster, crd, reconciler)
		}),
		side(tuned, func(t testbed.T, crd testbed.CRD, reconciler reconcile.Reconciler) {
			disableWatchList(t)
			startBehindCRDWatch(t, cluster, crd, reconciler)
		}),
	)

	// The baseline often races discovery and then waits ten seconds, so its best trial counts.
	median, best := b.summary(activationDelay, ours).Median, min(b.summary(activationDelay, defaults).Min, b.summary(activationDelay, tuned).Min)
	b.target(median <= best/2, "crdbus's median, %s ms, is at most half of the baselines' best trial, %s ms", figure(median), figure(best))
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

// startBehindCRDWatch does what operators write by hand: it watches CRDs, and adds the controller
// to the running manager when its CRD is established.
func startBehindCRDWatch(t testbed.T, cluster *testbed.Cluster, crd testbed.CRD, reconciler reconcile.Reconciler) {
	mgr, err := manager.New(cluster.Config, manager.Options{
		Scheme: testbed.Scheme, Metrics: metricsserver.Options{BindAddress: "0"}, Controller: config.Controller{SkipNameValidation: new(true)},
	})
	testbed.Must(t, err)
	addController := sync.OnceValue(func() error { return builder.ControllerManagedBy(mgr).For(crd.Empty()).Complete(reconciler) })
	watching := make(chan struct{})
	noteWatching := sync.OnceFunc(func() { close(watching) })
	testbed.Must(t, builder.ControllerManagedBy(mgr).For(&apiextensionsv1.CustomResourceDefinition{}).
		Complete(reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
			noteWatching()
			found := &apiextensionsv1.CustomResourceDefinition{}
			err := mgr.GetClient().Get(ctx, request.NamespacedName, found)
			if err == nil && found.Name == crd.Name && apihelpers.IsCRDConditionTrue(found, apiextensionsv1.Established) {
				err = addController()
			}
			return reconcile.Result{}, client.IgnoreNotFound(err)
		})))

	stopped := make(chan error, 1)
	go func() { stopped <- mgr.Start(t.Context()) }()
	// The CRDs of earlier trials show when the watch is at work.
	select {
	case <-watching:
		t.Cleanup(func() { testbed.Must(t, <-stopped) })
	case err := <-stopped:
		t.Fatalf("the manager stopped: %v", err)
	}
}

// disableWatchList has the effect of KUBE_FEATURE_WatchListClient=false until t ends.
func disableWatchList(t testbed.T) {
	const feature = clientfeatures.WatchListClient
	gates := clientfeatures.FeatureGates().(interface {
		clientfeatures.Gates
		Set(clientfeatures.Feature, bool) error
	})
	before := gates.Enabled(feature)
	testbed.Must(t, gates.Set(feature, false))
	t.Cleanup(func() { testbed.Must(t, gates.Set(feature, before)) })
}
