//go:build metacontroller

package hooks

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
)

func startMetacontroller(t testbed.T, name string, flags ...string) *engine {
	t.Helper()
	flags = append(flags, "--discovery-interval=2s", "--target-label-selector", "engine="+name)
	return &engine{name: name, peer: true, HookRunner: testbed.StartMetacontroller(t, cluster.Access, flags...)}
}

func TestMetacontrollerSendsAndWritesTheSame(t *testing.T) {
	compare := func(scenarios map[string]func(*fixture), ours, theirs *engine) {
		for name, play := range scenarios {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				history := func(program string, e *engine) sets.Set[string] {
					facts, checkpoints := sets.New[string](), 0
					t.Run(program, func(t *testing.T) {
						f := newFixture(t, e)
						f.checkpoint = func() {
							checkpoints++
							flatten(facts, fmt.Sprint("checkpoint ", checkpoints), f.snapshot())
						}
						play(f)
					})
					return facts
				}
				if want, got := history("metacontroller", theirs), history("crdbus", ours); !got.Equal(want) {
					t.Errorf("only Metacontroller:\n%s\nonly crdbus:\n%s", strings.Join(sets.List(want.Difference(got)), "\n"), strings.Join(sets.List(got.Difference(want)), "\n"))
				}
			})
		}
	}
	compare(contract, crdbus, startMetacontroller(t, testbed.Unique("engine")))
	compare(serverSideContract, serverSide, startMetacontroller(t, testbed.Unique("engine"), "--apply-strategy=server-side-apply"))
}

// differences shows what Metacontroller does where the manual says that crdbus does otherwise.
var differences = map[string]func(*fixture){
	"a child that cannot be created again is deleted": func(f *fixture) {
		f.composite(`childResources: [{` + configMaps + `, updateStrategy: {method: Recreate}}]`)
		f.desireConfigMap(`k: v`)
		a := f.expect(f.ref(configMap, "a"), "")
		f.desireConfigMap(`"not valid!": v`)
		cluster.WaitGone(f, a)
	},
	"a child whose kind is misspelt is deleted": func(f *fixture) {
		f.composite(`childResources: [{` + configMaps + `}]`)
		f.desireConfigMap(`k: v`)
		a := f.expect(f.ref(configMap, "a"), "")
		f.setParent(`sync: {children: [{apiVersion: v1, kind: Configmap, metadata: {name: a}}]}`)
		cluster.WaitGone(f, a)
	},
	"a child CRD is recreated without its objects": func(f *fixture) {
		late, desire := crdChild(f, "Recreate")
		desire("b")
		cluster.WaitGone(f, late)
	},
	"new elements go to the end of a list": func(f *fixture) {
		f.composite(deploymentsInPlace)
		f.desireInitContainers("second")
		a := f.expect(f.ref(deployment, "a"), "")
		f.desireInitContainers("first", "second")
		f.expect(a, `spec: {template: {spec: {initContainers: [{name: second}, {name: first}]}}}`)
	},
	"a large child is refused": func(f *fixture) {
		f.composite(`childResources: [{` + configMaps + `}]`)
		f.desireConfigMap(`text: ` + longText)
		f.expectEvent(f.parent, "SyncError", "metadata.annotations: Too long")
	},
	"rotated credentials are not taken up": func(f *fixture) {
		rotation(f)("second")
		f.expectCalls(10)
		f.expectNow(f.parent, `status: {observedGeneration: 1}`)
	},
	"a built-in parent is refused": func(f *fixture) {
		f.composite(`parentResource: {apiVersion: v1, resource: namespaces, labelSelector: {matchLabels: {kubernetes.io/metadata.name: $ID}}}`)
		testbed.Consistently(f, 5*quiet, func() error {
			if len(f.callsTo("sync")) > 0 {
				return errors.New("the hook was called")
			}
			return nil
		})
	},
	"a reply of null deletes every child": func(f *fixture) {
		f.composite(``)
		f.setParent(`sync: {children: [{$PART, metadata: {name: a}}]}`)
		a := f.expect(f.part("a"), "")
		f.answer(writing(http.StatusOK, "null"))
		f.setParent(``)
		cluster.WaitGone(f, a)
	},
}

var serverSideDifferences = map[string]func(*fixture){
	"an object in another namespace is taken over, and collected": func(f *fixture) {
		elsewhere := cluster.Namespace(f)
		theirs := f.apply(configMap + `, metadata: {name: a, namespace: ` + elsewhere + `}, data: {theirs: a}`)
		f.composite(``)
		f.setParent(`sync: {children: [{` + configMap + `, metadata: {name: a, namespace: ` + elsewhere + `}}]}`)
		testbed.Eventually(f, func() error {
			if _, err := f.check(theirs, `data: {theirs: a}`); err == nil {
				return errors.New("it is still there")
			}
			return nil
		})
	},
}

func TestMetacontrollerDiffersAsTheManualSays(t *testing.T) {
	for strategy, scenarios := range map[string]map[string]func(*fixture){"dynamic-apply": differences, "server-side-apply": serverSideDifferences} {
		theirs := startMetacontroller(t, testbed.Unique("engine"), "--apply-strategy", strategy)
		for name, play := range scenarios {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				play(newFixture(t, theirs))
			})
		}
	}
}

func TestMetacontrollerIsNoticedWhenBothServeAController(t *testing.T) {
	for _, strategy := range []string{"dynamic-apply", "server-side-apply"} {
		t.Run(strategy, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, startMetacontroller(t, testbed.Unique("engine"), "--apply-strategy", strategy))
			f.composite(``)
			f.setParent(`sync: {children: [{$PART, metadata: {name: a}, spec: {v: 1}}]}`)
			f.expect(f.parent, `status: {observedGeneration: 1}`)
			ours := startCrdbus(t, f.engine.name, "--apply-strategy", strategy)
			f.status().expectState("Running")

			// Whichever program is quicker makes a write, and only Metacontroller's leave a sign.
			nextSecond()
			release := ours.api.HoldWatches(f.id)
			f.setParent(`sync: {children: [{$PART, metadata: {name: a}, spec: {v: 2}}]}`)
			f.expect(f.parent, `status: {observedGeneration: 2}`)
			release()
			f.status().expectState("Running", "OtherWriter")
		})
	}
}

// snapshot holds the latest request to each hook in use and the objects of the namespace.
func (f *fixture) snapshot() any {
	f.Helper()
	f.sync()
	f.sync() // whatever the first one wrote is now in the requests
	state := object{}
	hooks := []string{"sync", "customize"}
	if len(f.callsTo("finalize")) > 0 {
		hooks[0] = "finalize"
	}
	for _, hook := range hooks {
		if calls := f.callsTo(hook); len(calls) > 0 {
			state[hook] = calls[len(calls)-1].body
		}
	}
	state["parent"] = f.expect(f.parent, "").Object
	for _, kind := range []string{"$PART", configMap, secret, "apiVersion: metacontroller.k8s.io/v1alpha1, kind: ControllerRevision"} {
		list := &unstructured.UnstructuredList{Object: f.parse(kind + "List")}
		testbed.Must(f, cluster.Client.List(f.Context(), list, client.InNamespace(f.id)))
		for _, item := range list.Items {
			if item.GetName() != "kube-root-ca.crt" {
				state[item.GetKind()+" "+item.GetName()] = item.Object
			}
		}
	}
	text := strings.NewReplacer(f.id, "ID", f.url, "URL", f.engine.name, "ENGINE").Replace(encode(state))
	var normalised object
	testbed.Must(f, json.Unmarshal([]byte(accidents.ReplaceAllString(text, "_")), &normalised))
	return normalised
}

// accidents are UIDs, times, the hashes of revision names, which cover a UID, and the marks of sync.
var accidents = regexp.MustCompile(`[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|\d{4}-\d\d-\d\dT[\d:]{8}Z|[0-9a-f]{40}|mark-[a-z0-9]{8}`)

// flatten adds a line for each leaf of value, apart from what the API server notes about writes.
func flatten(facts sets.Set[string], path string, value any) {
	parts := object{}
	switch value := value.(type) {
	case object:
		parts = value
	case []any:
		for i, element := range value {
			if strings.Contains(path, "ControllerRevision") && strings.HasSuffix(path, ".names") {
				parts[fmt.Sprint(element)] = element // Metacontroller's order is arbitrary
			} else {
				parts[fmt.Sprint(i)] = element
			}
		}
	}
	for key, part := range parts {
		if key != "resourceVersion" && key != "managedFields" {
			flatten(facts, path+"."+key, part)
		}
	}
	// Metacontroller's copy of the controller gains empty maps and loses empty lists.
	if leaf := encode(value); len(parts) == 0 && (!strings.Contains(path, ".controller.") || leaf != "{}" && leaf != "[]") {
		facts.Insert(path + " = " + leaf)
	}
}

// Each scenario builds its state under one program and returns what to check under the other.
var takeovers = map[string]func(*fixture) (afterwards func()){
	"composite": func(f *fixture) func() {
		f.composite(`hooks: {$SYNC, $FINALIZE}, childResources: [{$PARTS, updateStrategy: {method: Recreate}},
			{apiVersion: apps/v1, resource: deployments, updateStrategy: {method: InPlace}}]`)
		f.setParent(`finalize: {finalized: true}, sync: {status: {s: 1}, children: [{$PART, metadata: {name: a}, spec: {v: "<é&>", f: 1.5}},
			{apiVersion: apps/v1, kind: Deployment, metadata: {name: a}, spec: {selector: {matchLabels: {a: b}},
				template: {metadata: {labels: {a: b}}, spec: {containers: [{name: c, image: i, ports: [{containerPort: 80}]}]}}}}]}`)
		part, workload := f.expect(f.part("a"), ""), f.expect(f.ref(deployment, "a"), "")
		return func() {
			f.expectUntouched(part)
			f.expectNow(workload, fmt.Sprintf(`metadata: {uid: "%s", generation: 1}`, workload.GetUID()))
			f.remove(f.parent)
			cluster.WaitGone(f, f.parent)
			f.expectCall("finalize", `finalizing: true`)
		}
	},
	"decorator": func(f *fixture) func() {
		f.decorator(`hooks: {$SYNC, $FINALIZE}, attachments: [{$PARTS, updateStrategy: {method: Recreate}}]`)
		f.setParent(`sync: {attachments: [{$PART, metadata: {name: a}, spec: {v: 1}}]}`)
		part := f.expect(f.part("a"), "")
		return func() {
			f.expectUntouched(part)
			f.expectNow(f.parent, `metadata: {finalizers: [metacontroller.io/decoratorcontroller-$ID]}`)
		}
	},
	"secret": func(f *fixture) func() {
		f.composite(`childResources: [{apiVersion: v1, resource: secrets, updateStrategy: {method: InPlace}}]`)
		f.setParent(`sync: {children: [{` + secret + `, metadata: {name: a}, data: {k: dg==}}]}`)
		s := f.expect(f.ref(secret, "a"), "")
		return func() {
			f.expectNow(s, `data: {k: dg==}, metadata: {uid: "`+string(s.GetUID())+`"}`)
			if !f.engine.peer {
				f.expectUntouched(s)
			}
		}
	},
	"rollout": func(f *fixture) func() {
		f.rolling("RollingInPlace")
		f.release("v1")
		b, c := f.expect(f.part("b"), ""), f.expect(f.part("c"), "")
		f.release("v2")
		a := f.expect(f.part("a"), `spec: {v: v2}`)
		f.expectClaims("v1=b,c v2=a")
		revisions := f.revisions()
		return func() {
			f.expectUntouched(a, b, c, &revisions[0], &revisions[1])
			if f.engine.peer {
				return // Metacontroller stalls after the first child
			}
			// The same content must get the same name.
			f.remove(&revisions[0])
			f.remove(&revisions[1])
			f.sync()
			if name := f.revisions()[0].GetName(); name != revisions[0].GetName() && name != revisions[1].GetName() {
				f.Errorf("crdbus named the revision %s", name)
			}
		}
	},
	"stalled rollout": func(f *fixture) func() {
		f.rolling("RollingInPlace")
		f.release("v1")
		f.expect(f.part("c"), "")
		f.release("v2")
		f.expect(f.part("a"), `spec: {v: v2}`)
		return func() {
			f.setReady("a", "True")
			f.setReady("b", "True")
			if !f.engine.peer {
				f.expect(f.part("c"), `spec: {v: v2}`)
				f.expectClaims("v2=a,b,c")
			} else {
				f.expectUpdated("RolloutWaiting")
			}
		}
	},
}

func TestMetacontrollerAndCrdbusTakeOverFromEachOther(t *testing.T) {
	for direction, programs := range map[string][2]func(testbed.T, string, ...string) *engine{
		"to crdbus": {startMetacontroller, startCrdbus}, "back": {startCrdbus, startMetacontroller},
	} {
		for _, strategy := range []string{"dynamic-apply", "server-side-apply"} {
			t.Run(direction+"/"+strategy, func(t *testing.T) {
				first := programs[0](t, testbed.Unique("engine"), "--apply-strategy", strategy)
				checks := map[*fixture]func(){}
				for name, prepare := range takeovers {
					f := newFixture(t, first)
					t.Logf("%s is in %s", name, f.id)
					checks[f] = prepare(f)
					f.sync()
				}
				first.stop(t)
				second := programs[1](t, first.name, "--apply-strategy", strategy)
				for f, check := range checks {
					f.engine = second
					f.sync()
					check()
				}
			})
		}
	}
}
