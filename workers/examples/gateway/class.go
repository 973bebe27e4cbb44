package main

import (
	"context"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"
)

// classReconciler gets only the classes that its controller claims.
type classReconciler struct{ client.Client }

func (r *classReconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	class := &gatewayv1.GatewayClass{}
	if err := r.Get(ctx, request.NamespacedName, class); err != nil || class.Spec.ControllerName != controllerName {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	before := class.DeepCopy()
	setCondition(&class.Status.Conditions, class, "Accepted", true, "Accepted")
	return reconcile.Result{}, updateStatus(ctx, r, before, class)
}

// isOurs reports whether a Gateway's class names this operator.
func isOurs(ctx context.Context, c client.Client, gateway *gatewayv1.Gateway) (bool, error) {
	class := &gatewayv1.GatewayClass{}
	err := c.Get(ctx, client.ObjectKey{Name: string(gateway.Spec.GatewayClassName)}, class)
	return class.Spec.ControllerName == controllerName, client.IgnoreNotFound(err)
}

func setCondition(conditions *[]metav1.Condition, object client.Object, conditionType string, holds bool, reason string) {
	condition := metav1.Condition{Type: conditionType, Status: metav1.ConditionFalse, Reason: reason, ObservedGeneration: object.GetGeneration()}
	if holds {
		condition.Status = metav1.ConditionTrue
	}
	meta.SetStatusCondition(conditions, condition)
}

// updateStatus writes only on a change.
func updateStatus(ctx context.Context, c client.Client, before, after client.Object) error {
	if equality.Semantic.DeepEqual(before, after) {
		return nil
	}
	if err := c.Status().Update(ctx, after); err != nil {
		return client.IgnoreNotFound(err)
	}
	log.FromContext(ctx).Info("status updated")
	return nil
}
