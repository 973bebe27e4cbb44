package hooks

import (
	"testing"

	"github.com/crdbus/crdbus/integration/testbed"
)

// contract holds the scenarios that Metacontroller passes too. make compare-metacontroller plays
// them on both programs.
var contract = map[string]func(*fixture){
	"children follow the hook":                childrenFollowTheHook,
	"update methods":                          updateMethods,
	"a cluster-scoped parent":                 clusterScopedParent,
	"orphans are adopted and strays released": adoptionAndRelease,
	"selectors are enforced":                  selectorsAreEnforced,
	"an undeclared child is created":          undeclaredChild,
	"deleting a parent finalizes it":          finalizeOnDeletion,
	"leaving the selector finalizes a parent": finalizeOnLeaving,
	"a spec change restarts the controller":   specChange,
	"a decorator":                             decoration,
	"a decorator finalizes":                   decoratorFinalizes,
	"related objects in v1":                   relatedInV1,
	"related objects in v2":                   relatedInV2,
	"the first revision":                      firstRevision,
	"timers":                                  timers,
	"status changes can be ignored":           ignoredStatusChanges,
	"ETags":                                   etags,
	"failures and Retry-After":                failuresAreRetried,
	"TLS and credentials":                     credentials,
	"strict replies":                          strictReplies,
	"a resync period caps the back-off":       periodCapsBackoff,
	"a timer caps the back-off of a child":    timerCapsBackoffOfAChild,
	"taken names":                             takenNames(false),
	"a child that its parent cannot own":      clusterScopedChildOfANamespacedParent,
	"a replaced controller finalizes":         replacedControllerFinalizes,
	"no call without a child kind":            noCallWithoutAChildKind,
}

// serverSideContract is played under --apply-strategy=server-side-apply.
var serverSideContract = map[string]func(*fixture){
	"server-side apply":                    serverSideApply,
	"server-side apply's methods":          updateMethods,
	"server-side apply's undeclared child": serverSideUndeclaredChild,
	"server-side apply's taken names":      takenNames(true),
}

func TestContract(t *testing.T) {
	t.Parallel()
	for e, scenarios := range map[*engine]map[string]func(*fixture){crdbus: contract, serverSide: serverSideContract} {
		for name, play := range scenarios {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				play(newFixture(t, e))
			})
		}
	}
}

const (
	configMap = "apiVersion: v1, kind: ConfigMap"
	secret    = "apiVersion: v1, kind: Secret"
	ownedByP  = "ownerReferences: [{kind: Thing, name: p, controller: true, blockOwnerDeletion: true}]"
)

func childrenFollowTheHook(f *fixture) {
	f.composite(`childResources: [{$PARTS}, {apiVersion: v1, resource: configmaps}]`)
	f.setParent(`sync: {status: {a: 1}, children: [
		{$PART, metadata: {name: a}, spec: {v: first}}, {$PART, metadata: {name: b}}, {$PART, metadata: {name: a}, spec: {v: "<last>", big: 4294967297}}]}`)
	uid := string(f.parent.GetUID())
	a := f.expect(f.part("a"), `spec: {v: "<last>"}, metadata: {`+ownedByP+`, labels: {controller-uid: "`+uid+`"}, annotations: {$RECORD:
		'{"apiVersion":"example.com/v1","kind":"Part","metadata":{"labels":{"controller-uid":"`+uid+`"},"name":"a","namespace":"$ID"},"spec":{"big":4294967297,"v":"\u003clast\u003e"}}'}}`)
	latest := f.expectCall("sync", `finalizing: false, related: {}, controller: {metadata: {name: $ID}},
		parent: {status: {a: 1, observedGeneration: 1}, metadata: {managedFields: "*"}},
		children: {ConfigMap.v1: {}, Part.example.com/v1: {a: {metadata: {managedFields: "*"}}, b: "*"}}`)
	if latest.header.Get("Content-Type") != "application/json" || len(latest.body) != 5 {
		f.Errorf("got %+v", latest)
	}
	f.checkpoint()

	f.remove(a)
	f.expect(a, `spec: {v: "<last>"}`)
	f.setParent(`sync: {}`)
	f.expectCall("sync", `children: {Part.example.com/v1: {}}, parent: {status: {a: null, observedGeneration: 2}}`)
	f.checkpoint()
}

func updateMethods(f *fixture) {
	f.composite(`childResources: [{$PARTS, updateStrategy: {method: InPlace}},
		{apiVersion: v1, resource: configmaps, updateStrategy: {method: Recreate}}, {apiVersion: v1, resource: serviceaccounts}]`)
	desire := func(value, more string) {
		f.setParent(`sync: {children: [{$PART, metadata: {name: in-place}, spec: {v: ` + value + more + `}},
			{` + configMap + `, metadata: {name: recreate}, data: {v: ` + value + `}},
			{apiVersion: v1, kind: ServiceAccount, metadata: {name: on-delete, labels: {v: ` + value + `}}}]}`)
	}
	desire("old", ", dropped: 1")
	inPlace := f.expect(f.part("in-place"), "")
	recreate := f.expect(f.ref(configMap, "recreate"), "")
	onDelete := f.expect(f.ref("apiVersion: v1, kind: ServiceAccount", "on-delete"), "")
	f.patch(inPlace, `spec: {theirs: 1}`)

	desire("new", "")
	f.expect(inPlace, `metadata: {uid: "`+string(inPlace.GetUID())+`"}, spec: {v: new, theirs: 1, dropped: null}`)
	if f.expect(recreate, `data: {v: new}`).GetUID() == recreate.GetUID() {
		f.Error("a Recreate child was updated in place")
	}
	f.sync()
	f.expectUntouched(onDelete)

	f.patch(inPlace, `spec: {v: drifted}`)
	f.patch(recreate, `data: {v: drifted}`)
	f.remove(onDelete)
	f.expect(inPlace, `spec: {v: new}`)
	f.expect(recreate, `data: {v: new}`)
	f.expect(onDelete, `metadata: {labels: {v: new}}`)
	f.checkpoint()
}

func serverSideApply(f *fixture) {
	f.composite(``)
	f.setParent(`sync: {children: [{$PART, metadata: {name: a}, spec: {v: 1}, status: {s: 1}}]}`)
	a := f.expect(f.part("a"), `status: null, metadata: {`+ownedByP+`, annotations: null, managedFields: [{manager: metacontroller, operation: Apply}]}`)
	f.patch(a, `metadata: {annotations: {$RECORD: "{}"}}, spec: {v: 2}`)
	f.expect(a, `metadata: {annotations: null}, spec: {v: 1}`)
	f.checkpoint()
}

func clusterScopedParent(f *fixture) {
	f.things = f.things.ClusterScoped()
	f.composite(`childResources: [{$PARTS}, {apiVersion: rbac.authorization.k8s.io/v1, resource: clusterroles}]`)
	f.setParent(`sync: {children: [{$PART, metadata: {name: a, namespace: $ID}},
		{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: $ID}}]}`)
	f.expectCall("sync", `children: {Part.example.com/v1: {$ID/a: "*"}, ClusterRole.rbac.authorization.k8s.io/v1: {$ID: "*"}}`)
	f.checkpoint()
}

func adoptionAndRelease(f *fixture) {
	const mine = "labels: {app: mine}"
	early := f.apply(`$PART, metadata: {name: early, ` + mine + `}`)
	owner := f.apply(configMap + `, metadata: {name: owner}`)
	theirs := f.apply(`$PART, metadata: {name: theirs, ` + mine + `,
		ownerReferences: [{` + configMap + `, name: owner, controller: true, uid: "` + string(owner.GetUID()) + `"}]}`)
	f.composite(`generateSelector: false, childResources: [{$PARTS}]`)
	f.setParent(`selector: {matchLabels: {app: mine}}, sync: {children: [{$PART, metadata: {name: early, ` + mine + `}}]}`)
	f.expect(early, `metadata: {`+ownedByP+`, uid: "`+string(early.GetUID())+`"}`)
	f.sync()

	// An orphan that appears later is adopted, and then deleted because it is not desired.
	cluster.WaitGone(f, f.apply(`$PART, metadata: {name: late, `+mine+`}`))

	f.patch(early, `metadata: {labels: {app: other}}`)
	f.expect(early, `metadata: {ownerReferences: null}`)
	f.expectCall("sync", `children: {Part.example.com/v1: {}}`)
	f.expectUntouched(theirs)
	f.checkpoint()
}

func selectorsAreEnforced(f *fixture) {
	f.composite(`generateSelector: false`)
	f.setParent(`sync: {}`)
	f.expectEvent(f.parent, "SyncError", "selector")
	f.expectNoCalls()

	f.setParent(`selector: {matchExpressions: [{key: app, operator: Exists}]},
		sync: {children: [{$PART, metadata: {name: good, labels: {app: a}}}, {$PART, metadata: {name: bad}}]}`)
	f.expectEvent(f.parent, "SyncError", "bad")
	f.expectAbsent(f.part("good"))
	f.expectNow(f.parent, `status: null`)
	f.checkpoint()
}

func undeclaredChild(f *fixture) {
	f.composite(`childResources: []`)
	f.setParent(`sync: {children: [{$PART, metadata: {name: a}}]}`)
	a := f.expect(f.part("a"), `metadata: {`+ownedByP+`}`)
	f.remove(a)
	f.sync()
	f.expect(a, "")
	f.expectCall("sync", `children: {}`)
	f.checkpoint()
}

func finalizeOnDeletion(f *fixture) {
	const finalizer = "finalizers: [metacontroller.io/compositecontroller-$ID]"
	f.composite(`hooks: {$SYNC, $FINALIZE}`)
	f.setParent(`sync: {children: [{$PART, metadata: {name: a}}]}, finalize: {children: [{$PART, metadata: {name: cleanup}}]}`)
	f.expect(f.part("a"), "")
	testbed.Must(f, match("first call", f.callsTo("sync")[0].parent(), f.parse(`metadata: {`+finalizer+`}`)))

	f.remove(f.parent)
	f.expectCall("finalize", `finalizing: true, children: {Part.example.com/v1: {a: null, cleanup: "*"}}, parent: {metadata: {`+finalizer+`}}`)
	f.checkpoint()

	f.patch(f.parent, `spec: {finalize: {finalized: true}}`)
	cluster.WaitGone(f, f.parent)
}

func finalizeOnLeaving(f *fixture) {
	f.composite(`parentResource: {$THINGS, labelSelector: {matchLabels: {managed: "yes"}}}, hooks: {$SYNC, $FINALIZE}`)
	f.expectEvent(f.controller, "Started", "")
	f.setParent(`sync: {children: [{$PART, metadata: {name: a}}]}, finalize: {finalized: true}`)
	f.expectNoCalls()
	f.patch(f.parent, `metadata: {labels: {managed: "yes"}}`)
	a := f.expect(f.part("a"), "")
	f.checkpoint()

	f.patch(f.parent, `metadata: {labels: {managed: "no"}}`)
	cluster.WaitGone(f, a)
	f.expect(f.parent, `metadata: {finalizers: null}`)
	f.expectCall("finalize", `finalizing: true`)
}

func specChange(f *fixture) {
	f.composite(`hooks: {$SYNC, $FINALIZE}`)
	f.setParent(`sync: {children: [{$PART, metadata: {name: a}}]}`)
	f.expectCall("sync", `children: {Part.example.com/v1: {a: "*"}}, parent: {metadata: {finalizers: "*"}}`)

	f.composite(`hooks: {sync: {version: v2, webhook: {url: $URL/sync}}}`)
	f.expectCall("sync", `children: {Part.example.com/v1: {a: null, $ID/a: "*"}}, parent: {metadata: {finalizers: null}}, controller: {metadata: {generation: 2}}`)
	for _, reason := range []string{"Starting", "Started", "Stopping", "Stopped"} {
		f.expectEvent(f.controller, reason, "$ID")
	}
	f.checkpoint()
}
