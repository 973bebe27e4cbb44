package hooks

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
)

func TestANewParentCostsItsWritesAndOneFollowUpSync(t *testing.T) {
	f := parallel(t)
	f.composite(``)
	f.setParent(``) // the first parent takes whatever resyncs the start brings
	f.sync()

	var children []string
	for i := range 10 {
		children = append(children, fmt.Sprintf(`{$PART, metadata: {name: c%d}}`, i))
	}
	before := len(f.requests())
	f.parent = f.things.Object(f.id, "second", f.parse(`sync: {children: [`+strings.Join(children, ",")+`]}`))
	cluster.Apply(t, f.parent)
	f.expectCall("sync", `parent: {metadata: {name: second}, status: "*"}`)
	testbed.Consistently(t, quiet, func() error {
		syncs := 0
		for _, c := range f.callsTo("sync") {
			if match("", c.parent(), f.parse(`metadata: {name: second}`)) == nil {
				syncs++
			}
		}
		if requests := f.requests()[before:]; syncs != 2 || len(requests) != 11 {
			return fmt.Errorf("%d syncs, want 2; and requests, of which 11 are needed: %q", syncs, requests)
		}
		return nil
	})
}

func TestChildrenThatCannotBeObservedAreNotCreatedAgainAndAgain(t *testing.T) {
	f := parallel(t)
	taken := f.apply(`$PART, metadata: {name: taken}`)
	f.composite(``)
	f.setParent(`sync: {children: [{$PART, metadata: {name: taken}}, {` + configMap + `, metadata: {name: undeclared}}]}`)
	undeclared := f.expect(f.ref(configMap, "undeclared"), "")
	f.awaitUndeclaredKinds()
	f.expectRest()
	f.expectUntouched(taken)
	for _, o := range []*unstructured.Unstructured{taken, undeclared} {
		f.remove(o)
		f.expect(o, `metadata: {`+ownedByP+`}`)
	}
}

func TestIndependentChildrenAreWrittenAtOnceAndOneFailureStopsNoOther(t *testing.T) {
	t.Parallel()
	f := newFixture(t, serverSide)
	// The proxy holds the first write of each Part until all three have arrived.
	var arrived sync.Map
	var all sync.WaitGroup
	all.Add(3)
	together := make(chan struct{})
	go func() { all.Wait(); close(together) }()
	serverSide.api.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if strings.Contains(r.URL.Path, f.id+"/parts/") {
			if _, again := arrived.LoadOrStore(r.URL.Path, true); !again {
				all.Done()
			}
			select {
			case <-together:
			case <-time.After(testbed.Patience):
			}
		}
		next.ServeHTTP(w, r)
	})
	defer serverSide.api.Intercept(nil)
	f.composite(``)
	f.setParent(`sync: {status: {s: 1}, children: [{$PART, metadata: {name: a}}, {$PART, metadata: {name: Invalid}}, {$PART, metadata: {name: b}}]}`)
	f.expect(f.part("a"), "")
	f.expect(f.part("b"), "")
	f.expect(f.parent, `status: {s: 1}`)
	f.expectEvent(f.parent, "SyncError", "Part $ID/Invalid")
}

// normalised are children that the API server stores differently from how they are sent.
const normalised = `
	{apiVersion: v1, kind: Pod, metadata: {name: a, creationTimestamp: null}, spec: {tolerations: [{key: a, operator: Exists}], hostNetwork: false,
		containers: [{name: c, image: i, env: [], resources: {requests: {cpu: 0.5, memory: 1024Mi}}}]}},
	{apiVersion: v1, kind: Service, metadata: {name: a}, spec: {ports: [{name: tcp, port: 53}, {name: udp, port: 53, protocol: UDP}]}},
	{` + secret + `, metadata: {name: a}, immutable: true, stringData: {k: v}}`

func (f *fixture) normalisedChildren(method string) (children []*unstructured.Unstructured) {
	f.Helper()
	f.apply(`apiVersion: v1, kind: ServiceAccount, metadata: {name: default}`)
	strategy := `updateStrategy: {method: ` + method + `}`
	f.composite(`childResources: [{apiVersion: v1, resource: pods, ` + strategy + `},
		{apiVersion: v1, resource: services, ` + strategy + `}, {apiVersion: v1, resource: secrets, ` + strategy + `}]`)
	f.setParent(`sync: {children: [` + normalised + `]}`)
	for _, kind := range []string{"Pod", "Service", "Secret"} {
		children = append(children, f.expect(f.ref("apiVersion: v1, kind: "+kind, "a"), ""))
	}
	return children
}

func TestNormalisedValuesCauseNoLoop(t *testing.T) {
	t.Parallel()
	for name, e := range map[string]*engine{"dynamic": crdbus, "server-side": serverSide} {
		for _, method := range []string{"InPlace", "Recreate"} {
			t.Run(name+"/"+method, func(t *testing.T) {
				t.Parallel()
				f := newFixture(t, e)
				children := f.normalisedChildren(method)
				f.expectRest()

				// A restarted controller has forgotten what the server made of its writes.
				f.patch(f.controller, `spec: {resyncPeriodSeconds: 600}`)
				f.expectCall("sync", `controller: {spec: {resyncPeriodSeconds: 600}}`)
				f.expectRest()
				f.expectUntouched(children...)
				f.expectNoErrors(f.parent)

				// Real edits are still put right.
				pod, service := children[0], children[1]
				edit := `[{"op": "replace", "path": "/spec/containers/0/image", "value": "edited"}]`
				testbed.Must(t, cluster.Client.Patch(t.Context(), pod, client.RawPatch(types.JSONPatchType, []byte(edit))))
				f.patch(service, `spec: {ports: [{name: tcp, port: 53}]}`)
				f.expect(service, `spec: {ports: [{protocol: TCP}, {protocol: UDP}]}`)
				if method == "Recreate" {
					f.expect(pod, `spec: {containers: [{image: i}]}`)
				}
			})
		}
	}
}

func TestAnImmutableSecretIsRecreatedWhenItsValueChanges(t *testing.T) {
	t.Parallel()
	for _, e := range []*engine{crdbus, serverSide} {
		f := newFixture(t, e)
		f.composite(`childResources: [{apiVersion: v1, resource: secrets, updateStrategy: {method: Recreate}}]`)
		for _, value := range []string{"b2xk", "bmV3"} {
			f.setParent(`sync: {children: [{` + secret + `, metadata: {name: a}, immutable: true, data: {k: ` + value + `}}]}`)
			f.expect(f.ref(secret, "a"), `data: {k: `+value+`}`)
		}
	}
}

func TestPrunedFieldsAreWrittenOnceAndAgainWhenTheSchemaHasThem(t *testing.T) {
	f := parallel(t)
	lates := f.lates()
	for field, crd := range map[string]testbed.CRD{"status": f.things, "spec": lates} {
		crd.Spec.Versions[0].Schema.OpenAPIV3Schema.Properties = map[string]apiextensionsv1.JSONSchemaProps{
			field: {Type: "object", Properties: map[string]apiextensionsv1.JSONSchemaProps{"kept": {Type: "integer"}}},
		}
	}
	cluster.Install(t, lates)
	f.composite(`childResources: [{$LATES, updateStrategy: {method: InPlace}}], resyncPeriodSeconds: 1`)
	f.setParent(`sync: {status: {kept: 1, pruned: 1}, children: [{$LATE, metadata: {name: a}, spec: {kept: 1, pruned: 1}}]}`)
	child := f.expect(f.ref("$LATE", "a"), `spec: {kept: 1, pruned: null}`)
	f.expect(f.parent, `status: {kept: 1, pruned: null}`)
	f.expectRest()
	f.patchStatus(f.parent, `kept: 2`)
	f.expect(f.parent, `status: {kept: 1}`)

	cluster.Install(t, testbed.NewCRDIn(f.things.Spec.Group, "Thing"), f.lates())
	f.expect(f.parent, `status: {pruned: 1}`)
	f.expect(child, `spec: {pruned: 1}`)
}

func TestAChildInAnotherVersionOfADeclaredKindIsUpdatedNotReplaced(t *testing.T) {
	f := parallel(t)
	cluster.Install(t, f.lates().WithVersion("v2"))
	f.composite(`childResources: [{$LATES, updateStrategy: {method: InPlace}}]`)
	f.setParent(`sync: {children: [{$LATE, metadata: {name: a}}]}`)
	a := f.expect(f.ref("$LATE", "a"), "")
	f.setParent(`sync: {children: [{apiVersion: $ID.example.com/v2, kind: Late, metadata: {name: a}, spec: {v: 2}}]}`)
	f.expect(a, `spec: {v: 2}, metadata: {uid: "`+string(a.GetUID())+`"}`)
}
