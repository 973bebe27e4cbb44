// Gateway is an example operator for the Gateway API. It accepts the GatewayClasses that name it,
// keeps a ConfigMap of attached HTTPRoutes for each of their Gateways, and sets the status of all
// three kinds. It serves no traffic: the ConfigMap stands for a proxy's configuration.
//
// Start it before or after the Gateway API is installed, in as many copies as you like. It finds
// the cluster through KUBECONFIG and the bus through NATS_URL.
package main

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/crdbus/crdbus/workers"
)

// controllerName is what a GatewayClass puts in spec.controllerName to choose this operator.
const controllerName = "crdbus.dev/example-gateway"

func main() {
	if err := run(); err != nil {
		slog.Error("the operator cannot run", "error", err)
		os.Exit(1)
	}
}

func run() error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	scheme := runtime.NewScheme()
	if err := errors.Join(corev1.AddToScheme(scheme), gatewayv1.Install(scheme)); err != nil {
		return err
	}
	w, err := workers.New(workers.Options{Scheme: scheme})
	if err != nil {
		return err
	}
	class, gateway, route := &gatewayv1.GatewayClass{}, &gatewayv1.Gateway{}, &gatewayv1.HTTPRoute{}
	gateways, routes := &gatewayReconciler{w.Client()}, &routeReconciler{w.Client()}

	err = errors.Join(
		w.IndexField(gateway, classIndex, classOf),
		w.IndexField(route, parentIndex, parentsOf),

		w.Controller("gatewayclasses").
			For(class).
			Claims("spec.controllerName", controllerName).
			Requires(gateway, route).
			Complete(&classReconciler{w.Client()}),

		w.Controller("gateways").
			For(gateway).
			Requires(class, route).
			Owns(&corev1.ConfigMap{}).
			Watches(class, handler.EnqueueRequestsFromMapFunc(gateways.ofClass)).
			Watches(route, handler.EnqueueRequestsFromMapFunc(gateways.ofRoute)).
			Concurrency(2).
			Complete(gateways),

		w.Controller("httproutes").
			For(route).
			Requires(class, gateway).
			Watches(gateway, handler.EnqueueRequestsFromMapFunc(routes.ofGateway)).
			Watches(class, handler.EnqueueRequestsFromMapFunc(routes.ofClass)).
			Concurrency(2).
			Complete(routes),
	)
	if err != nil {
		return err
	}
	return w.Run(ctx)
}
