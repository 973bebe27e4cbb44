package main

import (
	"context"
	"sync"

	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	clientfeatures "k8s.io/client-go/features"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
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

	side := func(name string, start startController) func(testbed.T) {
		return func(t testbed.T) {
			stored, reconciled := b.timeLateCRD(t, start)
			b.record(activationDelay, name, milliseconds(reconciled))
			if name == ours {
				b.record(activationDelay, floor, milliseconds(stored))
			}
		}
	}

	b.trials(
		side(ours, startOn(pipeline)),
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
