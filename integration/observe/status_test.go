package observe_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/discovery"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/yaml"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/controllerstatus"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/watcher"
	"github.com/crdbus/crdbus/workers"
)

func running(status protocol.ControllerStatus) bool {
	return status.State == protocol.ControllerRunning
}

func inState(state protocol.ControllerState) func(testbed.ReportedController) bool {
	return func(controller testbed.ReportedController) bool { return controller.State == state }
}

// troubledKinds puts one kind of a group into each state that makes a controller wait.
func troubledKinds(t *testing.T, cluster *testbed.Cluster, group, namespace string) map[string]testbed.CRD {
	t.Helper()
	kinds := map[string]testbed.CRD{"forbidden": testbed.NewCRD("Forbidden")}
	for _, name := range []string{"Healthy", "Absent", "Pending", "Unserved", "Unconverted", "Doomed", "Large"} {
		kinds[strings.ToLower(name)] = testbed.NewCRDIn(group, name)
	}
	cluster.Install(t, kinds["healthy"], kinds["forbidden"], kinds["unserved"], kinds["unconverted"], kinds["doomed"], kinds["large"])
	kinds["unserved"] = testbed.NewCRDIn(group, "Unserved")
	kinds["unserved"].Spec.Versions[0].Name = "v2"

	kinds["pending"].Spec.Names.ShortNames = []string{kinds["healthy"].Spec.Names.Plural}
	testbed.Must(t, cluster.Client.Create(t.Context(), kinds["pending"].DeepCopy()))

	cluster.Apply(t, kinds["large"].Object(namespace, "a", map[string]any{"text": strings.Repeat("x", 1_200_000)}))

	cluster.Apply(t, kinds["unconverted"].Object(namespace, "a", nil))
	converting := kinds["unconverted"].WithVersion("v2")
	converting.Spec.Conversion = &apiextensionsv1.CustomResourceConversion{
		Strategy: apiextensionsv1.WebhookConverter,
		Webhook: &apiextensionsv1.WebhookConversion{
			ConversionReviewVersions: []string{"v1"},
			ClientConfig:             &apiextensionsv1.WebhookClientConfig{URL: new("https://" + testbed.FreeAddress(t))},
		},
	}
	cluster.Apply(t, converting.CustomResourceDefinition)
	kinds["unconverted"] = testbed.NewCRDIn(group, "Unconverted")
	kinds["unconverted"].Spec.Versions[0].Name = "v2"

	stuck := kinds["doomed"].Object(namespace, "a", nil)
	stuck.SetFinalizers([]string{"example.com/stuck"})
	cluster.Apply(t, stuck)
	testbed.Must(t, cluster.Client.Delete(t.Context(), kinds["doomed"].DeepCopy()))
	return kinds
}

// kubectlRow returns the cells that `kubectl get controllers.crdbus.dev` shows for an object.
func kubectlRow(t *testing.T, cluster *testbed.Cluster, name string) string {
	t.Helper()
	client, err := discovery.NewDiscoveryClientForConfig(cluster.Config)
	testbed.Must(t, err)
	data, err := client.RESTClient().Get().AbsPath("/apis/crdbus.dev/v1alpha1/controllers", name).
		SetHeader("Accept", "application/json;as=Table;v=v1;g=meta.k8s.io").DoRaw(t.Context())
	var table metav1.Table
	testbed.Must(t, errors.Join(err, json.Unmarshal(data, &table)))
	return fmt.Sprint(table.Rows[0].Cells)
}

func TestStatusTellsEveryWaitingReasonApart(t *testing.T) {
	t.Parallel()
	cluster := installed(t)
	p := testbed.NewPipeline(t, cluster)
	group := testbed.NewCRD("Any").Spec.Group
	kinds := troubledKinds(t, cluster, group, p.Namespace)
	healthy := kinds["healthy"]
	for _, name := range []string{"a", "b", "c"} {
		cluster.Apply(t, healthy.Object(p.Namespace, name, map[string]any{"provider": "nobody"}))
	}

	user := cluster.User(t, testbed.Rule("coordination.k8s.io", "leases"), rbacv1.PolicyRule{
		APIGroups: []string{group, "apiextensions.k8s.io", ""}, Resources: []string{"*"}, Verbs: []string{"get", "list", "watch"},
	})
	options := p.As(user.Access).WatcherOptions()
	options.MaxKindBytes = 1_000_000
	limited, err := watcher.New(options)
	testbed.Must(t, err)
	testbed.StartRole(t, limited)
	p.StartDispatcher(t)
	runWorker(t, p, func(w *workers.Worker) {
		for name, kind := range kinds {
			testbed.Must(t, w.Controller(name).For(healthy.Empty()).Requires(kind.Empty()).Complete(idle))
		}
		testbed.Must(t, errors.Join(
			w.Controller("unwatchable").For(workers.Resource("v1", "bindings")).Complete(idle),
			w.Controller("claimant").For(healthy.Empty()).Claims("spec.provider", "acme").Complete(idle),
			w.Controller("failing").For(healthy.Empty()).Backoff(time.Hour, time.Hour).Complete(
				reconcile.Func(func(context.Context, reconcile.Request) (reconcile.Result, error) {
					return reconcile.Result{}, errors.New("out of \x1b[31mluck\nremedy: forged")
				}))))
	})
	gone := runWorker(t, p, func(w *workers.Worker) {
		testbed.Must(t, w.Controller("Left/Behind: *").For(healthy.Empty()).Complete(idle))
	})
	p.WaitController(t, "claimant", running)
	runWorker(t, p, func(w *workers.Worker) {
		testbed.Must(t, w.Controller("rival").For(healthy.Empty()).Claims("spec.provider", "acme").Complete(idle))
	})
	p.WaitController(t, "Left/Behind: *", running)
	gone.Stop()

	for name, reason := range map[string]string{
		"absent": "NotInstalled", "pending": "NotEstablished", "unserved": "VersionNotServed", "forbidden": "Forbidden",
		"unconverted": "ConversionFailing", "doomed": "Terminating", "large": "TooLarge", "unwatchable": "NotWatchable",
		"claimant": "Unclaimed", "rival": "Refused", "Left/Behind: *": "NoWorker",
	} {
		awaitController(t, p, name, func(controller testbed.ReportedController) bool {
			return slices.ContainsFunc(controller.Conditions, func(c metav1.Condition) bool { return c.Reason == reason }) &&
				slices.ContainsFunc(controller.Remedies, func(r testbed.Remedy) bool { return r.Reason == reason })
		})
	}
	awaitController(t, p, "absent", func(controller testbed.ReportedController) bool { return controller.Held == 3 })
	awaitController(t, p, "failing", func(controller testbed.ReportedController) bool { return controller.Keys.Retrying == 3 })

	env := kubeconfigOnly(cluster.Access, p.Namespace)
	tree := mustPrint(t, env, []string{"status"},
		"Absent (NotInstalled) for ", "install the CRD absents."+group, "Pending (NotEstablished)", "Unavailable (VersionNotServed)",
		"Unavailable (ConversionFailing)", "Terminating for ", "Unavailable (TooLarge)", "Unavailable (NotWatchable)",
		fmt.Sprintf(`{apiGroups: [%q], resources: ["forbiddens"], verbs: [list, watch]}`, kinds["forbidden"].Spec.Group),
		"Unclaimed  3 objects", `spec.provider = "nobody"`, "rival  Refused", "Left/Behind: *  NoWorker", "failing 3", "luck remedy: forged")
	if t.Log(tree); strings.Contains(tree, "\x1b") {
		t.Error("a pipe got an escape sequence")
	}

	var parsed struct {
		Controllers []struct {
			Name, State string
			Held        int
			WaitingFor  []string
		}
	}
	testbed.Must(t, json.Unmarshal([]byte(mustPrint(t, env, []string{"status", "absent", "-o", "json"}, `"held"`)), &parsed))
	if got, want := fmt.Sprint(parsed.Controllers), "[{absent Waiting 3 [absents."+group+"]}]"; got != want {
		t.Errorf("-o json gives %s, want %s", got, want)
	}
	mustPrint(t, env, []string{"status", "absent", "-o", "yaml"}, "held: 3")
	mustPrint(t, env, []string{"__complete", "status", ""}, "unconverted\n")

	row := kubectlRow(t, cluster, controllerstatus.Spec{Name: "absent", Lease: p.Namespace + "/crdbus-dispatcher"}.ObjectName())
	testbed.Must(t, contains(row, `Waiting 1 3 NotInstalled ["absents.`+group+`"]`))

	cluster.Install(t, kinds["absent"])
	awaitController(t, p, "absent", func(controller testbed.ReportedController) bool {
		return controller.Held == 0 && len(controller.WaitingFor) == 0 && meta.IsStatusConditionTrue(controller.Conditions, "Ready")
	})
}

func TestTheRoleThatStatusPrintsLetsAnAggregatedWatcherIn(t *testing.T) {
	t.Parallel()
	cluster := installed(t)
	p, widgets := testbed.NewPipeline(t, cluster), testbed.NewCRD("Widget")
	cluster.Install(t, widgets)
	user := cluster.User(t, testbed.Rule("coordination.k8s.io", "leases"), testbed.Rule("apiextensions.k8s.io", "customresourcedefinitions"),
		testbed.Rule("apiregistration.k8s.io", "apiservices"))
	name := metav1.ObjectMeta{Name: testbed.Unique("watcher")}
	cluster.Apply(t, // as in the chart
		&rbacv1.ClusterRole{ObjectMeta: name, AggregationRule: &rbacv1.AggregationRule{
			ClusterRoleSelectors: []metav1.LabelSelector{{MatchLabels: map[string]string{"crdbus.dev/aggregate-to-watcher": "true"}}},
		}},
		&rbacv1.ClusterRoleBinding{
			ObjectMeta: name, RoleRef: rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "ClusterRole", Name: name.Name},
			Subjects: []rbacv1.Subject{{APIGroup: rbacv1.GroupName, Kind: rbacv1.UserKind, Name: user.Name}},
		})
	p.As(user.Access).StartWatcher(t)
	p.StartDispatcher(t)
	runWorker(t, p, func(w *workers.Worker) { testbed.Must(t, w.Controller("widgets").For(widgets.Empty()).Complete(idle)) })

	waiting := awaitController(t, p, "widgets", func(c testbed.ReportedController) bool {
		return len(c.Remedies) == 1 && c.Remedies[0].Reason == "Forbidden"
	})
	_, manifest, _ := strings.Cut(waiting.Remedies[0].Action, ": ")
	var role rbacv1.ClusterRole
	testbed.Must(t, yaml.UnmarshalStrict([]byte(manifest), &role))
	cluster.Apply(t, &role)
	awaitController(t, p, "widgets", inState(protocol.ControllerRunning))
}

func TestStatusSaysWhenCrdbusItselfIsDown(t *testing.T) {
	t.Parallel()
	cluster := installed(t)
	p := testbed.NewPipeline(t, cluster)
	env := kubeconfigOnly(cluster.Access, p.Namespace)
	watching := testbed.Spawn(t, testbed.Command(testbed.Crdbus(t), env, "status", "--watch"))
	awaitLine := func(text string) {
		t.Helper()
		testbed.Eventually(t, func() error { return contains(watching.Log(), text) })
	}
	awaitLine("no dispatcher has taken this Lease")

	watcherRole, dispatcher := p.StartWatcher(t), p.SpawnDispatcher(t)
	runWorker(t, p, func(w *workers.Worker) {
		testbed.Must(t, w.Controller("namespaces").For(workers.Resource("v1", "namespaces")).Complete(idle))
	})
	awaitLine("namespaces  Running")
	stranger := cluster.User(t, testbed.Rule("crdbus.dev", "controllers", "list"))
	awaitBus(t, p.As(stranger.Access), "Unverified")

	watcherRole.Stop()
	awaitBus(t, p, "NoWatcher")
	awaitLine("Unknown (NoWatcher)")

	dispatcher.Kill()
	if controller := awaitBus(t, p, "Down").Controllers[0]; controller.State != "Unknown" || controller.Status != nil {
		t.Errorf("with no dispatcher, the status still shows %+v", controller)
	}
	awaitLine("crdbus is down: no dispatcher has led since")
	testbed.Must(t, watching.Terminate(t.Context()))
}

func TestStatusObjectsAreWrittenOnChangeAndAtABoundedRate(t *testing.T) {
	t.Parallel()
	cluster := installed(t)
	user := cluster.User(t, testbed.Rule("coordination.k8s.io", "leases"))
	proxy := testbed.NewAPIProxy(t, user.Access)
	p, widgets := testbed.NewPipeline(t, cluster), testbed.NewCRD("Widget")
	cluster.Install(t, widgets)
	p.StartWatcher(t)
	p.As(proxy.Access).StartDispatcher(t)
	runWorker(t, p, func(w *workers.Worker) {
		testbed.Must(t, w.Controller("busy").For(widgets.Empty()).Backoff(20*time.Millisecond, 20*time.Millisecond).Complete(
			reconcile.Func(func(context.Context, reconcile.Request) (reconcile.Result, error) {
				return reconcile.Result{}, errors.New("again")
			})))
	})

	// Without rights to its objects, the dispatcher works, and says what it lacks.
	p.WaitController(t, "busy", running)
	testbed.Must(t, contains(awaitBus(t, p, "Unreported").Buses[0].Message, "allow the dispatcher"))
	user.Grant(t, testbed.Rule("crdbus.dev", "controllers", "get", "list", "watch", "create", "update", "delete"))
	awaitController(t, p, "busy", inState(protocol.ControllerRunning))

	writes := func() int {
		return len(slices.DeleteFunc(proxy.Requests("/controllers"), func(r testbed.Request) bool { return r.Method == http.MethodGet }))
	}
	atMost := func(more int, period time.Duration) {
		t.Helper()
		before, began := writes(), time.Now()
		testbed.Consistently(t, period, func() error {
			if made := writes() - before; made > more*(1+int(time.Since(began)/period)) {
				return fmt.Errorf("%d writes in %s", made, time.Since(began))
			}
			return nil
		})
	}
	atMost(0, 2*time.Second)
	cluster.Apply(t, widgets.Object(p.Namespace, "a", nil))
	awaitController(t, p, "busy", func(controller testbed.ReportedController) bool { return len(controller.Failures) == 1 })
	atMost(1, 4*time.Second)

	// An object that is deleted, or stripped of its label, is put right.
	name := controllerstatus.Spec{Name: "busy", Lease: p.Namespace + "/crdbus-dispatcher"}.ObjectName()
	objects := cluster.Dynamic.Resource(controllerstatus.Resource)
	testbed.Must(t, objects.Delete(t.Context(), name, metav1.DeleteOptions{}))
	awaitController(t, p, "busy", inState(protocol.ControllerRunning))
	object, err := objects.Get(t.Context(), name, metav1.GetOptions{})
	testbed.Must(t, err)
	cluster.Patch(t, object, `{"metadata":{"labels":null},"status":{"state":"Edited"}}`)
	awaitController(t, p, "busy", inState(protocol.ControllerRunning))
}
