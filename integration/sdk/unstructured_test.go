package sdk

import (
	"fmt"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

func TestUnstructuredWritesGiveWhatControllerRuntimesDo(t *testing.T) {
	r := newRig(t)
	r.cluster.Install(t, r.widgets)
	play := func(c client.Client, name string) (outcomes []string) {
		ctx, owner := t.Context(), client.FieldOwner("tester")
		widget := r.widgets.Object(r.namespace, name, nil)
		note := func(err error) {
			var managers []string
			for _, entry := range widget.GetManagedFields() {
				managers = append(managers, entry.Manager+"/"+entry.Subresource)
			}
			outcome := fmt.Sprintf("%v: %v %#v %v %v %v", err, widget.GroupVersionKind(), widget.Object["status"], widget.GetLabels(), widget.GetGeneration(), managers)
			outcomes = append(outcomes, strings.ReplaceAll(outcome, name, "NAME"))
		}
		changed := func(change func(*unstructured.Unstructured)) *unstructured.Unstructured {
			other := widget.DeepCopy()
			change(other)
			return other
		}

		note(c.Create(ctx, changed(func(o *unstructured.Unstructured) { o.SetNamespace("") })))
		note(c.Create(ctx, changed(func(o *unstructured.Unstructured) { o.Object["unknown"] = true }), client.FieldValidation("Strict")))
		note(c.Create(ctx, widget.DeepCopy(), client.DryRunAll))
		note(c.Update(ctx, widget))
		note(c.Create(ctx, widget, owner))
		note(c.Create(ctx, r.widgets.Object(r.namespace, name, nil)))
		stale := widget.DeepCopy()
		widget.SetLabels(map[string]string{"tier": "web"})
		note(c.Update(ctx, widget, owner))
		note(c.Update(ctx, stale))
		note(c.Update(ctx, changed(func(o *unstructured.Unstructured) { o.SetName("") })))
		widget.Object["status"] = specOf("phase", "ready")
		note(c.Status().Update(ctx, widget.DeepCopy(), client.DryRunAll))
		note(c.Status().Update(ctx, widget, owner))
		note(c.Status().Update(ctx, stale))
		note(c.Delete(ctx, widget))
		note(c.Status().Update(ctx, widget))
		return outcomes
	}
	r.must(same(play(r.cluster.Client, "by-the-peer"), play(r.worker().Client(), "by-crdbus")))
}
