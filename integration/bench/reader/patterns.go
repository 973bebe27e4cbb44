package main

import (
	"context"
	"fmt"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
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
	}
	return fmt.Errorf("there is no pattern %q", pattern)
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
