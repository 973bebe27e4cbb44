package chaos

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/crdbus/crdbus/integration/chaos/history"
	"github.com/crdbus/crdbus/integration/testbed"
)

const (
	compositeController = `
kind: CompositeController
metadata: {name: ` + history.Composite + `}
spec:
  generateSelector: true
  parentResource: {apiVersion: ` + history.Group + `/v1, resource: bundles}
  childResources: [{apiVersion: v1, resource: configmaps, updateStrategy: {method: InPlace}}]
  hooks: {sync: {webhook: {url: "%[1]s/composite"}}, finalize: {webhook: {url: "%[1]s/composite"}}}`

	decoratorController = `
kind: DecoratorController
metadata: {name: ` + history.Decorator + `}
spec:
  resources: [{apiVersion: ` + history.Group + `/v1, resource: bundles}]
  hooks: {sync: {webhook: {url: "%[1]s/decorator"}}}`
)

type object = map[string]any

// hookRequest is what the hooks need of a request. A composite gets a Parent, and a decorator an Object.
type hookRequest struct {
	Parent, Object *unstructured.Unstructured
	Children       map[string]object
	Finalizing     bool
}

// serveHooks starts the hooks, and creates their controllers.
func serveHooks(t testbed.T, cluster *testbed.Cluster, file *history.File) {
	hooks := http.NewServeMux()
	hooks.Handle("/composite", recordedHook(file, history.Composite, syncBundle))
	hooks.Handle("/decorator", recordedHook(file, history.Decorator, decorateBundle))
	server := httptest.NewServer(hooks)
	t.Cleanup(server.Close)
	for _, text := range []string{compositeController, decoratorController} {
		controller := &unstructured.Unstructured{}
		testbed.Must(t, yaml.Unmarshal(fmt.Appendf(nil, "apiVersion: metacontroller.k8s.io/v1alpha1"+text, server.URL), controller))
		cluster.Apply(t, controller)
	}
}

func recordedHook(file *history.File, controller string, answer func(bundle history.Object, request hookRequest) object) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var request hookRequest
		if err := json.NewDecoder(r.Body).Decode(&request); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest) // A killed worker breaks off.
			return
		}
		bundle := history.Describe(cmp.Or(request.Parent, request.Object))
		run := history.Run{ID: rand.Text()[:10], Controller: controller, Key: bundle.Name}
		file.Record(history.Event{Type: history.Began, Run: run, Objects: []history.Object{bundle}})
		defer file.Record(history.Event{Type: history.Ended, Run: run})
		_ = json.NewEncoder(w).Encode(answer(bundle, request)) // It fails only if the worker has gone.
	}
}

func syncBundle(bundle history.Object, request hookRequest) object {
	if request.Finalizing {
		return object{"finalized": len(request.Children["ConfigMap.v1"]) == 0}
	}
	child := object{"apiVersion": "v1", "kind": history.KindChild, "metadata": object{"name": bundle.Name}, "data": object{"value": bundle.Value}}
	return object{"status": object{"value": bundle.Value}, "children": []object{child}}
}

func decorateBundle(bundle history.Object, _ hookRequest) object {
	return object{"annotations": object{history.DecoratedAnnotation: bundle.Value}}
}
