package main

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"
)

const classIndex = "spec.gatewayClassName"

func classOf(gateway client.Object) []string {
	return []string{string(gateway.(*gatewayv1.Gateway).Spec.GatewayClassName)}
}

type gatewayReconciler struct{ client.Client }

func (r *gatewayReconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	gateway := &gatewayv1.Gateway{}
	if err := r.Get(ctx, request.NamespacedName, gateway); err != nil || gateway.DeletionTimestamp != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	if ours, err := isOurs(ctx, r, gateway); !ours {
		return reconcile.Result{}, err
	}
	if err := r.writeConfig(ctx, gateway); err != nil {
		return reconcile.Result{}, fmt.Errorf("write the configuration: %w", err)
	}
	before := gateway.DeepCopy()
	setCondition(&gateway.Status.Conditions, gateway, "Accepted", true, "Accepted")
	setCondition(&gateway.Status.Conditions, gateway, "Programmed", true, "Programmed")
	return reconcile.Result{}, updateStatus(ctx, r, before, gateway)
}

// writeConfig keeps the rules of the attached routes in a ConfigMap that the Gateway owns.
func (r *gatewayReconciler) writeConfig(ctx context.Context, gateway *gatewayv1.Gateway) error {
	key := client.ObjectKeyFromObject(gateway)
	var routes gatewayv1.HTTPRouteList
	if err := r.List(ctx, &routes, client.MatchingFields{parentIndex: key.String()}); err != nil {
		return err
	}
	attached := map[string][]gatewayv1.HTTPRouteRule{}
	for _, route := range routes.Items {
		if slices.ContainsFunc(route.Spec.ParentRefs, func(ref gatewayv1.ParentReference) bool {
			return parentKey(&route, ref) == key && admits(gateway, &route, ref)
		}) {
			attached[client.ObjectKeyFromObject(&route).String()] = route.Spec.Rules
		}
	}
	text, err := json.MarshalIndent(attached, "", "  ")
	if err != nil {
		return err
	}

	// The UID keeps the name clear of the user's own ConfigMaps, and of an earlier Gateway's.
	config := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: gateway.Namespace, Name: "gateway-" + string(gateway.UID)}}
	_, err = controllerutil.CreateOrUpdate(ctx, r.Client, config, func() error {
		config.Data = map[string]string{"routes.json": string(text)}
		return controllerutil.SetControllerReference(gateway, config, r.Scheme())
	})
	return err
}

// ofClass may drop the List's error: crdbus notices a failed read, and repeats the mapping.
func (r *gatewayReconciler) ofClass(ctx context.Context, class client.Object) (requests []reconcile.Request) {
	var gateways gatewayv1.GatewayList
	_ = r.List(ctx, &gateways, client.MatchingFields{classIndex: class.GetName()})
	for _, gateway := range gateways.Items {
		requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(&gateway)})
	}
	return requests
}

func (r *gatewayReconciler) ofRoute(_ context.Context, route client.Object) (requests []reconcile.Request) {
	for _, key := range parentKeys(route.(*gatewayv1.HTTPRoute)) {
		requests = append(requests, reconcile.Request{NamespacedName: key})
	}
	return requests
}
