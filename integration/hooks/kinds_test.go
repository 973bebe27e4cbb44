package hooks

import (
	"testing"

	"github.com/crdbus/crdbus/integration/testbed"
)

const (
	partAndLate = `sync: {children: [{$PART, metadata: {name: a}}, {$LATE, metadata: {name: a}}]}`
	lateKind    = "lates.$ID.example.com"
)

func TestAControllerWaitsForItsParentAndChildKindsAndNamesThem(t *testing.T) {
	f := parallel(t)
	f.applyController("CompositeController", usualComposite, `childResources: [{$PARTS}, {$LATES}]`)
	f.expectEvent(f.controller, "WaitingForKind", "things.$ID.example.com, which is not installed; and for "+lateKind)
	cluster.Install(t, f.things)
	f.setParent(partAndLate)
	f.expectNoCalls()

	for range 2 {
		cluster.Install(t, f.lates())
		f.expect(f.ref("$LATE", "a"), "")
		cluster.Uninstall(t, f.lates())
	}
	f.expectEvent(f.controller, "Started", "")
	f.expectNow(f.part("a"), "")
}

// noCallWithoutAChildKind has a parent that is being deleted, which no gate holds, and of which the
// controller has nothing to finalize.
func noCallWithoutAChildKind(f *fixture) {
	cluster.Install(f, f.things)
	f.setParent(``)
	f.patch(f.parent, `metadata: {finalizers: [example.com/other]}`)
	f.remove(f.parent)
	for _, hooks := range []string{`$SYNC`, `$SYNC, $FINALIZE`} {
		f.applyController("CompositeController", usualComposite, `childResources: [{$LATES}], hooks: {`+hooks+`}`)
		if !f.engine.peer {
			f.expectEvent(f.parent, "WaitingForKind", lateKind)
		}
		f.expectNoCalls()
	}
	if calls := f.callsTo("finalize"); len(calls) > 0 {
		f.Errorf("finalize was called with %s", encode(calls[0].body))
	}
	cluster.Install(f, f.lates())
	f.expectCall("finalize", `children: {Late.$ID.example.com/v1: {}}`)
}

func TestAnOptionalKindIsEmptyUntilItArrives(t *testing.T) {
	f := parallel(t)
	f.composite(`optional: "` + lateKind + `=Late", childResources: [{$PARTS}, {$LATES}]`)
	f.setParent(partAndLate)
	f.expectCall("sync", `children: {Late.$ID.example.com/v1: {}, Part.example.com/v1: {a: "*"}}`)
	f.expectEvent(f.controller, "Started", "without the optional "+lateKind)
	f.expectRest()
	cluster.Install(t, f.lates())
	f.expectCall("sync", `children: {Late.$ID.example.com/v1: {a: "*"}}`)
	f.expectNoErrors(f.parent, f.controller)
}

func TestAnUndeclaredChildWaitsForItsKindAlone(t *testing.T) {
	f := parallel(t)
	f.composite(``)
	f.setParent(partAndLate)
	f.expect(f.part("a"), "")
	f.expectEvent(f.parent, "WaitingForKind", "Late.$ID.example.com")
	f.expectRest()
	cluster.Install(t, f.lates())
	f.expect(f.ref("$LATE", "a"), "")
	f.expectNoErrors(f.parent)
}

func TestADefinitionAndItsObjectCanBeChildrenOfOneParent(t *testing.T) {
	f := parallel(t)
	f.things = f.things.ClusterScoped()
	f.composite(`childResources: [{apiVersion: apiextensions.k8s.io/v1, resource: customresourcedefinitions}]`)
	f.setParent(`sync: {children: [{$LATE, metadata: {name: a, namespace: $ID}},
		{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: ` + lateKind + `}, spec: ` + encode(f.lates().Spec) + `}]}`)
	f.expect(f.ref("$LATE", "a"), "")
}

func TestARelatedKindIsAwaitedUnlessOptional(t *testing.T) {
	f := parallel(t)
	f.composite(`hooks: {$SYNC, $CUSTOMIZE}`)
	f.setParent(`customize: {relatedResources: [{$LATES}]}`)
	f.expectEvent(f.parent, "WaitingForKind", lateKind)
	f.expectNoCalls()
	cluster.Install(t, f.lates())
	f.expectCall("sync", `related: {Late.$ID.example.com/v1: {}}`)

	cluster.Uninstall(t, f.lates())
	f.composite(`optional: "` + lateKind + `=Late", hooks: {$SYNC, $CUSTOMIZE}`)
	f.expectCall("sync", `related: {Late.$ID.example.com/v1: {}}, controller: {metadata: {annotations: "*"}}`)
	cluster.Install(t, f.lates())
	f.apply(`$LATE, metadata: {name: a}`)
	f.expectCall("sync", `related: {Late.$ID.example.com/v1: {a: "*"}}`)
}

func TestAnUnavailableKindIsNeverShownAsEmpty(t *testing.T) {
	f := parallel(t)
	cluster.Install(t, f.lates().WithVersion("v2"))
	f.composite(`optional: "` + lateKind + `=Late", hooks: {$SYNC, $FINALIZE}, childResources: [{$LATES}]`)
	f.setParent(`sync: {children: [{$LATE, metadata: {name: a}}]}, finalize: {finalized: true}`)
	f.expectCall("sync", `children: {Late.$ID.example.com/v1: {a: "*"}}`)

	unserved := f.lates().WithVersion("v2")
	unserved.Spec.Versions[0].Served = false
	cluster.Install(t, unserved)
	f.expectEvent(f.controller, "WaitingForKind", lateKind+" (version v1 is not served")
	f.remove(f.parent)
	f.expectEvent(f.parent, "WaitingForKind", lateKind)
	if calls := f.callsTo("finalize"); len(calls) > 0 {
		t.Fatalf("finalize was called with %s", encode(calls[0].body["children"]))
	}

	cluster.Install(t, f.lates().WithVersion("v2"))
	cluster.WaitGone(t, f.parent)
	testbed.Must(t, match("", f.callsTo("finalize")[0].body, f.parse(`children: {Late.$ID.example.com/v1: {a: "*"}}`)))
}

func TestFinalizationGoesOnWhenAnUnavailableKindIsRemoved(t *testing.T) {
	f := parallel(t)
	cluster.Install(t, f.lates())
	f.composite(`hooks: {$SYNC, $FINALIZE}, childResources: [{$LATES}]`)
	f.setParent(`finalize: {finalized: true}`)
	f.expect(f.parent, `metadata: {finalizers: "*"}`)
	unserved := f.lates().WithVersion("v2")
	unserved.Spec.Versions[0].Served = false
	cluster.Install(t, unserved)
	f.expectEvent(f.controller, "WaitingForKind", lateKind+" (version v1 is not served")
	f.remove(f.parent)
	f.expectEvent(f.parent, "WaitingForKind", lateKind)
	cluster.Uninstall(t, unserved)
	cluster.WaitGone(t, f.parent)
}

func TestLeavingTheSelectorFinalizesWithoutAKindThatIsGone(t *testing.T) {
	f := parallel(t)
	cluster.Install(t, f.lates())
	f.composite(`parentResource: {$THINGS, labelSelector: {matchExpressions: [{key: retired, operator: DoesNotExist}]}},
		hooks: {$SYNC, $FINALIZE}, childResources: [{$LATES}]`)
	f.setParent(`finalize: {finalized: true}`)
	f.expectCall("sync", `parent: {metadata: {finalizers: "*"}}`)
	cluster.Uninstall(t, f.lates())
	f.expectEvent(f.controller, "WaitingForKind", lateKind)
	f.patch(f.parent, `metadata: {labels: {retired: "yes"}}`)
	f.expect(f.parent, `metadata: {finalizers: null}`)
	f.expectCall("finalize", `children: {Late.$ID.example.com/v1: {}}`)
}

func TestFinalizationWaitsForTheKindOfAKeyThatWasNeverSeen(t *testing.T) {
	t.Parallel()
	for key, fields := range map[string]string{
		"children": `hooks: {$SYNC, $FINALIZE}, childResources: [{$LATES}]`,
		"related":  `hooks: {$SYNC, $FINALIZE, $CUSTOMIZE}`,
	} {
		t.Run(key, func(t *testing.T) {
			f := parallel(t)
			cluster.Install(t, f.things)
			f.setParent(`finalize: {finalized: true}, customize: {relatedResources: [{$LATES}]}`)
			f.patch(f.parent, `metadata: {finalizers: [metacontroller.io/compositecontroller-$ID]}`)
			f.remove(f.parent)
			f.applyController("CompositeController", usualComposite, fields)
			f.expectEvent(f.parent, "WaitingForKind", "crdbus.dev/optional-kinds: "+lateKind+"=KIND")
			f.composite(fields + `, optional: "` + lateKind + `=Late"`)
			cluster.WaitGone(t, f.parent)
			testbed.Must(t, match("", f.callsTo("finalize")[0].body, f.parse(key+`: {Late.$ID.example.com/v1: {}}`)))
		})
	}
}

func TestDeletingTheParentKindFinalizesItsObjects(t *testing.T) {
	f := parallel(t)
	f.composite(`hooks: {$SYNC, $FINALIZE}`)
	f.setParent(`finalize: {finalized: true}`)
	f.expect(f.parent, `metadata: {finalizers: "*"}`)
	cluster.Uninstall(t, f.things)
	f.expectCall("finalize", `finalizing: true`)
	f.expectEvent(f.controller, "WaitingForKind", "things.$ID.example.com")
}

func TestAParentKindWithoutStatusIsReportedUntilItHasOne(t *testing.T) {
	f := parallel(t)
	subresources := f.things.Spec.Versions[0].Subresources
	f.things.Spec.Versions[0].Subresources = nil
	f.composite(``)
	f.setParent(``)
	f.expectEvent(f.controller, "SyncError", "status subresource")
	f.expectNoCalls()
	f.things.Spec.Versions[0].Subresources = subresources
	cluster.Install(t, f.things)
	f.expect(f.parent, `status: {observedGeneration: 1}`)
}
