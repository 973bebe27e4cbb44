// Package adoption is two service operators, storage and messaging, that share one kind. An
// Adoption asks the operator of its target's group to start managing something that already exists.
//
// Each operator claims the Adoptions of its own group and never sees the others. Neither needs the
// Adoption CRD for the rest of its work.
//
//	go run ./workers/examples/adoption/cmd storage &
//	go run ./workers/examples/adoption/cmd messaging &
//	kubectl apply -f workers/examples/adoption/crds
//	kubectl apply -f workers/examples/adoption/sample.yaml
package adoption

import (
	"context"
	"errors"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/workers"
)

// Kind is the kind that the operators share.
var Kind = schema.GroupVersionKind{Group: "services.example.com", Version: "v1", Kind: "Adoption"}

// Services gives the kind that each operator manages.
var Services = map[string]schema.GroupVersionKind{
	"storage":   {Group: "storage.example.com", Version: "v1", Kind: "Bucket"},
	"messaging": {Group: "messaging.example.com", Version: "v1", Kind: "Queue"},
}

// Run runs one replica of a service's operator until ctx ends.
func Run(ctx context.Context, service string, options workers.Options) error {
	managed, known := Services[service]
	if !known {
		return fmt.Errorf("there is no service %q; choose storage or messaging", service)
	}
	w, err := workers.New(options)
	if err != nil {
		return err
	}
	o := &operator{Client: w.Client(), managed: managed}
	if err := errors.Join(
		w.Controller(service).
			For(empty(managed)).
			Complete(reconcile.Func(o.reconcileResource)),
		w.Controller(service+"-adoptions").
			For(empty(Kind)).
			Claims("spec.target.group", managed.Group).
			Complete(reconcile.Func(o.reconcileAdoption)),
	); err != nil {
		return err
	}
	return w.Run(ctx)
}

type operator struct {
	client.Client
	managed schema.GroupVersionKind
}

// reconcileResource is where a real operator would call its service.
func (o *operator) reconcileResource(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	resource := empty(o.managed)
	if err := o.Get(ctx, request.NamespacedName, resource); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	return reconcile.Result{}, o.setCondition(ctx, resource, metav1.Condition{Type: "Ready", Status: metav1.ConditionTrue, Reason: "Managed"})
}

func (o *operator) reconcileAdoption(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	adoption := empty(Kind)
	if err := o.Get(ctx, request.NamespacedName, adoption); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	target, _, err := unstructured.NestedStringMap(adoption.Object, "spec", "target")
	// An Adoption that moves to another group wakes its old claimant, which has nothing to undo here.
	if err != nil || target["group"] != o.managed.Group {
		return reconcile.Result{}, err
	}
	adopted, err := o.adopt(ctx, adoption, target)
	if err != nil {
		return reconcile.Result{}, err
	}
	return reconcile.Result{}, o.setCondition(ctx, adoption, adopted)
}

func (o *operator) adopt(ctx context.Context, adoption client.Object, target map[string]string) (metav1.Condition, error) {
	refused := metav1.Condition{Type: "Adopted", Status: metav1.ConditionFalse}
	if target["kind"] != o.managed.Kind {
		refused.Reason, refused.Message = "UnknownKind", fmt.Sprintf("%s has no kind %q", o.managed.Group, target["kind"])
		return refused, nil
	}
	resource := empty(o.managed)
	err := o.Get(ctx, client.ObjectKeyFromObject(adoption), resource)
	if apierrors.IsNotFound(err) {
		resource.SetNamespace(adoption.GetNamespace())
		resource.SetName(adoption.GetName())
		resource.Object["spec"] = map[string]any{"id": target["id"]}
		err = o.Create(ctx, resource)
	}
	if id, _, _ := unstructured.NestedString(resource.Object, "spec", "id"); err == nil && id != target["id"] {
		refused.Reason, refused.Message = "NameTaken", fmt.Sprintf("the %s of this name manages %q", o.managed.Kind, id)
		return refused, nil
	}
	return metav1.Condition{Type: "Adopted", Status: metav1.ConditionTrue, Reason: "Adopted", Message: "managed by " + o.managed.Group}, err
}

func (o *operator) setCondition(ctx context.Context, object *unstructured.Unstructured, condition metav1.Condition) error {
	var status struct {
		Conditions []metav1.Condition `json:"conditions"`
	}
	content, _, err := unstructured.NestedMap(object.Object, "status")
	if err == nil {
		err = runtime.DefaultUnstructuredConverter.FromUnstructured(content, &status)
	}
	condition.ObservedGeneration = object.GetGeneration()
	if err != nil || !meta.SetStatusCondition(&status.Conditions, condition) {
		return err
	}
	if object.Object["status"], err = runtime.DefaultUnstructuredConverter.ToUnstructured(&status); err != nil {
		return err
	}
	return o.Status().Update(ctx, object)
}

func empty(kind schema.GroupVersionKind) *unstructured.Unstructured {
	object := &unstructured.Unstructured{}
	object.SetGroupVersionKind(kind)
	return object
}
