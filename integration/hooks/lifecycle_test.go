package hooks

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/hooks/crds"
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

// replacedControllerFinalizes deletes and creates a controller, as kubectl replace --force does.
func replacedControllerFinalizes(f *fixture) {
	f.finalizedParent()
	f.remove(f.parent)
	f.expectCall("finalize", `finalizing: true`)
	f.remove(f.controller)
	if !f.engine.peer {
		f.expectEvent(f.controller, "Stopped", "")
	}
	testbed.Consistently(f, quiet, func() error {
		_, err := f.check(f.parent, `metadata: {finalizers: [metacontroller.io/compositecontroller-$ID]}`)
		return err
	})
	f.composite(`hooks: {$SYNC, $FINALIZE}`)
	f.checkpoint()
	f.patch(f.parent, `spec: {finalize: {finalized: true}}`)
	cluster.WaitGone(f, f.parent)
}

func TestDeletingAControllerLeavesItsChildrenAndItsRecordGoesWithItsLastFinalizer(t *testing.T) {
	f := parallel(t)
	f.finalizedParent()
	a := f.expect(f.part("a"), "")
	f.remove(f.controller)
	f.expectEvent(f.controller, "Stopped", "")
	f.expectRecord("$ID", true)
	f.patch(f.parent, `metadata: {finalizers: null}`)
	f.expectRecord("$ID", false)
	f.expectUntouched(a)
}

// expectFinalizersLeft waits until status says that the controller has left its finalizer on the parent.
func (f *fixture) expectFinalizersLeft() {
	f.Helper()
	f.status().report(func(own []testbed.ReportedController) bool {
		return len(own) == 1 && own[0].Leftovers != nil && fmt.Sprint(own[0].Leftovers.Objects) == "["+f.id+"/p]"
	})
}

func TestFinalizersAreFoundThoughTheirVersionIsNoLongerServed(t *testing.T) {
	f := parallel(t)
	f.finalizedParent()
	moved := f.things.WithVersion("v2")
	moved.Spec.Versions[0].Served = false
	cluster.Install(t, moved)
	f.expectEvent(f.controller, "WaitingForKind", "not served")
	f.remove(f.controller)
	f.expectFinalizersLeft()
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

// Not parallel: it takes a definition that every other test needs.
func TestTheControllerKindMayLeaveAndReturn(t *testing.T) {
	f := newFixture(t, crdbus)
	f.finalizedParent()
	definition := testbed.CRD{CustomResourceDefinition: &apiextensionsv1.CustomResourceDefinition{}}
	text, err := crds.Files.ReadFile("compositecontrollers.yaml")
	testbed.Must(t, err)
	testbed.Must(t, yaml.Unmarshal(text, definition.CustomResourceDefinition))

	cluster.Uninstall(t, definition)
	f.expectFinalizersLeft()
	cluster.Install(t, definition)
	f.finalizedParent()
	f.sync()
}

func TestReplicasWithTheDocumentedPermissionsShareAController(t *testing.T) {
	t.Parallel()
	pipeline := testbed.NewPipeline(t, cluster)
	f := newFixture(t, &engine{name: pipeline.Namespace})
	group := f.things.Spec.Group
	watcher := cluster.User(t, testbed.Rule("apiextensions.k8s.io", "customresourcedefinitions"), testbed.Rule("apiregistration.k8s.io", "apiservices"),
		testbed.Rule("coordination.k8s.io", "leases"), testbed.Rule(group, "things", "list", "watch"))
	pipeline.As(watcher.Access).StartWatcher(t)
	pipeline.StartDispatcher(t)
	worker := cluster.User(t,
		testbed.Rule("metacontroller.k8s.io", "compositecontrollers", "get", "list", "watch"),
		testbed.Rule("metacontroller.k8s.io", "decoratorcontrollers", "get", "list", "watch"),
		testbed.Rule("", "events", "create", "patch"), testbed.Rule("", "configmaps", "get", "list", "create", "update", "delete"),
		testbed.Rule("example.com", "parts", "get", "list", "create", "update", "delete"), testbed.Rule(group, "things", "get", "list", "update"),
		testbed.Rule(group, "things/status", "update"), testbed.Rule(group, "things/finalizers", "update"))
	var replicas []*process.Process
	for range 2 {
		replicas = append(replicas, pipeline.As(worker.Access).Spawn(t, testbed.Crdbus(t), "worker", "--deferred=false", "--target-label-selector=engine="+f.engine.name))
	}

	f.composite(`hooks: {$SYNC, $FINALIZE}`)
	f.expectEvent(f.controller, "WaitingForKind", "parts.example.com (")
	f.setParent(`sync: {children: [{$PART, metadata: {name: a}}]}`)
	f.expectNoCalls()
	watcher.Grant(t, testbed.Rule("example.com", "parts", "list", "watch"))
	name := f.expand("CompositeController/$ID/things.$ID.example.com")
	pipeline.WaitController(t, name, func(c protocol.ControllerStatus) bool { return c.Workers == 2 })
	f.expect(f.part("a"), "")

	replicas[0].Kill()
	f.setParent(`sync: {children: [{$PART, metadata: {name: a}, spec: {v: 2}}]}`)
	f.expect(f.part("a"), `spec: {v: 2}`)
	f.remove(f.controller)
	f.expectFinalizersLeft()
	f.patch(f.parent, `metadata: {finalizers: null}`)
	f.expectRecord("$ID", false)
	if _, err := pipeline.Controller(t.Context(), name); err == nil {
		t.Error("the dispatcher still lists the deleted controller")
	}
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
	deleted.expectFinalizersLeft()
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
