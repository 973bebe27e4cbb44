//go:build deploy

package deploy

import (
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/kube"
	"github.com/crdbus/crdbus/internal/wrapper"
)

const (
	chartDir = "deploy/chart"
	system   = kube.DefaultNamespace
)

const storyValues = `
hooks: {namespace: kubeflow}
nats:
  clients: [{namespace: shop, role: worker}]
rbac:
  manage:
    - {apiGroups: [""], resources: [namespaces, secrets, configmaps, services]}
    - {apiGroups: [apps], resources: [deployments]}
    - {apiGroups: [kubeflow.org], resources: [poddefaults]}
monitoring: {serviceMonitor: true, alerts: true, dashboard: true}
`

const auditPolicy = `
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - {level: Metadata, userGroups: ["system:serviceaccounts"]}
`

func helm(t *testing.T, kubeconfig string, args ...string) (string, error) {
	return try(testbed.Command(testbed.Helm(t), append(testbed.HelmEnv(t), "KUBECONFIG="+kubeconfig), args...))
}

func mustHelm(t *testing.T, kubeconfig string, args ...string) string {
	t.Helper()
	output, err := helm(t, kubeconfig, args...)
	testbed.Must(t, err)
	return output
}

func tempFile(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "file.yaml")
	testbed.Must(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func restrictedNamespace(name string) *corev1.Namespace {
	return &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"pod-security.kubernetes.io/enforce": "restricted"}}}
}

func TestChartInstallsRunsUpgradesAndUninstalls(t *testing.T) {
	auditLog := filepath.Join(t.TempDir(), "audit.log")
	n := newNode(t, "--audit-policy-file="+tempFile(t, auditPolicy), "--audit-log-path="+auditLog)
	s := story{n.Cluster, t}
	n.Apply(t, restrictedNamespace(system), restrictedNamespace("kubeflow"), restrictedNamespace("shop"))
	release := []string{"crdbus", chartDir, "--namespace", system, "--values", tempFile(t, storyValues),
		"--set", "image.repository=" + crdbusImage + ",image.tag=latest"}

	t.Log("install")
	notes := mustHelm(t, n.Kubeconfig, append([]string{"install"}, release...)...)
	if !strings.Contains(notes, "The ServiceMonitor was left out") {
		t.Errorf("the notes do not mention the missing CRD:\n%s", notes)
	}
	widgets := testbed.NewCRD("Widget")
	grantWatcher(n, widgets)
	n.sync()

	t.Log("a profile and a deferred object wait for their CRD")
	n.serveExample()
	profile := s.holdProfile()
	deferred := podDefaults.Object("shop", "early", map[string]any{"desc": "submitted ahead of its kind"})
	manifest, err := json.Marshal(deferred)
	testbed.Must(t, err)
	_, err = s.cli("apply", "-f", tempFile(t, string(manifest)))
	testbed.Must(t, err)
	s.Install(t, podDefaults)
	s.awaitEquipped(profile)
	awaitDeferredSays(n, "shop", "deferred.impersonate")

	t.Log("a team's worker uses the Secret in its namespace")
	team := n.writeFiles(n.secret("shop", "crdbus-bus-worker", "tls.key"))
	s.playOwnWorker(widgets, natsURL(n), asService(team))

	t.Log("upgrade, which replaces every pod")
	credentials, oldest := busSecrets(n), oldestEvent(n)
	mustHelm(t, n.Kubeconfig, append([]string{"upgrade", "--set", "deferred.impersonate=true,logFormat=text"}, release...)...)
	n.sync()
	s.awaitObject(deferred)
	s.checkWorking()
	if !reflect.DeepEqual(credentials, busSecrets(n)) {
		t.Error("the upgrade changed the credentials")
	}

	t.Log("the certificates are rotated as the manual says")
	rotate(n)
	s.checkWorking()
	if now := oldestEvent(n); !now.Equal(oldest) {
		t.Errorf("the feed began at %s, and after the upgrade and the rotation at %s", oldest, now)
	}

	t.Log("every metric in the alerts and the dashboard is served")
	checkMetricsExist(n)

	t.Log("a deleted controller is cleaned up after")
	checkRetirement(s)

	t.Log("uninstall")
	for _, pod := range n.running {
		if pod.Spec.RestartPolicy == corev1.RestartPolicyAlways && pod.Spec.Subdomain == "" {
			n.stop(pod)
		}
	}
	for _, pod := range n.running {
		n.stop(pod)
	}
	checkNothingWasForbidden(t, auditLog)
	mustHelm(t, n.Kubeconfig, "uninstall", "crdbus", "--namespace", system)
	var roles rbacv1.ClusterRoleList
	testbed.Must(t, n.Client.List(t.Context(), &roles, ofChart))
	if left := len(roles.Items) + len(busSecrets(n)); left > 0 {
		t.Errorf("%d ClusterRoles and Secrets are left", left)
	}
	for _, name := range []string{"deferreds.crdbus.dev", "compositecontrollers.metacontroller.k8s.io"} {
		var crd apiextensionsv1.CustomResourceDefinition
		if err := n.Client.Get(t.Context(), client.ObjectKey{Name: name}, &crd); err != nil || crd.DeletionTimestamp != nil {
			t.Errorf("the uninstall removed %s: %v", name, err)
		}
	}
}

// grantWatcher adds a kind as a team's chart would, and waits for the aggregation.
func grantWatcher(n *node, kind testbed.CRD) {
	n.Apply(n.t, &rbacv1.ClusterRole{
		ObjectMeta: metav1.ObjectMeta{Name: "watch-widgets", Labels: map[string]string{"crdbus.dev/aggregate-to-watcher": "true"}},
		Rules:      []rbacv1.PolicyRule{testbed.Rule(kind.Spec.Group, kind.Spec.Names.Plural, "list", "watch")},
	})
	awaitAllowed(n.t, n.Cluster, system+":crdbus-watcher", "watch", kind.Spec.Group, kind.Spec.Names.Plural)
	awaitAllowed(n.t, n.Cluster, "kubeflow:crdbus-hooks", "create", "apps", "deployments")
}

// serveExample runs the hook example, and registers it.
func (n *node) serveExample() {
	docker(n.t, "run", "--detach", "--name", n.container("hook"), "--label", n.network, "--network", n.network,
		"--network-alias", "profiles", goImage, "/prebuilt/profiles", "--listen=:8080")
	n.Apply(n.t, exampleController(n.t))
}

func exampleController(t *testing.T) *unstructured.Unstructured {
	text, err := os.ReadFile(filepath.Join(root, "workers/examples/profiles/controller.yaml"))
	testbed.Must(t, err)
	controller := &unstructured.Unstructured{}
	testbed.Must(t, yaml.Unmarshal(text, controller))
	testbed.Must(t, unstructured.SetNestedField(controller.Object, "http://profiles:8080/sync", "spec", "hooks", "sync", "webhook", "url"))
	return controller
}

func awaitDeferredSays(n *node, namespace, text string) {
	testbed.Eventually(n.t, func() error {
		wrappers, err := n.Dynamic.Resource(wrapper.Resource).Namespace(namespace).List(n.t.Context(), metav1.ListOptions{})
		if err == nil && !strings.Contains(fmt.Sprint(wrappers.Items), text) {
			err = fmt.Errorf("no Deferred says %q: %v", text, wrappers.Items)
		}
		return err
	})
}

// checkRetirement exercises the rights that only the end of a hook controller needs.
func checkRetirement(s story) {
	records := func(want int) {
		testbed.Eventually(s.t, func() error {
			var list corev1.ConfigMapList
			err := s.Client.List(s.t.Context(), &list, client.InNamespace(system), client.HasLabels{"crdbus.dev/hook-controller-record"})
			if err == nil && len(list.Items) != want {
				err = fmt.Errorf("%d hook controllers are recorded, not %d", len(list.Items), want)
			}
			return err
		})
	}
	records(1)
	testbed.Must(s.t, s.Client.Delete(s.t.Context(), exampleController(s.t)))
	records(0)
}

func rotate(n *node) {
	old := busSecrets(n)
	n.Patch(n.t, &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: system, Name: "crdbus-nats"}}, `{"data": null}`)
	var nodes []*corev1.Pod
	for _, pod := range n.running {
		if pod.Spec.Subdomain != "" {
			n.stop(pod)
			nodes = append(nodes, pod)
		}
	}
	for _, pod := range nodes {
		n.start(pod)
	}
	testbed.Eventually(n.t, func() error {
		for name, data := range busSecrets(n) {
			if len(data) == 0 || reflect.DeepEqual(data, old[name]) {
				return fmt.Errorf("the Secret %s has not been renewed", name)
			}
		}
		return nil
	})
	for _, refresh := range n.refreshes {
		refresh()
	}
	n.sync()
}

func natsURL(n *node) string { return "tls://" + n.address("crdbus-nats-0") + ":4222" }

// asService uses the files of a Secret, and expects the name that pods connect to.
func asService(dir string) []nats.Option {
	return append([]nats.Option{nats.Secure(&tls.Config{ServerName: "crdbus-nats." + system + ".svc", MinVersion: tls.VersionTLS12})},
		certificate(filepath.Join(dir, "ca.crt"), filepath.Join(dir, "tls.crt"), filepath.Join(dir, "tls.key"))...)
}

// oldestEvent asks, as a reader, for the time of the feed's first event. The feed must be replicated.
func oldestEvent(n *node) (oldest time.Time) {
	testbed.Eventually(n.t, func() (err error) {
		oldest, err = askOldestEvent(n)
		return err
	})
	return oldest
}

func askOldestEvent(n *node) (time.Time, error) {
	reader := n.writeFiles(n.secret(system, "crdbus-bus-reader", "tls.key"))
	conn, err := nats.Connect(natsURL(n), append(asService(reader), nats.CustomInboxPrefix(bus.InboxPrefix("reader")))...)
	if err != nil {
		return time.Time{}, err
	}
	defer conn.Close()
	js, err := jetstream.New(conn)
	if err != nil {
		return time.Time{}, err
	}
	stream, err := js.Stream(n.t.Context(), bus.StreamEvents)
	if err != nil {
		return time.Time{}, err
	}
	info := stream.CachedInfo()
	if info.Config.Replicas != 3 || info.State.Msgs == 0 {
		err = fmt.Errorf("the feed has %d replicas and %d events", info.Config.Replicas, info.State.Msgs)
	}
	return info.State.FirstTime, err
}

func busSecrets(n *node) map[string]map[string][]byte {
	var secrets corev1.SecretList
	testbed.Must(n.t, n.Client.List(n.t.Context(), &secrets, ofChart))
	data := map[string]map[string][]byte{}
	for _, secret := range secrets.Items {
		data[secret.Namespace+"/"+secret.Name] = secret.Data
	}
	return data
}

// checkNothingWasForbidden finds a missing permission even where a role works around it.
func checkNothingWasForbidden(t *testing.T, auditLog string) {
	file, err := os.Open(auditLog)
	testbed.Must(t, err)
	defer file.Close()
	accounts, refused := map[string]bool{}, map[string]bool{}
	for events := json.NewDecoder(file); ; {
		var event struct {
			Verb, RequestURI string
			User             struct{ Username string }
			ResponseStatus   metav1.Status
		}
		if err := events.Decode(&event); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			t.Fatal(err)
		}
		account, status := event.User.Username, event.ResponseStatus
		accounts[account] = true
		expected := strings.HasSuffix(account, ":crdbus-deferred") && strings.Contains(status.Message, "impersonate")
		if status.Code == http.StatusForbidden && !expected {
			path, _, _ := strings.Cut(event.RequestURI, "?")
			refused[fmt.Sprintf("%s may not %s %s: %s", account, event.Verb, path, status.Message)] = true
		}
	}
	for refusal := range refused {
		t.Error(refusal)
	}
	if len(accounts) != 6 {
		t.Errorf("want requests from the chart's six service accounts, got %v", accounts)
	}
}

var metricName = regexp.MustCompile(`\b(crdbus|controller_runtime|workqueue|process)_[a-z_]+`)

func checkMetricsExist(n *node) {
	var served strings.Builder
	for _, pod := range n.running {
		if pod.Spec.RestartPolicy == corev1.RestartPolicyAlways {
			metrics, err := get("http://" + n.address(pod.Name) + ":8080/metrics")
			testbed.Must(n.t, err)
			served.WriteString(metrics)
		}
	}
	for _, file := range []string{"alerts.yaml", "dashboard.json"} {
		text, err := os.ReadFile(filepath.Join(root, chartDir, "files", file))
		testbed.Must(n.t, err)
		for _, name := range metricName.FindAllString(string(text), -1) {
			// These have no series until something has gone wrong.
			onlyAfterFaults := name == "crdbus_messages_dropped_total" || name == "crdbus_leases_lost_total"
			if !onlyAfterFaults && !strings.Contains(served.String(), "\n"+name+"{") && !strings.Contains(served.String(), "\n"+name+" ") {
				n.t.Errorf("%s uses %s, which no pod serves", file, name)
			}
		}
	}
}
