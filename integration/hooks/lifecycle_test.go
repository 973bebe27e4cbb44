package hooks

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
)

func (f *fixture) finalizedParent() {
	f.Helper()
	f.composite(`hooks: {$SYNC, $FINALIZE}`)
	f.setParent(`sync: {children: [{$PART, metadata: {name: a}}]}`)
	f.expect(f.part("a"), "")
}

// expectRecord waits until the engine's records do, or do not, mention a text.
func (f *fixture) expectRecord(text string, want bool) {
	f.Helper()
	testbed.Eventually(f, func() error {
		var records corev1.ConfigMapList
		if err := cluster.Client.List(f.Context(), &records, client.InNamespace(f.engine.name)); err != nil {
			return err
		}
		if strings.Contains(encode(records), f.expand(text)) != want {
			return fmt.Errorf("%s is in a record: %t", text, !want)
		}
		return nil
	})
}

func TestDeletingAControllerReleasesItsFinalizersAndLeavesTheChildren(t *testing.T) {
	f := parallel(t)
	f.finalizedParent()
	a := f.expect(f.part("a"), "")
	f.patch(f.parent, `metadata: {finalizers: [metacontroller.io/compositecontroller-$ID, example.com/other]}`)
	f.remove(f.controller)
	f.expect(f.parent, `metadata: {finalizers: [example.com/other]}`)
	f.expectUntouched(a)
	f.expectRecord("$ID", false)

	f.finalizedParent()
	f.expect(f.parent, `metadata: {finalizers: [example.com/other, "*"]}`)
}

func TestChangingTheParentKindReleasesTheOldOne(t *testing.T) {
	f := parallel(t)
	f.finalizedParent()
	f.composite(`parentResource: {$LATES}, hooks: {$SYNC, $FINALIZE}`)
	f.expect(f.parent, `metadata: {finalizers: null}`)
}

func TestAControllerThatChangesHandsKeepsItsFinalizers(t *testing.T) {
	f := parallel(t)
	f.finalizedParent()
	f.patch(f.controller, `metadata: {labels: {engine: nobody}}`)
	f.expectEvent(f.controller, "Stopped", "")
	f.setParent(`sync: {children: [{$PART, metadata: {name: a}, spec: {v: 2}}]}`)
	testbed.Consistently(t, quiet, func() error {
		_, err := f.check(f.parent, `metadata: {finalizers: "*"}, status: {observedGeneration: "*"}`)
		_, childErr := f.check(f.part("a"), `spec: null`)
		return errors.Join(err, childErr)
	})
	f.patch(f.controller, `metadata: {labels: {engine: `+serverSide.name+`}}`)
	f.expect(f.part("a"), `spec: {v: 2}, metadata: {annotations: null}`)
}

func TestAnInvalidControllerIsReportedUntilItIsFixed(t *testing.T) {
	f := parallel(t)
	for fields, cause := range map[string]string{
		`hooks: {sync: {webhook: {path: /sync}}}`:              "give either url",
		`optional: lates`:                                      "plural.group=Kind",
		`hooks: {sync: {webhook: {url: $URL, timeout: soon}}}`: "soon",
		`parentResource: {$THINGS, labelSelector: {matchExpressions: [{key: a, operator: Never}]}}`: "labelSelector",
	} {
		f.composite(fields)
		f.expectEvent(f.controller, "CreateError", cause)
	}
	f.finalizedParent()
}

// Everything that happens here happens while crdbus is down, and its bus is empty when it returns.
func TestWhatWentAwayDuringAnOutageIsRemembered(t *testing.T) {
	t.Parallel()
	e := startCrdbus(t, testbed.Unique("engine"))
	deleted, finalizing := newFixture(t, e), newFixture(t, e)
	deleted.finalizedParent()
	related := testbed.NewCRDIn(finalizing.things.Spec.Group, "Cousin")
	cluster.Install(t, finalizing.lates(), related)
	finalizing.composite(`hooks: {$SYNC, $FINALIZE, $CUSTOMIZE}, childResources: [{$LATES}]`)
	finalizing.setParent(`finalize: {finalized: true}, customize: {relatedResources: [{apiVersion: $ID.example.com/v1, resource: cousins}]}`)
	finalizing.expectRecord("Cousin", true)
	e.stop(t)

	deleted.expectNow(deleted.parent, `metadata: {finalizers: "*"}`)
	deleted.remove(deleted.controller)
	cluster.Uninstall(t, finalizing.lates(), related)
	finalizing.remove(finalizing.parent)

	startCrdbus(t, e.name)
	deleted.expect(deleted.parent, `metadata: {finalizers: null}`)
	cluster.WaitGone(t, finalizing.parent)
	finalizing.expectCall("finalize", `children: {Late.$ID.example.com/v1: {}}, related: {Cousin.$ID.example.com/v1: {}}`)
}

func TestAChildThatMetacontrollerWroteIsLeftAsItIs(t *testing.T) {
	f := parallel(t)
	cluster.Install(t, f.things)
	f.setParent(`sync: {children: [{$PART, metadata: {name: a}, spec: {v: "<"}}, {` + secret + `, metadata: {name: a}, stringData: {k: v}}]}`)
	uid := string(f.parent.GetUID())
	existing := func(kind, content string) *unstructured.Unstructured {
		metadata := `name: a, namespace: $ID, labels: {controller-uid: "` + uid + `"}`
		record := " " + encode(f.parse(kind+`, metadata: {`+metadata+`}, `+content)) // equal in content, not in text
		return f.apply(kind + `, ` + content + `, metadata: {` + metadata + `, annotations: {$RECORD: '` + record + `'},
			ownerReferences: [{apiVersion: $ID.example.com/v1, kind: Thing, name: p, controller: true, uid: "` + uid + `"}]}`)
	}
	part, s := existing("$PART", `spec: {v: "<"}`), existing(secret, `stringData: {k: v}`)
	f.composite(`childResources: [{$PARTS, updateStrategy: {method: Recreate}}, {apiVersion: v1, resource: secrets, updateStrategy: {method: Recreate}}]`)
	f.expectRest()
	f.expectUntouched(part, s)
}
