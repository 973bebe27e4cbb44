package sdk

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	authenticationv1 "k8s.io/api/authentication/v1"
	autoscalingv1 "k8s.io/api/autoscaling/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	corev1apply "k8s.io/client-go/applyconfigurations/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
)

func newDeployment(meta metav1.ObjectMeta) *appsv1.Deployment {
	match := map[string]string{"app": meta.Name}
	return &appsv1.Deployment{ObjectMeta: meta, Spec: appsv1.DeploymentSpec{
		Selector: &metav1.LabelSelector{MatchLabels: match},
		Template: corev1.PodTemplateSpec{
			ObjectMeta: metav1.ObjectMeta{Labels: match},
			Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "main", Image: "none"}}},
		},
	}}
}

func TestEveryKindOfWriteIsSeenByTheNextRead(t *testing.T) {
	r := newIdleRig(t)
	r.cluster.Install(t, r.widgets)
	r.behindProxy().DelayWatches("", 100*time.Millisecond)
	r.StartDispatcher(t)
	w := r.worker()
	c, owner := w.Client(), client.FieldOwner("test")
	configured := func(value string) *corev1apply.ConfigMapApplyConfiguration {
		return corev1apply.ConfigMap("settings", r.namespace).WithData(map[string]string{"k": value})
	}
	setting := func(ctx context.Context) string {
		var settings corev1.ConfigMap
		err := c.Get(ctx, r.key("settings"), &settings)
		return settings.Data["k"] + string(apierrors.ReasonForError(err))
	}
	phase := func(ctx context.Context) string {
		widget := r.widgets.Empty()
		return fmt.Sprint(c.Get(ctx, r.key("one"), widget), " ", field(widget, "status.phase"))
	}
	withPhase := func(widget *unstructured.Unstructured, phase string) *unstructured.Unstructured {
		widget.Object["status"] = specOf("phase", phase)
		return widget
	}

	outcome := make(chan error, 1)
	r.must(w.Controller("widgets").For(r.widgets.Empty(), onlyCreates).Reads(&corev1.ConfigMap{}, &appsv1.Deployment{}).Lease(steadyLease).
		Complete(onObject(c, r.widgets, func(ctx context.Context, widget *unstructured.Unstructured) error {
			deployment, scale, token := newDeployment(r.meta("web")), &autoscalingv1.Scale{}, &authenticationv1.TokenRequest{}
			account := &corev1.ServiceAccount{ObjectMeta: r.meta("robot")}
			applied := withPhase(r.widgets.Object(r.namespace, "one", nil), "applied")
			err := errors.Join(
				c.Apply(ctx, configured("a"), owner), same("a", setting(ctx)),
				same(true, apierrors.IsConflict(c.Apply(ctx, configured("b"), client.FieldOwner("rival")))),
				c.Apply(ctx, configured("b"), client.FieldOwner("rival"), client.ForceOwnership), same("b", setting(ctx)),
				c.Apply(ctx, configured("c"), client.FieldOwner("rival"), client.DryRunAll), same("b", setting(ctx)),
				c.Delete(ctx, &corev1.ConfigMap{ObjectMeta: r.meta("settings")}), same("NotFound", setting(ctx)),
				c.Apply(ctx, configured("d"), owner), same("d", setting(ctx)),
				c.DeleteAllOf(ctx, &corev1.ConfigMap{}, client.InNamespace(r.namespace)), same("NotFound", setting(ctx)),

				c.Status().Update(ctx, withPhase(widget, "updated")), same("<nil> updated", phase(ctx)),
				c.Status().Patch(ctx, withPhase(widget.DeepCopy(), "patched"), client.MergeFrom(widget)), same("<nil> patched", phase(ctx)),
				c.Status().Apply(ctx, client.ApplyConfigurationFromUnstructured(applied), owner, client.ForceOwnership), same("<nil> applied", phase(ctx)),

				c.Create(ctx, deployment), c.SubResource("scale").Get(ctx, deployment, scale),
				c.Create(ctx, account), c.SubResource("token").Create(ctx, account, token),
			)
			scale.Spec.Replicas = 3
			err = errors.Join(err, c.SubResource("scale").Update(ctx, deployment, client.WithSubResourceBody(scale)), c.Get(ctx, r.key("web"), deployment))
			select {
			case outcome <- errors.Join(err, same(new(int32(3)), deployment.Spec.Replicas), same(true, token.Status.Token != "")):
			default:
			}
			return nil
		})))
	r.run(w, "widgets")
	r.put(r.widgets, "one")
	r.eventually(func() error { return same(1, len(outcome)) })
	r.must(<-outcome)
}

// behindProxy starts a watcher whose requests a test can slow down.
func (r *rig) behindProxy() *testbed.APIProxy {
	r.t.Helper()
	proxy := testbed.NewAPIProxy(r.t, r.cluster.Access)
	r.As(proxy.Access).StartWatcher(r.t)
	return proxy
}

func TestRecordersWriteEventsThroughBothAPIs(t *testing.T) {
	r := newRig(t)
	w := r.worker()
	core, events := w.EventRecorder("core"), w.Events("example.com/events")
	r.must(w.Controller("widgets").For(r.widgets.Empty()).
		Complete(onObject(w.Client(), r.widgets, func(_ context.Context, widget *unstructured.Unstructured) error {
			core.Eventf(widget, corev1.EventTypeNormal, "Seen", "saw %s", widget.GetName())
			events.Eventf(widget, nil, corev1.EventTypeWarning, "Checked", "Check", "checked %s", widget.GetName())
			return nil
		})))
	r.run(w)
	widget := r.put(r.widgets, "one")
	r.eventually(func() error {
		var list corev1.EventList
		r.must(r.cluster.Client.List(t.Context(), &list, client.MatchingFields{"involvedObject.uid": string(widget.GetUID())}))
		var got []string
		for _, e := range list.Items {
			got = append(got, e.ReportingController+" "+e.Type+" "+e.Message)
		}
		return same([]string{"core Normal saw one", "example.com/events Warning checked one"}, slices.Compact(slices.Sorted(slices.Values(got))))
	})
}
