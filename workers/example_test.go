package workers_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"sync"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/config"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/manager/signals"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/workers"
)

// The examples without an output need the KUBECONFIG and NATS_URL that "make dev" prints. The
// integration tests run each of them on a cluster.

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

var printKey = reconcile.Func(func(_ context.Context, request reconcile.Request) (reconcile.Result, error) {
	fmt.Println(request)
	return reconcile.Result{}, nil
})

// A complete operator. Run as many replicas as you like.
func Example() {
	w, err := workers.New(workers.Options{})
	check(err)
	c := w.Client()
	check(w.Controller("replica-logger").
		For(&appsv1.Deployment{}, predicate.GenerationChangedPredicate{}).
		Concurrency(8).
		Complete(reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
			var deployment appsv1.Deployment
			if err := c.Get(ctx, request.NamespacedName, &deployment); err != nil {
				return reconcile.Result{}, client.IgnoreNotFound(err)
			}
			fmt.Println(request, "wants", *deployment.Spec.Replicas)
			return reconcile.Result{}, nil
		})))
	check(w.Run(signals.SetupSignalHandler()))
}

// One of several installs of an operator, each with its own queue.
func ExampleOptions() {
	w, err := workers.New(workers.Options{
		Instance:   "team-a",
		Namespaces: []string{"shop", "blog"},
		Selectors:  []workers.Selector{{Object: &corev1.ConfigMap{}, Labels: labels.SelectorFromSet(labels.Set{"team": "a"})}},
	})
	check(err)
	check(w.Controller("settings").For(&corev1.ConfigMap{}).Complete(printKey))
	check(w.Run(signals.SetupSignalHandler()))
}

// Controllers that fill one in-memory store all run on the same replica.
func ExampleOptions_singleton() {
	w, err := workers.New(workers.Options{Singleton: "proxy-config"})
	check(err)
	check(w.Controller("ingresses").For(&networkingv1.Ingress{}).Complete(printKey))
	check(w.Controller("services").For(&corev1.Service{}).Complete(printKey))
	check(w.Run(signals.SetupSignalHandler()))
}

// The manager keeps its webhooks, probes and metrics, and runs the worker on every replica.
func ExampleWorker_Start() {
	mgr, err := manager.New(config.GetConfigOrDie(), manager.Options{Metrics: metricsserver.Options{BindAddress: os.Getenv("METRICS_ADDRESS")}})
	check(err)
	w, err := workers.New(workers.Options{Config: mgr.GetConfig(), Scheme: mgr.GetScheme()})
	check(err)
	check(w.Controller("services").For(&corev1.Service{}).Complete(printKey))
	check(mgr.Add(w))
	check(mgr.Start(signals.SetupSignalHandler()))
}

// A change to a ServiceAccount wakes the Deployments that run as it.
func ExampleWorker_IndexField() {
	w, err := workers.New(workers.Options{})
	check(err)
	check(w.IndexField(&appsv1.Deployment{}, "account", func(object client.Object) []string {
		return []string{object.(*appsv1.Deployment).Spec.Template.Spec.ServiceAccountName}
	}))
	runningAs := func(ctx context.Context, account client.Object) (requests []reconcile.Request) {
		var list appsv1.DeploymentList
		if w.Client().List(ctx, &list, client.InNamespace(account.GetNamespace()), client.MatchingFields{"account": account.GetName()}) != nil {
			return nil // the worker has seen the failure, and will call again
		}
		for i := range list.Items {
			requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(&list.Items[i])})
		}
		return requests
	}
	check(w.Controller("deployments").
		For(&appsv1.Deployment{}).
		Watches(&corev1.ServiceAccount{}, handler.EnqueueRequestsFromMapFunc(runningAs)).
		Complete(printKey))
	check(w.Run(signals.SetupSignalHandler()))
}

func ExampleWorker_Events() {
	w, err := workers.New(workers.Options{})
	check(err)
	events := w.Events("example.com/services")
	check(w.Controller("services").For(&corev1.Service{}).Complete(reconcile.AsReconciler(w.Client(), announcer(func(service *corev1.Service) {
		events.Eventf(service, nil, corev1.EventTypeNormal, "Checked", "Check", "it has %d ports", len(service.Spec.Ports))
	}))))
	check(w.Run(signals.SetupSignalHandler()))
}

type announcer func(*corev1.Service)

func (announce announcer) Reconcile(_ context.Context, service *corev1.Service) (reconcile.Result, error) {
	announce(service)
	return reconcile.Result{}, nil
}

// Something outside the cluster, here a clock, wakes a key.
func ExampleWorker_Wake() {
	ctx := signals.SetupSignalHandler()
	w, err := workers.New(workers.Options{})
	check(err)
	check(w.Controller("services").For(&corev1.Service{}).Complete(printKey))
	go func() {
		for range time.Tick(time.Second) {
			if err := w.Wake(ctx, "services", client.ObjectKey{Namespace: "default", Name: "kubernetes"}); err != nil {
				log.Print(err)
			}
		}
	}()
	check(w.Run(ctx))
}

// A controller is added to a running worker, removed, and retired.
func ExampleWorker_Remove() {
	ctx := signals.SetupSignalHandler()
	w, err := workers.New(workers.Options{})
	check(err)
	go func() { check(w.Run(ctx)) }()

	ran := make(chan struct{})
	noteRun := sync.OnceFunc(func() { close(ran) })
	check(w.Controller("jobs").For(workers.Resource("batch/v1", "jobs")).
		Complete(reconcile.Func(func(context.Context, reconcile.Request) (reconcile.Result, error) {
			noteRun()
			return reconcile.Result{}, nil
		})))
	<-ran
	check(w.Remove(ctx, "jobs"))
	finalizers, err := w.Forget(ctx, "jobs")
	check(err)
	fmt.Println("objects may still carry", finalizers)
}

// A reconcile that touches a missing kind runs again when the kind arrives.
func ExampleWorker_Client() {
	w, err := workers.New(workers.Options{})
	check(err)
	monitor := &unstructured.Unstructured{}
	monitor.SetAPIVersion("monitoring.coreos.com/v1")
	monitor.SetKind("ServiceMonitor")
	check(w.Controller("services").For(&corev1.Service{}).Owns(monitor).
		Complete(reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
			err := w.Client().Get(ctx, request.NamespacedName, monitor.DeepCopy())
			if meta.IsNoMatchError(err) {
				fmt.Println(request, "does without monitoring for now")
				return reconcile.Result{}, nil
			}
			return reconcile.Result{}, client.IgnoreNotFound(err)
		})))
	check(w.Run(signals.SetupSignalHandler()))
}

func ExampleWorker_Kind() {
	ctx := signals.SetupSignalHandler()
	w, err := workers.New(workers.Options{})
	check(err)
	go func() { check(w.Run(ctx)) }()
	for ctx.Err() == nil {
		changed := w.KindsChanged()
		kind, err := w.Kind(ctx, workers.Resource("gateway.networking.k8s.io/v1", "httproutes"))
		check(err)
		fmt.Println(kind.Resource, "is", kind.State)
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

// This controller gets only the Ingresses of its class, and none until HTTPRoutes exist.
func ExampleBuilder_Claims() {
	w, err := workers.New(workers.Options{})
	check(err)
	check(w.Controller("acme-ingresses").
		For(&networkingv1.Ingress{}).
		Claims("spec.ingressClassName", "acme").
		Finalizers("acme.example.com/load-balancer").
		Requires(workers.Resource("gateway.networking.k8s.io/v1", "httproutes")).
		Complete(printKey))
	check(w.Run(signals.SetupSignalHandler()))
}

// A controller that calls a slow service, which allows ten callers at once.
func ExampleBuilder_Limit() {
	w, err := workers.New(workers.Options{})
	check(err)
	check(w.Controller("load-balancers").
		For(&corev1.Service{}).
		Concurrency(4).
		Limit(10).
		Timeout(5*time.Minute).
		Lease(15*time.Second).
		Backoff(time.Second, 10*time.Minute).
		ResyncEvery(time.Hour).
		Complete(printKey))
	check(w.Run(signals.SetupSignalHandler()))
}

// Each Deployment is woken by the ConfigMap of its own name, and lists its ReplicaSets by owner.
func ExampleWakeOn() {
	w, err := workers.New(workers.Options{})
	check(err)
	c := w.Client()
	check(w.Controller("deployments").For(&appsv1.Deployment{}).Reads(&appsv1.ReplicaSet{}).
		Complete(reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
			var deployment appsv1.Deployment
			if err := c.Get(ctx, request.NamespacedName, &deployment); err != nil {
				return reconcile.Result{}, client.IgnoreNotFound(err)
			}
			if err := workers.WakeOn(ctx, &corev1.ConfigMap{}, workers.Match{Namespace: request.Namespace, Names: []string{request.Name}}); err != nil {
				return reconcile.Result{}, err
			}
			var sets appsv1.ReplicaSetList
			err := c.List(ctx, &sets, workers.ControlledBy(deployment.UID))
			fmt.Println(request, "has", len(sets.Items), "ReplicaSets")
			return reconcile.Result{}, err
		})))
	check(w.Run(signals.SetupSignalHandler()))
}

func ExampleRetryAfter() {
	throttled := errors.New("429 Too Many Requests")
	// Returned by a reconciler, this is a failure that is retried in 30 s whatever the back-off.
	err := workers.RetryAfter(throttled, 30*time.Second)
	fmt.Println(err, errors.Is(err, throttled))
	// Output: 429 Too Many Requests true
}
