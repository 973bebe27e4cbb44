package hooks

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
)

// installation is a crdbus whose bus the command line can reach.
type installation struct {
	*testbed.Pipeline
	engine *engine
	worker *process.Process
	cli    testbed.CLI
}

func newInstallation(t *testing.T) *installation {
	i := &installation{Pipeline: testbed.NewPipeline(t, cluster)}
	i.engine, i.cli = &engine{name: i.Namespace}, testbed.CLI{Executable: testbed.Crdbus(t), Env: i.Env()}
	i.Start(t)
	i.worker = i.spawnWorker(t)
	return i
}

func (i *installation) spawnWorker(t *testing.T) *process.Process {
	return i.Spawn(t, testbed.Crdbus(t), "worker", "--deferred=false", "--target-label-selector=engine="+i.Namespace)
}

// observed is a fixture that can ask status and why about its controller and its parent.
type observed struct {
	*fixture
	*installation
}

// status can wait for reports of any crdbus, but cannot run commands.
func (f *fixture) status() observed { return observed{fixture: f} }

// report waits until the controllers that have the fixture's name satisfy a condition.
func (o observed) report(condition func([]testbed.ReportedController) bool) (own []testbed.ReportedController) {
	o.Helper()
	testbed.AwaitStatus(o.T, cluster.Access, o.fixture.engine.name, func(report testbed.StatusReport) bool {
		own = slices.DeleteFunc(report.Controllers, func(c testbed.ReportedController) bool { return !strings.Contains(c.Name, "/"+o.id+"/") })
		return condition(own)
	})
	return own
}

// expectState waits until the controller has one part, in a state and with a remedy for just these reasons.
func (o observed) expectState(state string, reasons ...string) testbed.ReportedController {
	o.Helper()
	return o.report(func(own []testbed.ReportedController) bool {
		if len(own) != 1 || string(own[0].State) != state {
			return false
		}
		var got []string
		for _, remedy := range own[0].Remedies {
			got = append(got, remedy.Reason)
		}
		return fmt.Sprint(got) == fmt.Sprint(reasons)
	})[0]
}

// expectFault checks that status and why both give the state and, once, its remedy, which it returns.
func (o observed) expectFault(state, reason, remedyPart string) string {
	o.Helper()
	controller := o.expectState(state, reason)
	remedy := controller.Remedies[0].Action
	testbed.Mentions(o.T, remedy, o.expand(remedyPart))
	if ready := meta.IsStatusConditionTrue(controller.Conditions, "Ready"); ready != (state == "Running") {
		o.Errorf("Ready is %t", ready)
	}
	tree, why := o.cli.Succeeds(o.T, "status", controller.Name), o.why()
	o.T.Log("\n" + tree + why)
	for _, text := range []string{tree, why} {
		if strings.Count(text, "remedy: ") != 1 || !strings.Contains(text, remedy) || state != "Running" && !strings.Contains(text, state) {
			o.Errorf("want %s and the remedy %q, once, in:\n%s", state, remedy, text)
		}
	}
	return remedy
}

func (o observed) why(flags ...string) string {
	o.Helper()
	return o.cli.Succeeds(o.T, append([]string{"why", o.things.Name + "/p", "-n", o.id}, flags...)...)
}

func (o observed) expectHealthy() {
	o.Helper()
	o.expectState("Running")
	o.expect(o.parent, `status: {observedGeneration: "*"}`)
	o.report(func(own []testbed.ReportedController) bool {
		return len(own) == 1 && own[0].Status != nil && own[0].Held == 0 && meta.IsStatusConditionFalse(own[0].Conditions, "Degraded")
	})
	var explanation testbed.Explanation
	testbed.Must(o.T, json.Unmarshal([]byte(o.why("-o", "json")), &explanation))
	if len(explanation.Controllers) != 1 {
		o.Fatalf("why gives %s", encode(explanation))
	}
	if got := explanation.Controllers[0]; got.ControllerState != "Running" || len(got.WaitingFor)+len(got.Problems)+len(got.Missing) > 0 {
		o.Errorf("why gives %s", encode(got))
	}
}

func (o observed) expectForgotten() {
	o.Helper()
	o.report(func(own []testbed.ReportedController) bool { return len(own) == 0 })
}

// misconfigured has a controller with a fault, whose remedy is to write the controller as in fixed.
func misconfigured(fields, state, reason, remedy, fixed string) func(observed) {
	return func(o observed) {
		o.composite(fields)
		o.setParent(``)
		o.expectFault(state, reason, remedy)
		o.composite(fixed)
		o.expectHealthy()
	}
}

const (
	editIt = "`kubectl edit compositecontroller $ID`"
	// The dispatcher gates no controller that has both selectors and a finalize hook.
	selectiveAndFinalizing = `hooks: {$SYNC, $FINALIZE}, parentResource: {$THINGS, labelSelector: {matchExpressions: [{key: a, operator: DoesNotExist}]}}, `
)

// awaitsLates has a controller that waits for a child kind, and installs that.
func awaitsLates(fields string) func(observed) {
	return func(o observed) {
		o.composite(fields + `childResources: [{$LATES}]`)
		o.setParent(``)
		o.expectFault("Waiting", "NotInstalled", "install the CRD "+lateKind)
		cluster.Install(o.T, o.lates())
		o.expectHealthy()
	}
}

var statusScenarios = map[string]func(observed){
	"an invalid URL":     misconfigured(`hooks: {sync: {webhook: {url: nonsense}}}`, "Stopped", "CannotStart", editIt, ``),
	"an invalid timeout": misconfigured(`hooks: {sync: {webhook: {url: $URL, timeout: soon}}}`, "Stopped", "CannotStart", editIt, ``),
	"no webhook":         misconfigured(`hooks: {sync: {}}`, "Stopped", "NoHook", editIt, ``),
	"a singular child": misconfigured(`childResources: [{apiVersion: apps/v1, resource: deployment}]`,
		"Waiting", "Misnamed", "its plural is deployments", deploymentsInPlace),
	"a singular parent": misconfigured(`parentResource: {apiVersion: $ID.example.com/v1, resource: Thing}`, "Waiting", "Misnamed", "its plural is things", ``),
	"a built-in kind in the wrong group": misconfigured(`childResources: [{apiVersion: v1, resource: deployments}]`,
		"Waiting", "NotInstalled", "correct its group and name", deploymentsInPlace),
	"a built-in kind in the wrong version": misconfigured(`childResources: [{apiVersion: apps/v1beta1, resource: deployments}]`,
		"Waiting", "VersionNotServed", "move the controller", deploymentsInPlace),
	"a missing child kind":              awaitsLates(``),
	"a missing child kind with no gate": awaitsLates(selectiveAndFinalizing),
	"a working controller is broken, and then deleted": func(o observed) {
		o.composite(``)
		o.setParent(``)
		o.expectHealthy()
		o.composite(`hooks: {sync: {webhook: {url: nonsense}}}`)
		o.expectFault("Stopped", "CannotStart", editIt)
		o.remove(o.controller)
		o.expectForgotten()
	},
	"a child's Kind in the wrong case": func(o observed) {
		o.composite(``)
		o.setParent(`sync: {children: [{apiVersion: example.com/v1, kind: part, metadata: {name: a}}]}`)
		o.expectFault("Running", "Misnamed", "its Kind is Part")
		o.setParent(`sync: {children: [{$PART, metadata: {name: a}}]}`)
		o.expectHealthy()
	},
	"a name too long for its finalizer": func(o observed) {
		o.id += strings.Repeat("x", 44-len(o.id))
		o.composite(`hooks: {$SYNC, $FINALIZE}`)
		testbed.Mentions(o.T, o.expectState("Stopped", "NameTooLong").Remedies[0].Action, "at most 43 characters")
	},
	"no parent kind": func(o observed) {
		o.composite(`parentResource: {apiVersion: "", resource: things}`)
		o.setParent(``)
		o.expectState("Stopped", "CannotStart")
		o.composite(``)
		o.expectHealthy()
	},
	"missing credentials": func(o observed) {
		o.composite(`hooks: {sync: {webhook: {url: $URL/sync, authorization: {secretRef: {name: token, namespace: $ID, key: k}}}}}`)
		o.setParent(``)
		o.expectFault("Stopped", "CannotStart", "create the Secret")
		o.apply(secret + `, metadata: {name: token}, stringData: {k: v}`)
		o.expectHealthy()
	},
	"no status subresource": func(o observed) {
		subresources := o.things.Spec.Versions[0].Subresources
		o.things.Spec.Versions[0].Subresources = nil
		o.composite(``)
		o.setParent(``)
		o.expectFault("Stopped", "NoStatusSubresource", "add `subresources: {status: {}}` to version v1 of the CRD things.$ID.example.com")
		o.things.Spec.Versions[0].Subresources = subresources
		cluster.Install(o.T, o.things)
		o.expectHealthy()
	},
	"a cluster-scoped parent that rolls": func(o observed) {
		o.things = o.things.ClusterScoped()
		misconfigured(`childResources: [{$PARTS, updateStrategy: {method: RollingInPlace}}]`, "Stopped", "CannotRoll", "InPlace", ``)(o)
	},
	"absent optional kinds": func(o observed) {
		o.composite(`optional: "` + lateKind + `=Late, cousins.$ID.example.com=Cousin", hooks: {$SYNC, $CUSTOMIZE}, childResources: [{$LATES}]`)
		o.setParent(`customize: {relatedResources: [{apiVersion: $ID.example.com/v1, resource: cousins}]}`)
		o.expectHealthy()
		testbed.Mentions(o.T, o.cli.Succeeds(o.T, "status", o.expectState("Running").Name), "held 0", "the controller works without it")
	},
	"finalizers are released by the printed command": func(o observed) {
		o.finalizedParent()
		cluster.Apply(o.T, o.things.Object(o.id, "idle", nil))
		o.expect(o.things.Object(o.id, "idle", nil), `metadata: {finalizers: "*"}`)
		name := o.expectState("Running").Name
		testbed.Mentions(o.T, o.cli.Fails(o.T, "forget", name, "--release-finalizers"), "has not left finalizers")
		o.patch(o.parent, `metadata: {finalizers: [metacontroller.io/compositecontroller-$ID, example.com/other]}`)
		o.remove(o.controller)

		remedy := o.expectFault("Stopped", "FinalizersLeft", "create it again")
		testbed.Mentions(o.T, o.cli.Succeeds(o.T, "status", name), "compositecontroller-"+o.id+": 2 objects", o.id+"/p", o.id+"/idle")
		testbed.Mentions(o.T, o.cli.Fails(o.T, "forget", name), "--release-finalizers")
		command := regexp.MustCompile("`crdbus (.*)`").FindStringSubmatch(remedy)[1]
		testbed.Mentions(o.T, o.cli.Succeeds(o.T, strings.Fields(command)...), o.id+"/p", o.id+"/idle")
		o.expectNow(o.parent, `metadata: {finalizers: [example.com/other]}`)
		o.expectForgotten()
		o.expectRecord("$ID", false)
	},
	"finalizers are released by the controller's return": func(o observed) {
		o.finalizedParent()
		o.composite(`parentResource: {$LATES}, hooks: {$SYNC, $FINALIZE}`)
		o.report(func(own []testbed.ReportedController) bool { return len(own) == 2 && own[1].Leftovers != nil })
		testbed.Mentions(o.T, o.why(), "no longer serves things.", "give it that kind again")
		o.patch(o.parent, `spec: {finalize: {finalized: true}}`)
		o.remove(o.parent)
		o.composite(`hooks: {$SYNC, $FINALIZE}`)
		cluster.WaitGone(o.T, o.parent)
		o.expectCall("finalize", `finalizing: true`)
		o.expectState("Running")
	},
}

func TestStatusAndWhyGiveAHookControllersTrueStateAndARemedyThatWorks(t *testing.T) {
	t.Parallel()
	i := newInstallation(t)
	for name, play := range statusScenarios {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			play(observed{newFixture(t, i.engine), i})
		})
	}
}

func TestStatusShowsWhatAWorkerMayNotList(t *testing.T) {
	t.Parallel()
	pipeline := testbed.NewPipeline(t, cluster)
	pipeline.Start(t)
	f := newFixture(t, &engine{name: pipeline.Namespace})
	cli, group := testbed.CLI{Executable: testbed.Crdbus(t), Env: pipeline.Env()}, f.things.Spec.Group
	rules := []rbacv1.PolicyRule{
		testbed.Rule("metacontroller.k8s.io", "decoratorcontrollers"), testbed.Rule("", "events"), testbed.Rule("", "configmaps"), testbed.Rule("example.com", "parts"),
	}
	user := cluster.User(t, rules...)
	pipeline.As(user.Access).Spawn(t, testbed.Crdbus(t), "worker", "--deferred=false", "--target-label-selector=engine="+f.engine.name)

	all := (&fixture{T: t, engine: f.engine, id: "_all"}).status()
	remedy := all.expectState("Stopped", "CannotListControllers").Remedies[0].Action
	testbed.Mentions(t, remedy, "get, list and watch compositecontrollers.metacontroller.k8s.io")
	rules = append(rules, testbed.Rule("metacontroller.k8s.io", "compositecontrollers", "get", "list", "watch"))
	user.SetRules(t, append(rules, testbed.Rule(group, "*"))...)
	all.expectForgotten()
	f.finalizedParent()

	// A controller is often deleted together with the role that was made for it.
	user.SetRules(t, rules...)
	f.remove(f.controller)
	name := f.status().expectState("NoWorker", "NoWorker").Name
	testbed.Consistently(t, quiet, func() error {
		_, err := pipeline.Controller(t.Context(), name)
		return err
	})
	testbed.Mentions(t, cli.Succeeds(t, "forget", name), "compositecontroller-"+f.id, f.id+"/p")
}

// nextSecond passes the second of a write, which is all that managedFields tell of its time.
func nextSecond() { time.Sleep(time.Until(time.Now().Truncate(time.Second).Add(time.Second))) }

func TestAnotherWriterOfTheChildrenIsNamed(t *testing.T) {
	t.Parallel()
	i := newInstallation(t)
	o := observed{newFixture(t, i.engine), i}
	write := func(manager, fields string) {
		patch := client.RawPatch(types.MergePatchType, []byte(encode(o.parse(fields))))
		testbed.Must(t, cluster.Client.Patch(t.Context(), o.part("a"), patch, client.FieldOwner(manager)))
	}
	o.composite(`childResources: [{$PARTS}]`)
	o.setParent(`sync: {children: [{$PART, metadata: {name: a}}]}`)
	o.expect(o.part("a"), "")

	// A person may edit a child, and another program's decorator may label it.
	nextSecond()
	write("kubectl-edit", `spec: {edited: true}`)
	write("metacontroller", `metadata: {labels: {decorated: "yes"}}`)
	o.sync()
	o.expectHealthy()

	write("metacontroller", `metadata: {annotations: {$RECORD: "{}"}}`)
	o.expectFault("Running", "OtherWriter", "stop that program")
	o.expectEvent(o.controller, "OtherWriter", `"metacontroller" wrote Part $ID/a`)

	// What it wrote before a takeover says nothing of the present.
	testbed.Must(t, i.worker.Terminate(t.Context()))
	i.spawnWorker(t)
	o.sync()
	o.expectHealthy()
	testbed.Consistently(t, quiet, func() error {
		status, err := i.Controller(t.Context(), o.expand("CompositeController/$ID/things.$ID.example.com"))
		if len(status.Problems) > 0 {
			err = errors.New(encode(status.Problems))
		}
		return err
	})
}
