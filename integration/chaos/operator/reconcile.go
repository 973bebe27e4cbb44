package main

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/chaos/history"
	"github.com/crdbus/crdbus/workers"
)

const finalizer = history.Group + "/children"

func observe(ctx context.Context, r *run) (reconcile.Result, error) {
	object, err := r.get(ctx, history.KindWidget)
	if err == nil && *workload != "all" {
		// A benchmark's keys take a while, so that some are in flight when a worker dies.
		widget, _ := history.WidgetOf(object)
		time.Sleep(time.Duration(widget.Spec.WorkMillis) * time.Millisecond)
	}
	return reconcile.Result{}, client.IgnoreNotFound(err)
}

func reading(kind string) func(context.Context, *run) (reconcile.Result, error) {
	return func(ctx context.Context, r *run) (reconcile.Result, error) {
		_, err := r.get(ctx, kind)
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
}

// doChore writes all the time, so whenever its lease is not in force it is only waiting to write.
func doChore(ctx context.Context, r *run) (reconcile.Result, error) {
	object, err := r.get(ctx, history.KindChore)
	if err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	millis, _, _ := unstructured.NestedInt64(object.Object, "spec", "workMillis")
	for end := time.Now().Add(time.Duration(millis) * time.Millisecond); time.Now().Before(end) && ctx.Err() == nil; {
		r.awaitLease(ctx)
		time.Sleep(200 * time.Millisecond)
	}
	return reconcile.Result{RequeueAfter: 100 * time.Millisecond}, ctx.Err()
}

func ring(context.Context, *run) (reconcile.Result, error) {
	return reconcile.Result{RequeueAfter: time.Second}, nil
}

func reconcileGadget(ctx context.Context, r *run) (reconcile.Result, error) {
	gadget, err := r.get(ctx, history.KindGadget)
	if err == nil && history.Text(gadget, "status", "value") != history.Text(gadget, "spec", "value") {
		err = r.setStatus(ctx, gadget, history.Status{Value: history.Text(gadget, "spec", "value")})
	}
	return reconcile.Result{}, client.IgnoreNotFound(err)
}

func reconcileWidget(ctx context.Context, r *run) (reconcile.Result, error) {
	object, err := r.get(ctx, history.KindWidget)
	if err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	r.probe(ctx)
	switch r.id.Key {
	case history.FailingKey:
		return reconcile.Result{}, r.failWithSecret(ctx)
	case history.HangingKey:
		for ctx.Err() == nil {
			r.work(ctx, 300*time.Millisecond)
		}
		r.work(ctx, 300*time.Millisecond)
		return reconcile.Result{}, ctx.Err()
	}
	return reconcile.Result{}, r.keepWidget(ctx, object)
}

func (r *run) keepWidget(ctx context.Context, object *unstructured.Unstructured) error {
	widget, err := history.WidgetOf(object)
	if err != nil {
		return err
	}
	update := func(ctx context.Context) error { return r.client.Update(ctx, object) }
	if widget.Deleting {
		if _, err := r.trimChildren(ctx, object, 0); err != nil || !controllerutil.RemoveFinalizer(object, finalizer) {
			return err
		}
		return r.write(ctx, object, update)
	}
	if controllerutil.AddFinalizer(object, finalizer) {
		if err := r.write(ctx, object, update); err != nil {
			return err
		}
	}

	want := history.Status{Value: widget.Spec.Value}
	if widget.Spec.UsesSecret {
		secret, err := r.secret(ctx)
		if err != nil {
			return err
		}
		want.SecretValue = string(secret.Data["value"])
	}
	if widget.Status.Value != want.Value {
		r.work(ctx, time.Duration(widget.Spec.WorkMillis)*time.Millisecond)
	}
	if err := r.keepChild(ctx, object, want.Value); err != nil {
		return err
	}
	if widget.Spec.HasGadget {
		// The error is swallowed, as operators do with an optional kind.
		if err := r.keepGadget(ctx, object, want.Value); err != nil && !meta.IsNoMatchError(err) {
			return err
		}
	}
	if widget.Status == want {
		return nil
	}
	return r.setStatus(ctx, object, want)
}

// setStatus reads the object back, to put a run's own writes to the test.
func (r *run) setStatus(ctx context.Context, object *unstructured.Unstructured, status history.Status) error {
	patch, err := json.Marshal(map[string]history.Status{"status": status})
	if err != nil {
		return err
	}
	err = r.write(ctx, object, func(ctx context.Context) error {
		return r.client.Status().Patch(ctx, object, client.RawPatch(types.MergePatchType, patch))
	})
	// Half the runs leave the wait for the watcher to the flush.
	if err == nil && rand.N(2) == 0 {
		_, err = r.get(ctx, object.GetKind())
	}
	return err
}

// keepChild uses a generated name, so that a stale list makes a second child.
func (r *run) keepChild(ctx context.Context, owner *unstructured.Unstructured, value string) error {
	children, err := r.trimChildren(ctx, owner, 1)
	switch {
	case err != nil:
		return err
	case len(children) == 0:
		child := &unstructured.Unstructured{Object: map[string]any{"data": map[string]any{"value": value, "creator": r.id.ID}}}
		child.SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind(history.KindChild))
		child.SetGenerateName(owner.GetName() + "-")
		adopt(child, owner)
		return r.write(ctx, child, func(ctx context.Context) error { return r.client.Create(ctx, child) })
	case history.Describe(&children[0]).Value == value:
		return nil
	}
	patch := client.RawPatch(types.MergePatchType, fmt.Appendf(nil, `{"data":{"value":%q}}`, value))
	return r.write(ctx, &children[0], func(ctx context.Context) error { return r.client.Patch(ctx, &children[0], patch) })
}

// trimChildren deletes all but the first keep children, and returns those.
func (r *run) trimChildren(ctx context.Context, owner *unstructured.Unstructured, keep int) ([]unstructured.Unstructured, error) {
	list := &unstructured.UnstructuredList{}
	list.SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind(history.KindChild + "List"))
	r.calledAt = history.Now()
	if err := r.client.List(ctx, list, client.InNamespace(history.Namespace), workers.ControlledBy(owner.GetUID())); err != nil {
		return nil, err
	}
	var listed []history.Object
	for i := range list.Items {
		listed = append(listed, history.Describe(&list.Items[i]))
	}
	r.record(history.Read, listed...)
	r.probe(ctx)
	for i := keep; i < len(list.Items); i++ {
		r.calledAt = history.Now()
		if err := r.client.Delete(ctx, &list.Items[i]); client.IgnoreNotFound(err) != nil {
			return nil, err
		}
	}
	return list.Items[:min(keep, len(list.Items))], nil
}

func (r *run) keepGadget(ctx context.Context, owner *unstructured.Unstructured, value string) error {
	gadget, err := r.get(ctx, history.KindGadget)
	if client.IgnoreNotFound(err) != nil || (err == nil && metav1.IsControlledBy(gadget, owner) && history.Describe(gadget).Value == value) {
		return err
	}
	gadget = empty(history.KindGadget)
	gadget.SetName(owner.GetName())
	gadget.Object["spec"] = map[string]any{"value": value}
	adopt(gadget, owner)
	return r.write(ctx, gadget, func(ctx context.Context) error {
		return r.client.Apply(ctx, client.ApplyConfigurationFromUnstructured(gadget), client.FieldOwner(history.Widgets), client.ForceOwnership)
	})
}

func adopt(child, owner *unstructured.Unstructured) {
	child.SetNamespace(owner.GetNamespace())
	child.SetOwnerReferences([]metav1.OwnerReference{*metav1.NewControllerRef(owner, owner.GroupVersionKind())})
}

func (r *run) secret(ctx context.Context) (*corev1.Secret, error) {
	secret := &corev1.Secret{}
	return secret, r.client.Get(ctx, client.ObjectKey{Namespace: history.Namespace, Name: history.SecretName}, secret)
}

func (r *run) failWithSecret(ctx context.Context) error {
	secret, err := r.secret(ctx)
	if err != nil {
		return err
	}
	err = fmt.Errorf("the password %s was refused", secret.Data[history.SecretKey])
	if rand.N(8) == 0 {
		panic(err)
	}
	return err
}

func (o *operator) widgetsUsingSecret(ctx context.Context, _ client.Object) (requests []reconcile.Request) {
	list := &unstructured.UnstructuredList{}
	list.SetGroupVersionKind(empty(history.KindWidget + "List").GroupVersionKind())
	// A map function cannot return an error. The worker sees it, and runs the function again.
	_ = o.client.List(ctx, list)
	for i := range list.Items {
		if widget, _ := history.WidgetOf(&list.Items[i]); widget.Spec.UsesSecret {
			requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(&list.Items[i])})
		}
	}
	return requests
}
