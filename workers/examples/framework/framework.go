// Package framework is an example operator whose children are CRDs.
//
// A namespaced Framework lists kinds. The operator defines each, and creates an object of it named
// "default", in one pass with no wait loop. A kind that leaves the list, or whose Framework is
// deleted, keeps its CRD for as long as anyone else has objects of it.
package framework

import (
	"context"
	"errors"
	"strings"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/tracked"
)

const group = "examples.crdbus.dev"

var frameworkKind = schema.GroupVersionKind{Group: group, Version: "v1", Kind: "Framework"}

// framework holds the fields of a Framework that the reconciler uses.
type framework struct {
	Spec struct {
		Kinds []string `json:"kinds"`
	} `json:"spec"`
	Status struct {
		Conditions []metav1.Condition `json:"conditions"`
	} `json:"status"`
}

// Add puts the controller on a worker.
func Add(w *workers.Worker) error {
	return w.Controller("frameworks").
		For(newObject(frameworkKind)).
		Complete(&reconciler{client: w.Client(), children: tracked.Children{Worker: w, Name: group + "/framework"}})
}

type reconciler struct {
	client   client.Client
	children tracked.Children
}

func (r *reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	parent := newObject(frameworkKind)
	if err := r.client.Get(ctx, request.NamespacedName, parent); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	var f framework
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(parent.Object, &f); err != nil {
		return reconcile.Result{}, reconcile.TerminalError(err)
	}

	var desired []client.Object
	for _, name := range f.Spec.Kinds {
		kind := schema.GroupVersionKind{Group: request.Name + "." + request.Namespace + "." + group, Version: "v1", Kind: name}
		defaults := newObject(kind)
		defaults.SetNamespace(request.Namespace)
		defaults.SetName("default")
		desired = append(desired, defaults, definitionOf(kind))
	}
	result, syncErr := r.children.Sync(ctx, parent, desired...)
	if result.Released || !meta.SetStatusCondition(&f.Status.Conditions, readiness(parent, result, syncErr)) {
		return reconcile.Result{}, syncErr
	}
	status, err := runtime.DefaultUnstructuredConverter.ToUnstructured(&f.Status)
	if err == nil {
		parent.Object["status"] = status
		err = r.client.Status().Update(ctx, parent)
	}
	return reconcile.Result{}, errors.Join(syncErr, err)
}

func readiness(parent client.Object, result tracked.Result, err error) metav1.Condition {
	ready := metav1.Condition{Type: "Ready", Status: metav1.ConditionFalse, ObservedGeneration: parent.GetGeneration()}
	switch {
	case err != nil:
		ready.Reason, ready.Message = "SyncFailed", err.Error()
	case len(result.Kept) > 0:
		ready.Reason, ready.Message = "KindInUse", result.Kept[0].String()
	case parent.GetDeletionTimestamp() != nil:
		ready.Reason = "Deleting"
	default:
		ready.Status, ready.Reason = metav1.ConditionTrue, "KindsServed"
	}
	return ready
}

func definitionOf(kind schema.GroupVersionKind) *apiextensionsv1.CustomResourceDefinition {
	plural := strings.ToLower(kind.Kind) + "s"
	return &apiextensionsv1.CustomResourceDefinition{
		ObjectMeta: metav1.ObjectMeta{Name: plural + "." + kind.Group},
		Spec: apiextensionsv1.CustomResourceDefinitionSpec{
			Group: kind.Group,
			Scope: apiextensionsv1.NamespaceScoped,
			Names: apiextensionsv1.CustomResourceDefinitionNames{Kind: kind.Kind, Plural: plural},
			Versions: []apiextensionsv1.CustomResourceDefinitionVersion{{
				Name: kind.Version, Served: true, Storage: true,
				Schema: &apiextensionsv1.CustomResourceValidation{
					OpenAPIV3Schema: &apiextensionsv1.JSONSchemaProps{Type: "object", XPreserveUnknownFields: new(true)},
				},
			}},
		},
	}
}

func newObject(kind schema.GroupVersionKind) *unstructured.Unstructured {
	object := &unstructured.Unstructured{}
	object.SetGroupVersionKind(kind)
	return object
}
