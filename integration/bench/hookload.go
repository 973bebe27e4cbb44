package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
)

type jsonObject = map[string]any

var configMapKind = corev1.SchemeGroupVersion.WithKind("ConfigMap")

// hookShape describes a hook controller and its work.
type hookShape struct {
	parents, children  int
	childKind          schema.GroupVersionKind
	decorator, rolling bool
	// related has the children exist beforehand, as objects that the hook asks for by name.
	related bool
}

// hookLoad is the parents of a new kind. One has converged when its status counts all its children
// as being of its spec.version.
type hookLoad struct {
	hookShape
	cluster   *testbed.Cluster
	kind      testbed.CRD
	namespace string
	parents   []*unstructured.Unstructured
}

func newHookLoad(t testbed.T, cluster *testbed.Cluster, shape hookShape) *hookLoad {
	l := &hookLoad{hookShape: shape, cluster: cluster, kind: testbed.NewCRD("Thing"), namespace: cluster.Namespace(t)}
	cluster.Install(t, l.kind)
	for i := range shape.parents {
		parent := l.kind.Object(l.namespace, fmt.Sprint("parent-", i), jsonObject{"version": "1"})
		if l.related {
			for _, child := range l.childrenOf(parent.GetName(), "1") {
				cluster.Apply(t, &unstructured.Unstructured{Object: child})
			}
		}
		cluster.Apply(t, parent)
		l.parents = append(l.parents, parent)
	}
	// So that every side starts by listing equally few.
	t.Cleanup(func() {
		all := &unstructured.Unstructured{}
		all.SetGroupVersionKind(l.childKind)
		testbed.Must(t, cluster.Client.DeleteAllOf(context.Background(), all, client.InNamespace(l.namespace)))
	})
	return l
}

func ruleFor(kind schema.GroupVersionKind) jsonObject {
	return jsonObject{"apiVersion": kind.GroupVersion().String(), "resource": strings.ToLower(kind.Kind) + "s"}
}

// applyController serves hook for a controller that lasts as long as t.
func (l *hookLoad) applyController(t testbed.T, hook http.HandlerFunc) *unstructured.Unstructured {
	server := httptest.NewServer(hook)
	t.Cleanup(server.Close)
	child := ruleFor(l.childKind)
	child["updateStrategy"] = jsonObject{"method": "InPlace"}
	if l.rolling {
		child["updateStrategy"] = jsonObject{"method": "RollingInPlace"}
	}
	hooks := jsonObject{"sync": jsonObject{"webhook": jsonObject{"url": server.URL}}}
	kind, spec := "CompositeController", jsonObject{"generateSelector": true, "parentResource": ruleFor(l.kind.GVK()), "childResources": []any{child}}
	switch {
	case l.decorator:
		kind, spec = "DecoratorController", jsonObject{"resources": []any{ruleFor(l.kind.GVK())}, "attachments": []any{child}}
	case l.related:
		hooks["customize"] = hooks["sync"]
		delete(spec, "childResources")
	}
	spec["hooks"] = hooks
	controller := &unstructured.Unstructured{Object: jsonObject{
		"apiVersion": "metacontroller.k8s.io/v1alpha1", "kind": kind, "metadata": jsonObject{"name": l.kind.Name}, "spec": spec,
	}}
	l.cluster.Apply(t, controller)
	t.Cleanup(func() { testbed.Must(t, l.cluster.Client.Delete(context.Background(), controller)) })
	return controller
}

func (l *hookLoad) childrenOf(parent, version string) []jsonObject {
	children := make([]jsonObject, l.children)
	for i := range children {
		children[i] = jsonObject{
			"apiVersion": "v1", "kind": l.childKind.Kind, "data": jsonObject{"key": "dmFsdWU="},
			"metadata": jsonObject{"namespace": l.namespace, "name": fmt.Sprint(parent, "-", i), "labels": jsonObject{"version": version}},
		}
	}
	return children
}

// serve answers every hook. Under v1, the fields that are meant for another are ignored.
func (l *hookLoad) serve(w http.ResponseWriter, r *http.Request) {
	type object struct {
		Metadata struct {
			Name   string
			Labels struct{ Version string }
		}
		Spec struct{ Version string }
	}
	var request struct {
		Parent, Object                 object
		Children, Attachments, Related map[string]map[string]object
	}
	if err := json.NewDecoder(r.Body).Decode(&request); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	parent, observed, field := request.Parent, request.Children, "children"
	if l.decorator {
		parent, observed, field = request.Object, request.Attachments, "attachments"
	}
	children := l.childrenOf(parent.Metadata.Name, parent.Spec.Version)
	reply := jsonObject{field: children}
	if l.related {
		rule, names := ruleFor(l.childKind), []any{}
		for _, child := range children {
			names = append(names, child["metadata"].(jsonObject)["name"])
		}
		rule["names"] = names
		observed, reply = request.Related, jsonObject{"relatedResources": []any{rule}}
	}
	ready := 0
	for _, child := range observed[l.childKind.Kind+".v1"] {
		if child.Metadata.Labels.Version == parent.Spec.Version {
			ready++
		}
	}
	reply["status"] = jsonObject{"ready": ready, "version": parent.Spec.Version}
	_ = json.NewEncoder(w).Encode(reply)
}

// time gives the milliseconds from start until every parent has converged.
func (l *hookLoad) time(t testbed.T, start func()) float64 {
	events, err := l.cluster.Objects(l.kind).Watch(t.Context(), metav1.ListOptions{ResourceVersion: l.parents[len(l.parents)-1].GetResourceVersion()})
	testbed.Must(t, err)
	began := time.Now()
	start()
	converged := map[string]bool{}
	return milliseconds(watchUntil(t, events, func(parent *unstructured.Unstructured) bool {
		status, _ := parent.Object["status"].(jsonObject)
		if status["ready"] == int64(l.children) && status["version"] == parent.Object["spec"].(jsonObject)["version"] {
			converged[parent.GetName()] = true
		}
		return len(converged) == len(l.parents)
	}).Sub(began))
}

// writeDirectly starts the writes that a controller would make, with no reads and no hook.
func (l *hookLoad) writeDirectly(t testbed.T, concurrency int) {
	var writing sync.WaitGroup
	t.Cleanup(writing.Wait)
	for first := range concurrency {
		writing.Go(func() {
			for i := first; i < len(l.parents); i += concurrency {
				if err := l.converge(context.WithoutCancel(t.Context()), l.parents[i].DeepCopy()); err != nil {
					t.Errorf("%v", err)
					return
				}
			}
		})
	}
}

func (l *hookLoad) converge(ctx context.Context, parent *unstructured.Unstructured) error {
	var creates errgroup.Group
	for _, fields := range l.childrenOf(parent.GetName(), "1") {
		creates.Go(func() error {
			child := &unstructured.Unstructured{Object: fields}
			child.SetLabels(map[string]string{"version": "1", "controller-uid": string(parent.GetUID())})
			record, err := json.Marshal(child.Object)
			if err != nil {
				return err
			}
			child.SetAnnotations(map[string]string{"metacontroller.k8s.io/last-applied-configuration": string(record)})
			child.SetOwnerReferences([]metav1.OwnerReference{*metav1.NewControllerRef(parent, l.kind.GVK())})
			return l.cluster.Client.Create(ctx, child)
		})
	}
	if err := creates.Wait(); err != nil {
		return err
	}
	for _, ready := range []int{0, l.children} {
		parent.Object["status"] = jsonObject{"ready": int64(ready), "version": "1", "observedGeneration": parent.GetGeneration()}
		if err := l.cluster.Client.Status().Update(ctx, parent); err != nil {
			return err
		}
	}
	return nil
}
