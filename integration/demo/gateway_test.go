package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/testbed"
)

func TestGatewayOperatorTouchesOnlyWhatIsItsOwn(t *testing.T) {
	const ours, theirs = "crdbus.dev/example-gateway", "example.com/other"
	cluster := testbed.NewCluster(t, devcluster.Options{})
	crds := testbed.GatewayAPI(t)
	cluster.Install(t, crds["GatewayClass"], crds["Gateway"], crds["HTTPRoute"])
	pipeline := testbed.NewPipeline(t, cluster)
	pipeline.Start(t)
	pipeline.Spawn(t, testbed.Build(t, "workers/examples/gateway"))

	infra := cluster.Namespace(t)
	route := &gatewayv1.HTTPRoute{ObjectMeta: metav1.ObjectMeta{Namespace: cluster.Namespace(t), Name: "shop"}}
	gateways := map[string]*gatewayv1.Gateway{}
	for _, name := range []string{"theirs", "ours"} {
		gateways[name] = exampleGateway(infra, name, name)
		cluster.Apply(t, gateways[name])
		route.Spec.ParentRefs = append(route.Spec.ParentRefs, gatewayv1.ParentReference{
			Namespace: new(gatewayv1.Namespace(infra)), Name: gatewayv1.ObjectName(name),
		})
	}
	cluster.Apply(t, route)
	route.Status.Parents = []gatewayv1.RouteParentStatus{{
		ParentRef: route.Spec.ParentRefs[0], ControllerName: theirs,
		Conditions: []metav1.Condition{{Type: "Accepted", Status: metav1.ConditionTrue, Reason: "Theirs", LastTransitionTime: metav1.Now()}},
	}}
	testbed.Must(t, cluster.Client.Status().Update(t.Context(), route))

	waitFor := func(attached bool, reasons ...string) {
		t.Helper()
		testbed.Eventually(t, func() error {
			var configs corev1.ConfigMapList
			testbed.Must(t, errors.Join(
				cluster.Client.Get(t.Context(), client.ObjectKeyFromObject(route), route),
				cluster.Client.List(t.Context(), &configs, client.InNamespace(infra))))
			var got []string
			for _, parent := range route.Status.Parents {
				got = append(got, parent.Conditions[0].Reason)
			}
			if !slices.Equal(got, reasons) {
				return fmt.Errorf("the route's parents say %v", got)
			}
			if len(configs.Items) != 1 || !metav1.IsControlledBy(&configs.Items[0], gateways["ours"]) ||
				strings.Contains(configs.Items[0].Data["routes.json"], route.Name) != attached {
				return fmt.Errorf("the ConfigMaps are %v", configs.Items)
			}
			return nil
		})
	}

	// The classes come last, so it is their events that must wake the Gateways and the route.
	cluster.Apply(t, exampleClass("theirs", theirs), exampleClass("ours", ours))
	waitFor(false, "Theirs", "NotAllowedByListeners")

	cluster.Patch(t, gateways["ours"], `{"spec":{"listeners":[{"name":"http","port":80,"protocol":"HTTP","allowedRoutes":{"namespaces":{"from":"All"}}}]}}`)
	waitFor(true, "Theirs", "Accepted")

	testbed.Must(t, cluster.Client.DeleteAllOf(t.Context(), &corev1.ConfigMap{}, client.InNamespace(infra)))
	waitFor(true, "Theirs", "Accepted")

	cluster.Patch(t, route, `{"spec":{"parentRefs":[{"namespace":"`+infra+`","name":"theirs"}]}}`)
	waitFor(false, "Theirs")
}
