package pipeline_test

import (
	"context"
	"fmt"
	"io/fs"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

func TestAKindProbedThroughTheMapperWakesTheKeyWhenItComes(t *testing.T) {
	f := newFixture(t)
	gadgets := testbed.NewCRD("Gadget")
	f.cluster.Install(t, f.widgets)
	f.applyWidgets("one")
	f.Start(t)
	var found atomic.Bool
	r := f.run(controller{step: func(_ context.Context, c client.Client, _ *unstructured.Unstructured) (reconcile.Result, error) {
		_, err := c.RESTMapper().RESTMapping(gadgets.GVK().GroupKind())
		found.Store(err == nil)
		return reconcile.Result{}, nil
	}})
	f.waitKeys("widgets", protocol.KeyCounts{Parked: 1})
	f.cluster.Install(t, gadgets)
	r.waitCall("found the kind", func(call) bool { return found.Load() })
}

func TestASecretReadWithoutTheContextStaysOutOfErrors(t *testing.T) {
	const planted = "planted-value"
	f := newFixture(t)
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: f.namespace, Name: "dsn"}, Data: map[string][]byte{"dsn": []byte(planted)}}
	testbed.Must(t, f.cluster.Client.Create(t.Context(), secret))
	f.cluster.Install(t, f.widgets)
	f.applyWidgets("one")
	f.Start(t)
	f.run(controller{step: func(_ context.Context, c client.Client, _ *unstructured.Unstructured) (reconcile.Result, error) {
		read := &corev1.Secret{}
		if err := c.Get(context.TODO(), client.ObjectKeyFromObject(secret), read); err != nil {
			return reconcile.Result{}, err
		}
		return reconcile.Result{}, fmt.Errorf("cannot parse %q", read.Data["dsn"])
	}})
	status := f.WaitController(t, "widgets", func(c protocol.ControllerStatus) bool { return len(c.Failures) > 0 })
	if text := status.Failures[0].Error + f.Log.String(); strings.Contains(text, planted) || f.mentions("cannot parse") == 0 {
		t.Errorf("the error's text: %s", text)
	}
}

func TestNilErrorsInDisguiseCrashNothing(t *testing.T) {
	f := newFixture(t)
	f.cluster.Install(t, f.widgets)
	f.applyWidgets("wrapped", "typed")
	f.Start(t)
	f.run(controller{
		declare: func(b *workers.Builder) { b.Backoff(time.Hour, time.Hour) },
		step: func(_ context.Context, _ client.Client, widget *unstructured.Unstructured) (reconcile.Result, error) {
			if widget.GetName() == "typed" {
				return reconcile.Result{}, (*fs.PathError)(nil)
			}
			return reconcile.Result{}, workers.RetryAfter(nil, time.Minute)
		},
	})
	if failure := f.waitKeys("widgets", protocol.KeyCounts{Retrying: 1}).Failures[0]; failure.Key.Name != "typed" || !strings.Contains(failure.Error, "panic") {
		t.Errorf("got %+v", failure)
	}
}
