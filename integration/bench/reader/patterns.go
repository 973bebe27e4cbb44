package main

import (
	"context"
	"errors"
	"fmt"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/bench/load"
)

func (r *reconciler) read(ctx context.Context, pattern load.Pattern, app string) error {
	switch pattern {
	case load.EightDeployments:
		for i := range load.DeploymentsEach {
			if err := r.client.Get(ctx, named(load.PartName(app, i)), &appsv1.Deployment{}); err != nil {
				return err
			}
		}
		return nil
	case load.PodsByLabel:
		return r.listPods(ctx, load.PodsEach, client.MatchingLabels{load.AppLabel: app})
	case load.AllPods:
		return r.listPods(ctx, load.PodsEach*r.Apps)
	case load.OneSecret:
		return r.client.Get(ctx, named(app), &corev1.Secret{})
	case load.PodsByOwner:
		return r.listPods(ctx, load.PodsEach, client.MatchingFields{ownerField: app})
	case load.GatewayMix:
		return r.readAsGateway(ctx, app)
	}
	return fmt.Errorf("there is no pattern %q", pattern)
}

const ownerField = ".metadata.controller"

func ownerName(object client.Object) []string {
	if owner := metav1.GetControllerOf(object); owner != nil {
		return []string{owner.Name}
	}
	return nil
}

// readAsGateway leaves it to the engine to find out that it reads Namespaces and Services.
func (r *reconciler) readAsGateway(ctx context.Context, app string) error {
	var proxies appsv1.DeploymentList
	err := errors.Join(
		r.client.Get(ctx, client.ObjectKey{Name: load.Namespace}, &corev1.Namespace{}),
		r.client.Get(ctx, named(app), &corev1.Secret{}),
		r.miss(ctx, app+"-old-certificate", &corev1.Secret{}),
		r.miss(ctx, app+"-ca", &corev1.ConfigMap{}),
		r.miss(ctx, app+"-canary", &corev1.Service{}),
		r.client.List(ctx, &corev1.ServiceList{}, client.InNamespace(load.Namespace)),
		r.client.List(ctx, &proxies, client.MatchingLabels{load.AppLabel: app, "app.kubernetes.io/component": "web"}),
	)
	if err == nil && len(proxies.Items) != load.DeploymentsEach {
		return fmt.Errorf("the List gave %d Deployments", len(proxies.Items))
	}
	return err
}

func (r *reconciler) miss(ctx context.Context, name string, object client.Object) error {
	err := r.client.Get(ctx, named(name), object)
	if err == nil {
		return fmt.Errorf("%T %s should not exist", object, name)
	}
	return client.IgnoreNotFound(err)
}

func (r *reconciler) listPods(ctx context.Context, want int, opts ...client.ListOption) error {
	var pods corev1.PodList
	if err := r.client.List(ctx, &pods, append(opts, client.InNamespace(load.Namespace))...); err != nil {
		return err
	}
	if len(pods.Items) != want {
		return fmt.Errorf("the List gave %d Pods, not %d", len(pods.Items), want)
	}
	return nil
}
