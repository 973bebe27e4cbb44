package hooks

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
)

type object = map[string]any

// fixture is one test's namespace, parent kind, hook and controller. Its methods take YAML in which
// the variables of expand stand for those.
//
// Unless a test overrides it, the hook at /NAME answers with the parent's spec.NAME, so a test
// changes what is desired by editing the parent.
type fixture struct {
	*testing.T
	engine     *engine
	id         string // the namespace, the controller's name, and the start of the API group
	things     testbed.CRD
	url        string
	controller *unstructured.Unstructured
	parent     *unstructured.Unstructured
	// checkpoint is called where a scenario has come to rest.
	checkpoint func()

	mu       sync.Mutex
	calls    []call
	override http.HandlerFunc
}

type call struct {
	hook   string
	body   object
	header http.Header
}

// parent is the parent or the decorated object.
func (c call) parent() object {
	if parent, ok := c.body["parent"].(object); ok {
		return parent
	}
	return c.body["object"].(object)
}

// parallel starts a test on the shared crdbus.
func parallel(t *testing.T) *fixture {
	t.Parallel()
	return newFixture(t, crdbus)
}

func newFixture(t *testing.T, e *engine) *fixture {
	f := &fixture{T: t, engine: e, id: cluster.Namespace(t), checkpoint: func() {}}
	f.things = testbed.NewCRDIn(f.id+".example.com", "Thing")
	server := httptest.NewServer(f)
	t.Cleanup(server.Close)
	f.url = server.URL
	return f
}

func (f *fixture) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	received := call{hook: strings.TrimPrefix(r.URL.Path, "/"), header: r.Header}
	body, err := io.ReadAll(r.Body)
	if err != nil || json.Unmarshal(body, &received.body) != nil {
		return // the caller has been stopped
	}
	f.mu.Lock()
	f.calls = append(f.calls, received)
	override := f.override
	f.mu.Unlock()
	if override != nil {
		override(w, r)
		return
	}
	reply, found, _ := unstructured.NestedFieldNoCopy(received.parent(), "spec", received.hook)
	if !found {
		reply = object{}
	}
	_ = json.NewEncoder(w).Encode(reply)
}

// answer replaces the hook. Nil restores it.
func (f *fixture) answer(handler http.HandlerFunc) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.override = handler
}

func (f *fixture) replying(text string) http.HandlerFunc {
	reply := f.parse(text)
	return func(w http.ResponseWriter, _ *http.Request) { _ = json.NewEncoder(w).Encode(reply) }
}

func (f *fixture) callsTo(hook string) []call {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(f.calls), func(c call) bool { return c.hook != hook })
}

func (f *fixture) expand(text string) string {
	return strings.NewReplacer(
		"$ID", f.id, "$URL", f.url,
		"$THINGS", "apiVersion: "+f.things.Spec.Group+"/v1, resource: things",
		"$PARTS", "apiVersion: example.com/v1, resource: parts",
		"$PART", "apiVersion: example.com/v1, kind: Part",
		"$LATES", "apiVersion: "+f.things.Spec.Group+"/v1, resource: lates",
		"$LATE", "apiVersion: "+f.things.Spec.Group+"/v1, kind: Late",
		"$SYNC", "sync: {webhook: {url: '"+f.url+"/sync'}}",
		"$FINALIZE", "finalize: {webhook: {url: '"+f.url+"/finalize'}}",
		"$CUSTOMIZE", "customize: {webhook: {url: '"+f.url+"/customize'}}",
		"$RECORD", "metacontroller.k8s.io/last-applied-configuration",
		"\t", " ",
	).Replace(text)
}

// parse reads the fields of a YAML flow mapping.
func (f *fixture) parse(fields string) object {
	f.Helper()
	parsed := object{}
	if err := yaml.Unmarshal([]byte("{"+f.expand(fields)+"}"), &parsed); err != nil {
		f.Fatalf("%v in %s", err, fields)
	}
	return parsed
}

// lates is a kind that the test installs when it chooses.
func (f *fixture) lates() testbed.CRD { return testbed.NewCRDIn(f.things.Spec.Group, "Late") }

// composite installs the parent kind and applies a controller with these fields in place of the usual ones.
func (f *fixture) composite(fields string) {
	f.Helper()
	if f.controller == nil {
		cluster.Install(f, f.things)
	}
	f.applyController("CompositeController", usualComposite, fields)
}

const usualComposite = `parentResource: {$THINGS}, generateSelector: true, hooks: {$SYNC},
	childResources: [{$PARTS, updateStrategy: {method: InPlace}}]`

func (f *fixture) decorator(fields string) {
	f.Helper()
	cluster.Install(f, f.things)
	f.applyController("DecoratorController", `resources: [{$THINGS}], hooks: {$SYNC}, attachments: [{$PARTS, updateStrategy: {method: InPlace}}]`, fields)
}

func (f *fixture) applyController(kind, usual, fields string) {
	f.Helper()
	spec := f.parse(usual)
	maps.Copy(spec, f.parse(fields))
	controller := &unstructured.Unstructured{Object: f.parse(`apiVersion: metacontroller.k8s.io/v1alpha1, metadata: {name: $ID}`)}
	controller.SetKind(kind)
	controller.SetLabels(map[string]string{"engine": f.engine.name})
	if optional, ok := spec["optional"].(string); ok {
		controller.SetAnnotations(map[string]string{"crdbus.dev/optional-kinds": optional})
		delete(spec, "optional")
	}
	controller.Object["spec"] = spec
	cluster.Apply(f, controller)
	if f.controller == nil {
		f.Cleanup(func() { _ = cluster.Client.Delete(context.Background(), controller) }) // the test may have deleted it
	}
	f.controller = controller
}

// setParent creates the parent "p", or replaces its spec.
func (f *fixture) setParent(spec string) {
	f.Helper()
	if f.parent != nil {
		replace := encode([]object{{"op": "add", "path": "/spec", "value": f.parse(spec)}})
		testbed.Must(f, cluster.Client.Patch(f.Context(), f.parent, client.RawPatch(types.JSONPatchType, []byte(replace))))
		return
	}
	f.parent = f.things.Object(f.id, "p", f.parse(spec))
	if f.things.Spec.Scope == "Cluster" {
		f.parent.SetNamespace("")
	}
	cluster.Apply(f, f.parent)
}

// apply writes an object, by default into the test's namespace.
func (f *fixture) apply(fields string) *unstructured.Unstructured {
	f.Helper()
	applied := &unstructured.Unstructured{Object: f.parse(fields)}
	if applied.GetNamespace() == "" {
		applied.SetNamespace(f.id)
	}
	cluster.Apply(f, applied)
	return applied
}

func (f *fixture) patch(target *unstructured.Unstructured, fields string) {
	f.Helper()
	cluster.Patch(f, target.DeepCopy(), encode(f.parse(fields)))
}

func (f *fixture) patchStatus(target *unstructured.Unstructured, fields string) {
	f.Helper()
	patch := client.RawPatch(types.MergePatchType, []byte(encode(object{"status": f.parse(fields)})))
	testbed.Must(f, cluster.Client.Status().Patch(f.Context(), target.DeepCopy(), patch))
}

func (f *fixture) remove(target *unstructured.Unstructured) {
	f.Helper()
	testbed.Must(f, cluster.Client.Delete(f.Context(), target.DeepCopy()))
}

// sync returns once a whole sync of the parent has run. Syncs of one parent do not overlap, so the
// start of a second shows that the first has ended.
func (f *fixture) sync() {
	f.Helper()
	for range 2 {
		mark := testbed.Unique("mark")
		f.patch(f.parent, `metadata: {annotations: {mark: `+mark+`}}`)
		testbed.Eventually(f, func() error {
			for _, c := range append(f.callsTo("sync"), f.callsTo("finalize")...) {
				if seen, _, _ := unstructured.NestedString(c.parent(), "metadata", "annotations", "mark"); seen == mark {
					return nil
				}
			}
			return fmt.Errorf("the hook has not seen %s", mark)
		})
	}
}

// requests lists what the engine has asked of the API server in the test's namespace, Events aside.
func (f *fixture) requests() []string {
	var lines []string
	for _, request := range f.engine.api.Requests("/namespaces/" + f.id) {
		if !strings.Contains(request.Path, "/events") {
			lines = append(lines, request.Method+" "+request.Path+"?"+request.Query.Encode())
		}
	}
	return lines
}

// expectRest fails unless the parent's syncs have stopped costing requests.
func (f *fixture) expectRest() {
	f.Helper()
	f.sync()
	before := len(f.requests())
	f.sync()
	if after := f.requests(); len(after) > before {
		f.Errorf("syncs of an unchanged parent made requests: %v", after[before:])
	}
}

// awaitUndeclaredKinds waits for the watcher to list them. Until then each sync asks the API server for such a child.
func (f *fixture) awaitUndeclaredKinds() {
	f.Helper()
	testbed.Eventually(f, func() error {
		before := len(f.requests())
		f.sync()
		if requests := f.requests()[before:]; len(requests) > 0 {
			return fmt.Errorf("syncs still make requests: %q", requests)
		}
		return nil
	})
}

func encode(value any) string {
	encoded, _ := json.Marshal(value) // it was decoded from JSON
	return string(encoded)
}
