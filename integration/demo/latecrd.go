package main

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
)

const gatewayCount = 20

var gatewayControllers = []string{"gatewayclasses", "gateways", "httproutes"}

func init() { utilruntime.Must(gatewayv1.Install(testbed.Scheme)) }

// gatewayStory runs the example operator while the Gateway API comes, goes and comes back.
type gatewayStory struct {
	*stage
	crds      map[string]testbed.CRD
	namespace string
	replicas  []actor
}

func lateCRDStory(s *stage) {
	s.scene("Building the example operator")
	operator := testbed.Build(s, "workers/examples/gateway")
	g := &gatewayStory{stage: s, crds: testbed.GatewayAPI(s), namespace: s.cluster.Namespace(s)}
	all := slices.Collect(maps.Values(g.crds))

	s.scene("Starting two copies of a Gateway API operator, with no Gateway API in the cluster")
	g.replicas = []actor{s.spawn("operator 1", operator), s.spawn("operator 2", operator)}
	g.showWaiting(3)

	s.scene("Installing the Gateway API except HTTPRoute, and creating Gateways")
	route := g.crds["HTTPRoute"]
	s.cluster.Install(s, slices.DeleteFunc(slices.Clone(all), func(d testbed.CRD) bool { return d == route })...)
	g.createGateways()
	s.pipeline.WaitController(s, "gateways", func(c protocol.ControllerStatus) bool { return c.Keys.Gated == gatewayCount })
	g.showWaiting(1)

	s.scene("Installing HTTPRoute")
	s.cluster.Apply(s, route.DeepCopy())
	g.awaitGateways("the CRD was accepted")
	g.attachRoute()
	g.showShares()

	s.scene("Deleting the Gateway API")
	s.cluster.Uninstall(s, all...)
	g.showWaiting(3)

	s.scene("Installing it again")
	s.cluster.Install(s, all...)
	g.createGateways()
	g.awaitGateways("the last was created")
	g.attachRoute()
	g.showShares()
}

// showWaiting prints what the dispatcher says once each controller misses that many kinds.
func (g *gatewayStory) showWaiting(kinds int) {
	for _, name := range gatewayControllers {
		status := g.pipeline.WaitController(g, name, func(c protocol.ControllerStatus) bool {
			return c.State == protocol.ControllerWaiting && c.Workers == len(g.replicas) && len(absentKinds(c)) == kinds
		})
		g.say("%-14s %s, %2d objects held, for %s", name, status.State, status.Keys.Gated, strings.Join(absentKinds(status), ", "))
	}
}

func absentKinds(c protocol.ControllerStatus) (names []string) {
	for _, kind := range c.Kinds {
		if kind.Role.Gates() && kind.State == protocol.Absent {
			names = append(names, kind.Kind.Kind)
		}
	}
	slices.Sort(names)
	return names
}

func gatewayName(i int) string { return fmt.Sprintf("edge-%02d", i) }

func exampleClass(name string, controller gatewayv1.GatewayController) *gatewayv1.GatewayClass {
	return &gatewayv1.GatewayClass{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: gatewayv1.GatewayClassSpec{ControllerName: controller}}
}

func exampleGateway(namespace, name, class string) *gatewayv1.Gateway {
	return &gatewayv1.Gateway{
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name},
		Spec: gatewayv1.GatewaySpec{
			GatewayClassName: gatewayv1.ObjectName(class),
			Listeners:        []gatewayv1.Listener{{Name: "http", Port: 80, Protocol: gatewayv1.HTTPProtocolType}},
		},
	}
}

func (g *gatewayStory) createGateways() {
	g.cluster.Apply(g, exampleClass("example", "crdbus.dev/example-gateway"))
	for i := range gatewayCount {
		g.cluster.Apply(g, exampleGateway(g.namespace, gatewayName(i), "example"))
	}
	g.say("created a GatewayClass and %d Gateways", gatewayCount)
}

// awaitGateways times, from now, how long the Gateways take to be programmed.
func (g *gatewayStory) awaitGateways(since string) {
	start := time.Now()
	var first time.Duration
	testbed.Eventually(g, func() error {
		var gateways gatewayv1.GatewayList
		if err := g.cluster.Client.List(g.Context(), &gateways, client.InNamespace(g.namespace)); err != nil {
			return err
		}
		programmed := slices.DeleteFunc(gateways.Items, func(gateway gatewayv1.Gateway) bool {
			return !meta.IsStatusConditionTrue(gateway.Status.Conditions, "Programmed")
		})
		if first == 0 && len(programmed) > 0 {
			first = time.Since(start)
		}
		if len(programmed) != gatewayCount {
			return fmt.Errorf("%d of %d Gateways are programmed", len(programmed), gatewayCount)
		}
		return nil
	})
	g.say("%d ms after %s a Gateway was Programmed, and after %d ms all %d were",
		first.Milliseconds(), since, time.Since(start).Milliseconds(), gatewayCount)

	class := &gatewayv1.GatewayClass{}
	g.awaitObject(client.ObjectKey{Name: "example"}, class, "Accepted", func() bool {
		return meta.IsStatusConditionTrue(class.Status.Conditions, "Accepted")
	})
}

func (g *gatewayStory) attachRoute() {
	g.cluster.Install(g, g.crds["HTTPRoute"])
	gateway := &gatewayv1.Gateway{}
	testbed.Must(g, g.cluster.Client.Get(g.Context(), client.ObjectKey{Namespace: g.namespace, Name: gatewayName(0)}, gateway))
	route := &gatewayv1.HTTPRoute{ObjectMeta: metav1.ObjectMeta{Namespace: g.namespace, Name: "shop"}}
	route.Spec.ParentRefs = []gatewayv1.ParentReference{{Name: gatewayv1.ObjectName(gateway.Name)}}
	g.cluster.Apply(g, route)

	start := time.Now()
	g.awaitObject(client.ObjectKeyFromObject(route), route, "Accepted", func() bool {
		return len(route.Status.Parents) == 1 && meta.IsStatusConditionTrue(route.Status.Parents[0].Conditions, "Accepted")
	})
	config := &corev1.ConfigMap{}
	g.awaitObject(client.ObjectKey{Namespace: g.namespace, Name: "gateway-" + string(gateway.UID)}, config, "up to date", func() bool {
		return metav1.IsControlledBy(config, gateway) && strings.Contains(config.Data["routes.json"], route.Name)
	})
	g.say("%d ms after an HTTPRoute was created it was Accepted, and in its Gateway's ConfigMap", time.Since(start).Milliseconds())
}

func (g *gatewayStory) awaitObject(key client.ObjectKey, object client.Object, state string, reached func() bool) {
	testbed.Eventually(g, func() error {
		if err := g.cluster.Client.Get(g.Context(), key, object); err != nil || reached() {
			return err
		}
		return fmt.Errorf("%T %s is not %s", object, key, state)
	})
}

func (g *gatewayStory) showShares() {
	for _, replica := range g.replicas {
		g.checkAlive(replica)
		updates := strings.Count(replica.Log(), "status updated")
		if updates == 0 {
			g.Fatalf("%s has had no work", replica.name)
		}
		g.say("%s (process %d) has set the status of %d objects so far", replica.name, replica.PID(), updates)
	}
}
