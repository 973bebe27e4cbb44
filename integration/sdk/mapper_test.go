package sdk

import (
	"context"
	"errors"
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
)

func TestANamespacedClientListsAndWaitsForTheRightKind(t *testing.T) {
	r := newIdleRig(t)
	r.cluster.Install(t, r.widgets)
	r.Start(t)
	r.must(r.cluster.Client.Create(t.Context(), labelled(&corev1.ConfigMap{ObjectMeta: r.meta("settings")}, "mine", "yes")))
	var seen journal
	w := r.worker()
	c := client.NewNamespacedClient(w.Client(), r.namespace)
	r.must(w.Controller("widgets").For(r.widgets.Empty()).Complete(act(func(ctx context.Context, _ client.ObjectKey) error {
		var settings corev1.ConfigMapList
		widgets, gadgets := r.widgets.EmptyList(), r.gadgets.EmptyList()
		if err := errors.Join(c.List(ctx, &settings, client.HasLabels{"mine"}), c.List(ctx, widgets), c.List(ctx, &corev1.NodeList{})); err != nil {
			return err
		}
		err := c.List(ctx, gadgets)
		seen.note("%d settings, %v, gadgets listed: %t", len(settings.Items), namesIn(widgets), err == nil)
		return err
	})))
	r.run(w, "widgets")
	r.put(r.widgets, "one")
	r.await(&seen, "1 settings, [one], gadgets listed: false")

	status := r.WaitController(t, "widgets", func(s protocol.ControllerStatus) bool { return s.Keys.Parked == 1 })
	var touched []string
	for _, kind := range status.Kinds {
		if kind.Role == protocol.Touched {
			touched = append(touched, kind.Resource)
		}
	}
	r.must(same([]string{"gadgets"}, touched))
	r.cluster.Install(t, r.gadgets)
	r.await(&seen, "1 settings, [one], gadgets listed: true")
}

func TestTheMapperAgreesWithControllerRuntimesAndSparesTheAPIServer(t *testing.T) {
	r := newIdleRig(t)
	r.cluster.Install(t, r.widgets.WithVersion("v2beta1").WithVersion("v2"), r.gadgets.ClusterScoped())
	proxy := testbed.NewAPIProxy(t, r.cluster.Access)
	w := r.As(proxy.Access).NewWorker(t)
	r.must(w.Controller("widgets").For(r.widgets.Empty()).Complete(&journal{}))
	reference, err := client.New(r.cluster.Config, client.Options{})
	r.must(err)

	answers := func(c client.Client) (lines []string) {
		m := c.RESTMapper()
		for _, kind := range []schema.GroupKind{
			{Kind: "ConfigMap"}, {Kind: "ConfigMapList"}, {Kind: "NodeList"}, {Kind: "Endpoints"}, {Group: "apps", Kind: "deployment"},
			{Group: "autoscaling", Kind: "HorizontalPodAutoscaler"}, {Group: r.group, Kind: "Widget"}, {Group: r.group, Kind: "GadgetList"},
		} {
			mapping, err := m.RESTMapping(kind)
			r.must(err)
			lines = append(lines, fmt.Sprint(mapping.GroupVersionKind, mapping.Resource, mapping.Scope.Name()))
		}
		for _, resource := range []schema.GroupVersionResource{{Resource: "pods"}, {Resource: "events"}, {Resource: "deployments"}, {Group: r.group, Resource: "widget"}} {
			kind, err := m.KindFor(resource)
			r.must(err)
			lines = append(lines, kind.String())
		}
		return lines
	}
	want := answers(reference)
	requestsFor := func(rounds int) int {
		before := len(proxy.Requests(""))
		for range rounds {
			r.must(same(want, answers(w.Client())))
		}
		return len(proxy.Requests("")) - before
	}

	const rounds = 20
	if requests := requestsFor(rounds); requests >= rounds {
		t.Errorf("with no watcher, %d rounds of questions took %d requests", rounds, requests)
	}
	r.Start(t)
	r.run(w, "widgets")
	r.eventually(func() error {
		kind, err := w.Kind(t.Context(), r.widgets.Empty())
		return errors.Join(err, same(true, kind.Usable()))
	})
	r.must(same(0, requestsFor(rounds)))
}
