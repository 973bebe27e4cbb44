package sdk

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/handler"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

func TestControllersComeAndGoWhileTheWorkerRuns(t *testing.T) {
	r := newRig(t)
	var steady, first, second journal
	w := r.worker()
	r.must(w.Controller("steady").For(r.widgets.Empty()).Complete(&steady))
	r.put(r.widgets, "before")
	r.run(w, "steady")

	release, removed := make(chan struct{}), make(chan error, 1)
	r.must(w.Controller("late").For(r.widgets.Empty()).Lease(steadyLease).Complete(act(func(ctx context.Context, key client.ObjectKey) error {
		first.note("%s", key.Name)
		select {
		case <-release:
		case <-ctx.Done():
		}
		return nil
	})))
	r.await(&first, "before")
	r.mustMention(w.Controller("late").For(r.widgets.Empty()).Complete(&second), "Remove it first")
	go func() { removed <- w.Remove(t.Context(), "late") }()
	testbed.Consistently(t, 300*time.Millisecond, func() error { return same(0, len(removed)) })
	close(release)
	r.must(<-removed)
	r.mustMention(w.Remove(t.Context(), "late"), "has none of that name")

	r.put(r.widgets, "between")
	r.await(&steady, "between")
	r.must(w.Controller("late").For(r.widgets.Empty()).Owns(r.gadgets.Empty()).Complete(&second))
	r.awaitOnly(&second, "before", "between")
	r.must(same([]string{"before"}, first.all()))
}

func TestForgetRetiresAControllerAndNamesItsFinalizers(t *testing.T) {
	r := newRig(t)
	const ours = "example.com/ours"
	w := r.worker()
	r.must(w.Controller("widgets").For(r.widgets.Empty()).
		Complete(onObject(w.Client(), r.widgets, func(ctx context.Context, widget *unstructured.Unstructured) error {
			if controllerutil.AddFinalizer(widget, ours) {
				return w.Client().Update(ctx, widget)
			}
			return errors.New("held for ever")
		})))
	widget := r.widgets.Object(r.namespace, "one", nil)
	widget.SetFinalizers([]string{"example.com/theirs"})
	r.cluster.Apply(t, widget)
	r.run(w)
	r.awaitStatus("widgets", "retrying", func(s protocol.ControllerStatus) bool { return s.Keys.Retrying == 1 })

	_, err := w.Forget(t.Context(), "widgets")
	r.mustMention(err, "still runs it")
	r.must(w.Remove(t.Context(), "widgets"))
	r.awaitStatus("widgets", "remembered", func(s protocol.ControllerStatus) bool { return s.State == protocol.ControllerNoWorker })
	finalizers, err := w.Forget(t.Context(), "widgets")
	r.must(err)
	r.must(same([]string{ours}, finalizers))
	r.mustMention(w.Wake(t.Context(), "widgets", r.key("one")), "no such controller")
	r.awaitField(widget, "metadata.finalizers", "[example.com/theirs "+ours+"]")
}

// Each gadget is edited once, at some stage of the update, and nothing but that edit wakes its widget.
func TestRollingUpdateToABuildThatWatchesMoreLosesNoWakeUp(t *testing.T) {
	r := newRig(t)
	const stages, perStage = 5, 6
	name := func(stage, i int) string { return fmt.Sprintf("w%d-%d", stage, i) }
	var sawWidget, sawGadget journal
	start := func(build string) (stop func()) {
		w := r.worker(func(o *workers.Options) { o.Build = build })
		b := w.Controller("widgets").For(r.widgets.Empty())
		if build == "new" {
			b.Watches(r.gadgets.Empty(), handler.EnqueueRequestsFromMapFunc(toTarget))
		}
		r.must(b.Complete(onObject(w.Client(), r.widgets, func(ctx context.Context, widget *unstructured.Unstructured) error {
			if sawWidget.note("%s=%s", widget.GetName(), field(widget, "spec.edited")); build == "old" {
				return nil
			}
			gadget := r.gadgets.Empty()
			err := w.Client().Get(ctx, client.ObjectKeyFromObject(widget), gadget)
			sawGadget.note("%s=%s", widget.GetName(), field(gadget, "spec.edited"))
			return client.IgnoreNotFound(err)
		})))
		return r.run(w)
	}
	for stage := range stages {
		for i := range perStage {
			r.put(r.widgets, name(stage, i))
			r.put(r.gadgets, name(stage, i), "target", name(stage, i))
		}
	}
	edit := func(stage, replicas int) {
		r.awaitWorkers("widgets", replicas)
		for i := range perStage {
			r.put(r.gadgets, name(stage, i), "target", name(stage, i), "edited", "yes")
		}
		r.put(r.widgets, fmt.Sprint("stage", stage), "edited", "yes")
	}
	awaitReconciled := func(stage int) { r.await(&sawWidget, fmt.Sprint("stage", stage, "=yes")) }

	stopFirst, stopSecond := start("old"), start("old")
	edit(0, 2)
	awaitReconciled(0)
	start("new")
	edit(1, 3)
	stopFirst()
	edit(2, 2)
	start("new")
	edit(3, 3)
	stopSecond()
	edit(4, 2)
	for stage := range stages {
		awaitReconciled(stage)
		for i := range perStage {
			r.await(&sawGadget, name(stage, i)+"=yes")
		}
	}
}

func TestMistakesInADeclarationAreNamed(t *testing.T) {
	r := newIdleRig(t)
	w := r.worker()
	r.run(w)
	type unregistered struct{ corev1.ConfigMap }
	valid := func() *workers.Builder { return w.Controller("c").For(&corev1.ConfigMap{}) }
	for mention, b := range map[string]*workers.Builder{
		"call For exactly once": w.Controller("c"),
		"the name must have":    w.Controller("").For(&corev1.ConfigMap{}),
		"AddToScheme":           valid().Owns(&unregistered{}),
		"need a pointer":        valid().Owns(nil),
		"need a plural":         valid().Requires(workers.Resource("", "widgets")),
		"the handler is nil":    valid().Watches(&corev1.Pod{}, nil),
		"at least one value":    valid().Claims("spec.class"),
		"only by a label":       w.Controller("c").For(&corev1.Secret{}).Claims("data.class", "a"),
		"Backoff":               valid().Backoff(time.Minute, time.Second),
		"Lease":                 valid().Lease(time.Millisecond),
		"Limit":                 valid().Limit(0),
	} {
		r.mustMention(b.Complete(&journal{}), mention)
	}
	r.must(valid().Complete(&journal{}))
}
