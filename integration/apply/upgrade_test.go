package apply_test

import (
	"fmt"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/wrapper"
)

// installFirstRelease leaves the policy, its seal and the CRD as the first release did.
func (s *scene) installFirstRelease() {
	objects := s.parse(s.input("released/policy", "released/deferreds"))
	for _, object := range objects {
		testbed.Must(s.t, s.Client.Apply(s.t.Context(), client.ApplyConfigurationFromUnstructured(object), client.FieldOwner("crdbus-install")))
	}
	policy, binding := objects[0], objects[1]
	seal := fmt.Sprintf(`{"format":1,"of":"%s@1,%s@1"}`, policy.GetUID(), binding.GetUID())
	s.Patch(s.t, binding, fmt.Sprintf(`{"metadata":{"annotations":{"crdbus.dev/seal":%q}}}`, seal))
}

// storeAsFirstRelease stores a wrapper and its object as the first release's worker left them.
func (s *scene) storeAsFirstRelease(name string, object *unstructured.Unstructured, owned bool) *unstructured.Unstructured {
	d := s.wrap(name, object.DeepCopy(), "submitter", administrator)
	d.SetFinalizers([]string{"crdbus.dev/remove-object"})
	testbed.Eventually(s.t, func() error { return s.submitAs(s.Access, d) })
	testbed.Must(s.t, s.Client.Get(s.t.Context(), client.ObjectKeyFromObject(d), d))

	object.SetAnnotations(map[string]string{"crdbus.dev/deferred-uid": string(d.GetUID()), "crdbus.dev/deferred-generation": "1"})
	if owned {
		object.SetOwnerReferences([]metav1.OwnerReference{*metav1.NewControllerRef(d, wrapper.Kind)})
	}
	s.Apply(s.t, object)
	status := fmt.Appendf(nil, `{"status":{"object":{"apiVersion":%q,"kind":%q,"namespace":%q,"name":%q,"uid":%q}}}`,
		object.GetAPIVersion(), object.GetKind(), s.namespace, object.GetName(), object.GetUID())
	_, err := s.wrappers().Patch(s.t.Context(), name, types.MergePatchType, status, metav1.PatchOptions{}, "status")
	testbed.Must(s.t, err)
	return object
}

func TestUpgradeKeepsWrappersAndTheirObjects(t *testing.T) {
	t.Parallel()
	s := newSceneOn(t, testbed.NewCluster(t, devcluster.Options{}))
	s.installFirstRelease()
	s.Install(t, s.crd)
	roleText := "{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: wrapped}}"
	s.storeAsFirstRelease("widget", s.widget("one", 1), true)
	s.storeAsFirstRelease("role", s.parse(roleText)[0], false)
	s.storeAsFirstRelease("settings", s.parse(configMap)[0], true)
	testbed.Mentions(t, s.crdbus.With(manifests(t, testbed.NewCRD("Gadget").Object(s.namespace, "one", nil))).Fails(t, "apply", "-f", "-"), "older crdbus")

	if out := s.crdbus.Succeeds(t, "install"); strings.Contains(out, "without the policy") {
		t.Fatalf("the upgrade distrusts the wrappers:\n%s", out)
	}
	p := testbed.NewPipeline(t, s.Cluster)
	p.Start(t)
	serveDeferred(t, p)
	s.waitFor("widget", wrapper.Applied, "Created")
	s.waitFor("role", wrapper.Rejected, "OutOfBounds")
	s.waitFor("settings", wrapper.Rejected, "OutOfBounds")

	t.Log("a wrapper that is out of bounds leaves its object")
	s.remove("settings")
	if owners := s.live(configMap).GetOwnerReferences(); len(owners) > 0 {
		t.Fatalf("the garbage collector will delete the ConfigMap: %v", owners)
	}
	t.Log("a grant gives a wrapper its object back")
	s.live(roleText)
	s.grantReach("rbac.authorization.k8s.io", "clusterroles")
	s.waitFor("role", wrapper.Applied, "Created")
	s.remove("role")
	s.mustNotExist(s.parse(roleText)[0])

	t.Log("install leaves a later release's CRD if wrappers need it")
	crd := s.parse(s.input("released/deferreds"))[0]
	testbed.Must(t, s.Client.Patch(t.Context(), crd, client.RawPatch(types.JSONPatchType,
		[]byte(`[{"op":"add","path":"/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/later","value":{"type":"string"}}]`))))
	testbed.Eventually(t, func() error { return s.submitAs(s.Access, s.wrap("later", s.widget("later", 1), "later", "x")) })
	testbed.Mentions(t, s.crdbus.Succeeds(t, "install"), "stays as it is", ".spec.later")

	t.Log("an edit after the upgrade still breaks the seal")
	s.Patch(t, s.parse(s.input("released/policy"))[0], `{"spec":{"failurePolicy":"Ignore"}}`)
	testbed.Mentions(t, s.crdbus.Succeeds(t, "install"), "without the policy")
}
