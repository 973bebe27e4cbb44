package hooks

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
)

func (f *fixture) rolling(method string) {
	f.Helper()
	f.composite(`parentResource: {$THINGS, revisionHistory: {fieldPaths: [spec.sync]}}, hooks: {$SYNC, $FINALIZE}, childResources: [
		{$PARTS, updateStrategy: {method: ` + method + `, statusChecks: {conditions: [{type: Ready, status: "True"}]}}},
		{apiVersion: v1, resource: configmaps, updateStrategy: {method: InPlace}}]`)
}

// release asks for three Parts and a ConfigMap of a version.
func (f *fixture) release(version string) {
	f.Helper()
	children := `{` + configMap + `, metadata: {name: settings}, data: {v: ` + version + `}}`
	for _, name := range []string{"a", "b", "c"} {
		children += `, {$PART, metadata: {name: ` + name + `}, spec: {v: ` + version + `}}`
	}
	f.setParent(`finalize: {finalized: true, status: {}}, sync: {status: {v: ` + version + `}, children: [` + children + `]}`)
}

func (f *fixture) setReady(name, status string) {
	f.Helper()
	f.patchStatus(f.part(name), `conditions: [{type: Ready, status: "`+status+`"}]`)
}

func (f *fixture) revisions() []unstructured.Unstructured {
	f.Helper()
	list := &unstructured.UnstructuredList{Object: f.parse(`apiVersion: metacontroller.k8s.io/v1alpha1, kind: ControllerRevisionList`)}
	testbed.Must(f, cluster.Client.List(f.Context(), list, client.InNamespace(f.id)))
	return list.Items
}

// expectClaims waits until the revisions are the given ones, such as "v1=b,c v2=a".
func (f *fixture) expectClaims(want string) {
	f.Helper()
	testbed.Eventually(f, func() error {
		var claims []string
		for _, revision := range f.revisions() {
			version, _, _ := unstructured.NestedString(revision.Object, "parentPatch", "spec", "sync", "status", "v")
			groups, _, _ := unstructured.NestedSlice(revision.Object, "children")
			var names []string
			for _, group := range groups {
				some, _, _ := unstructured.NestedStringSlice(group.(object), "names")
				names = append(names, some...)
			}
			slices.Sort(names)
			claims = append(claims, version+"="+strings.Join(names, ","))
		}
		slices.Sort(claims)
		if got := strings.Join(claims, " "); got != want {
			return fmt.Errorf("the revisions are %q, want %q", got, want)
		}
		return nil
	})
}

func (f *fixture) expectUpdated(reason string) {
	f.Helper()
	f.expect(f.parent, `status: {conditions: [{type: Updated, reason: `+reason+`}]}`)
}

func firstRevision(f *fixture) {
	f.rolling("RollingInPlace")
	f.release("v1")
	f.expectCall("sync", `children: {Part.example.com/v1: {a: "*", b: "*", c: "*"}}`)
	f.expectClaims("v1=a,b,c")
	revision := f.revisions()[0]
	f.expectNow(&revision, `children: [{apiGroup: example.com, kind: Part}], parentPatch: {spec: {finalize: null}}, metadata: {`+ownedByP+`,
		labels: {metacontroller.k8s.io/apiGroup: $ID.example.com, metacontroller.k8s.io/resource: things, controller-uid: "*"}}`)
	f.expect(f.parent, `status: {conditions: [{type: Updated, status: "True", reason: OnLatestRevision, message: "latest ControllerRevision: `+revision.GetName()+`"}]}`)
	f.checkpoint()
}

func TestARolloutIsHeldBackByStatusChecksAndFinishes(t *testing.T) {
	t.Parallel()
	for name, e := range map[string]*engine{"dynamic": crdbus, "server-side": serverSide} {
		for _, method := range []string{"RollingInPlace", "RollingRecreate"} {
			t.Run(name+"/"+method, func(t *testing.T) {
				t.Parallel()
				fullRollout(newFixture(t, e), method)
			})
		}
	}
}

func fullRollout(f *fixture, method string) {
	f.rolling(method)
	f.release("v1")
	a, b, c := f.expect(f.part("a"), ""), f.expect(f.part("b"), ""), f.expect(f.part("c"), "")

	f.release("v2")
	f.expect(f.ref(configMap, "settings"), `data: {v: v2}`)
	if recreated := f.expect(a, `spec: {v: v2}`).GetUID() != a.GetUID(); recreated != (method == "RollingRecreate") {
		f.Errorf("recreated: %t", recreated)
	}
	f.setReady("a", "False")
	f.expect(f.parent, `status: {v: v2, conditions: [{status: "False", reason: RolloutWaiting, message: "Part a: the status of condition Ready is not True"}]}`)
	f.expectRest()
	f.expectUntouched(b, c)
	f.expectClaims("v1=b,c v2=a")

	f.remove(c)
	f.expect(c, `spec: {v: v1}`)

	f.setReady("a", "True")
	f.expect(b, `spec: {v: v2}`)
	f.sync()
	f.expectNow(c, `spec: {v: v1}`)
	f.setReady("b", "True")
	f.expect(c, `spec: {v: v2}`)
	f.expectUpdated("OnLatestRevision")
	f.expectClaims("v2=a,b,c")

	f.remove(f.parent)
	cluster.WaitGone(f, f.parent)
}

func TestARolloutCanBeReversedHalfway(t *testing.T) {
	f := parallel(t)
	f.rolling("RollingInPlace")
	f.release("v1")
	b := f.expect(f.part("b"), "")
	f.release("v2")
	f.expectClaims("v1=b,c v2=a")
	f.expect(f.part("a"), `spec: {v: v2}`)
	f.release("v1")
	f.expect(f.parent, `status: {v: v1}`)
	f.expectUntouched(b)
	f.setReady("b", "True")
	f.setReady("c", "True")
	f.expect(f.part("a"), `spec: {v: v1}`)
	f.expectClaims("v1=a,b,c")
}

func TestARevisionWhoseLabelsMissTheSelectorIsKept(t *testing.T) {
	f := parallel(t)
	f.composite(`generateSelector: false, childResources: [{$PARTS, updateStrategy: {method: RollingInPlace}}]`)
	f.setParent(`selector: {matchLabels: {app: a}}, template: {metadata: {labels: {app: b}}},
		sync: {status: {}, children: [{$PART, metadata: {name: a, labels: {app: a}}}]}`)
	f.expectUpdated("OnLatestRevision")
	f.expectRest()

	// Metacontroller would have released it.
	revision := f.revisions()[0]
	f.patch(&revision, `metadata: {ownerReferences: null}`)
	f.sync()
	f.expectNow(&revision, `metadata: {`+ownedByP+`, labels: {app: b}}`)
	f.expectNoErrors(f.parent)
}

func TestARollingReplyWithoutStatusIsAnErrorOnItsParent(t *testing.T) {
	f := parallel(t)
	f.rolling("RollingRecreate")
	f.setParent(`sync: {children: [{$PART, metadata: {name: a}}]}`)
	f.expectEvent(f.parent, "SyncError", "no status")
	f.expectAbsent(f.part("a"))
}
