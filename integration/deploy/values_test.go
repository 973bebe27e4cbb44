//go:build deploy

package deploy

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/nats-io/nats-server/v2/server"
	authorizationv1 "k8s.io/api/authorization/v1"
	autoscalingv2 "k8s.io/api/autoscaling/v2"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/bus"
)

// allowed asks about a service account, given as NAMESPACE:NAME, across the cluster.
func allowed(t *testing.T, cluster *testbed.Cluster, account, verb, group, resource string) bool {
	review := &authorizationv1.SubjectAccessReview{Spec: authorizationv1.SubjectAccessReviewSpec{
		User:               "system:serviceaccount:" + account,
		ResourceAttributes: &authorizationv1.ResourceAttributes{Verb: verb, Group: group, Resource: resource},
	}}
	testbed.Must(t, cluster.Client.Create(t.Context(), review))
	return review.Status.Allowed
}

func awaitAllowed(t *testing.T, cluster *testbed.Cluster, account, verb, group, resource string) {
	t.Helper()
	testbed.Eventually(t, func() error {
		if !allowed(t, cluster, account, verb, group, resource) {
			return fmt.Errorf("%s may not %s %s", account, verb, resource)
		}
		return nil
	})
}

func TestBroadRightsAreExplicitValues(t *testing.T) {
	cluster := testbed.NewCluster(t, devcluster.Options{})
	const rbac = "rbac.authorization.k8s.io"
	rights := [][3]string{
		{"list", "", "secrets"}, {"create", "", "pods"}, {"impersonate", "", "users"},
		{"escalate", rbac, "clusterroles"}, {"bind", rbac, "clusterroles"},
	}
	expect := func(want string) {
		t.Helper()
		testbed.Eventually(t, func() error {
			var got []string
			for _, component := range []string{"watcher", "dispatcher", "hooks", "deferred", "nats", "install"} {
				for _, right := range rights {
					if allowed(t, cluster, system+":crdbus-"+component, right[0], right[1], right[2]) {
						got = append(got, component+":"+right[0])
					}
				}
			}
			if strings.Join(got, " ") != want {
				return fmt.Errorf("the broad rights are %v, want [%s]", got, want)
			}
			return nil
		})
	}
	mustHelm(t, cluster.Kubeconfig, "install", "crdbus", chartDir, "--namespace", system, "--create-namespace")
	awaitAllowed(t, cluster, system+":crdbus-watcher", "watch", "crdbus.dev", "deferreds")
	awaitAllowed(t, cluster, system+":crdbus-hooks", "create", "", "events")
	expect("")

	monitors, rules := testbed.NewCRDIn("monitoring.coreos.com", "ServiceMonitor"), testbed.NewCRDIn("monitoring.coreos.com", "PrometheusRule")
	cluster.Install(t, monitors, rules)
	mustHelm(t, cluster.Kubeconfig, "upgrade", "crdbus", chartDir, "--namespace", system, "--set",
		"rbac.allKinds=true,deferred.impersonate=true,hooks.autoscaling.enabled=true,monitoring.serviceMonitor=true,monitoring.alerts=true")
	expect("watcher:list hooks:list hooks:create deferred:impersonate")
	s := story{cluster, t}
	s.awaitObject(monitors.Object(system, "crdbus", nil))
	s.awaitObject(rules.Object(system, "crdbus", nil))
	s.awaitObject(&autoscalingv2.HorizontalPodAutoscaler{ObjectMeta: metav1.ObjectMeta{Namespace: system, Name: "crdbus-hooks"}})
}

// The server is a stock one, configured as the manual says from the output of "crdbus nats users".
func TestChartUsesAnExistingNATS(t *testing.T) {
	n := newNode(t)
	n.Apply(t, restrictedNamespace(system))
	users := run(t, exec.Command(crdbus, "nats", "users"))
	for role := range bus.RolePermissions() {
		user, password := bus.UserName(role), testbed.Unique("password")
		users = strings.Replace(users, fmt.Sprintf("%q,", user), fmt.Sprintf(`%q, "password": %q,`, user, password), 1)
		n.Apply(t, &corev1.Secret{
			ObjectMeta: metav1.ObjectMeta{Namespace: system, Name: "crdbus-bus-" + role},
			StringData: map[string]string{"username": user, "password": password},
		})
	}
	config, err := server.ProcessConfigFile(tempFile(t, "authorization "+users))
	testbed.Must(t, err)
	existing := testbed.NewNATS(t, func(options *server.Options) { options.Host, options.Users = n.gateway, config.Users })

	mustHelm(t, n.Kubeconfig, "install", "crdbus", chartDir, "--namespace", system, "--set",
		"image.repository="+crdbusImage+",image.tag=latest,externalNATS.url="+existing.URL+",externalNATS.streamReplicas=1,"+
			"rbac.allKinds=true,watcher.replicas=1,dispatcher.replicas=1,hooks.replicas=1,deferred.enabled=false")
	n.sync()
	s := story{n.Cluster, t}
	n.serveExample()
	s.Install(t, podDefaults)
	s.checkWorking()
	if len(n.running) != 4 {
		t.Errorf("%d pods run, want the installer and one of each role", len(n.running))
	}
	for _, pod := range n.running {
		n.stop(pod)
	}
}

func TestBadValuesAreRefusedByName(t *testing.T) {
	for value, complaint := range map[string]string{
		"watcher.replica=3":                     "replica",
		"nats.replicas=2":                       "/nats/replicas",
		"hooks.namespace=Not_A_Name":            "/hooks/namespace",
		"externalNATS.url=nats://user:pw@nats":  "/externalNATS/url",
		"nats.clients[0].role=dispatcher":       "/nats/clients/0",
		"rbac.watch[0].resources[0]=configmaps": "apiGroups",
	} {
		if _, err := helm(t, os.DevNull, "template", chartDir, "--set", value); err == nil || !strings.Contains(lastPart(err), complaint) {
			t.Errorf("--set %s: got %v, want a complaint about %s", value, err, complaint)
		}
	}
}

// lastPart leaves out the command line that starts an error from try.
func lastPart(err error) string {
	_, output, _ := strings.Cut(err.Error(), "\n")
	return output
}

func TestChartPassesLintAndThePlainManifestsAreCurrent(t *testing.T) {
	mustHelm(t, os.DevNull, "lint", "--strict", chartDir)
	committed, err := os.ReadFile(filepath.Join(root, "deploy/manifests/crdbus.yaml"))
	testbed.Must(t, err)
	rendered := run(t, testbed.Command("scripts/render-manifests", testbed.HelmEnv(t), testbed.Helm(t)))
	if rendered != strings.TrimSpace(string(committed)) {
		t.Error("deploy/manifests/crdbus.yaml differs from the chart: run make manifests")
	}
}
