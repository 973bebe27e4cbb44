package testbed

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/yaml"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/process"
)

// MetacontrollerVariable names the environment variable that points at a Metacontroller executable.
const MetacontrollerVariable = "METACONTROLLER_BIN"

// HookRunner is a process that serves hook controllers.
type HookRunner struct {
	*process.Process
	address string
}

// StartHookRunner runs "crdbus run" on an empty bus, and returns once it is ready.
func StartHookRunner(t T, access Access, namespace string, flags ...string) HookRunner {
	t.Helper()
	address := FreeAddress(t)
	args := []string{"run", "--kubeconfig", access.Kubeconfig, "--store-dir", t.TempDir(), "--system-namespace", namespace, "--http-listen", address, "--deferred=false"}
	return awaitRunner(t, HookRunner{Spawn(t, Command(Crdbus(t), nil, append(args, flags...)...)), address}, "/readyz")
}

// StartMetacontroller runs Metacontroller on loopback, with its rate limit lifted.
func StartMetacontroller(t T, access Access, flags ...string) HookRunner {
	t.Helper()
	executable := os.Getenv(MetacontrollerVariable)
	if executable == "" {
		t.Fatalf("set %s to the path of a Metacontroller executable", MetacontrollerVariable)
	}
	address := FreeAddress(t)
	args := []string{
		"--kubeconfig", access.Kubeconfig, "--metrics-address", address, "--health-probe-bind-address", FreeAddress(t),
		"--client-go-qps=100000", "--client-go-burst=100000",
	}
	return awaitRunner(t, HookRunner{Spawn(t, Command(executable, nil, append(args, flags...)...)), address}, "/metrics")
}

func awaitRunner(t T, r HookRunner, path string) HookRunner {
	t.Helper()
	Eventually(t, func() error {
		_, err := r.get(t, path)
		return err
	})
	return r
}

// Metrics returns the runner's metrics in Prometheus's text format.
func (r HookRunner) Metrics(t T) string {
	t.Helper()
	text, err := r.get(t, "/metrics")
	Must(t, err)
	return text
}

func (r HookRunner) get(t T, path string) (string, error) {
	return Fetch(t.Context(), "http://"+r.address+path)
}

// Profiles is the example in workers/examples/profiles, with its hook running.
type Profiles struct {
	Hook *process.Process
	// Controller and PodDefaults have not been applied.
	Controller  *unstructured.Unstructured
	PodDefaults CRD
}

// StartProfiles starts the example's hook.
func StartProfiles(t T) Profiles {
	t.Helper()
	const dir = "workers/examples/profiles"
	root, err := process.Root()
	Must(t, err)
	address := FreeAddress(t)
	p := Profiles{
		Hook:        Spawn(t, Command(Build(t, dir), nil, "--listen", address)),
		Controller:  &unstructured.Unstructured{},
		PodDefaults: CRD{&apiextensionsv1.CustomResourceDefinition{}},
	}
	for name, into := range map[string]any{"controller.yaml": p.Controller, "poddefaults.yaml": p.PodDefaults.CustomResourceDefinition} {
		text, err := os.ReadFile(filepath.Join(root, dir, name))
		Must(t, err)
		Must(t, yaml.Unmarshal(text, into))
	}
	Must(t, unstructured.SetNestedField(p.Controller.Object, "http://"+address+"/sync", "spec", "hooks", "sync", "webhook", "url"))
	Must(t, p.Hook.WaitForLog(t.Context(), "listening"))
	return p
}

// Calls counts the hook's calls so far.
func (p Profiles) Calls() int { return strings.Count(p.Hook.Log(), " sync ") }

// Enable labels a namespace as a parent.
func (Profiles) Enable(t T, c *Cluster, namespace string) {
	t.Helper()
	c.Patch(t, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: namespace}}, `{"metadata":{"labels":{"pipelines.kubeflow.org/enabled":"true"}}}`)
}

// WaitEquipped waits until a namespace controls each of its children, and returns them.
func (p Profiles) WaitEquipped(t T, c *Cluster, namespace string) (children []*unstructured.Unstructured) {
	t.Helper()
	for _, want := range [][3]string{
		{"v1", "Secret", "artifact-store"}, {"v1", "ConfigMap", "pipeline-defaults"}, {"v1", "Service", "artifact-viewer"},
		{"apps/v1", "Deployment", "artifact-viewer"}, {"kubeflow.org/v1alpha1", "PodDefault", "access-pipelines"},
	} {
		child := &unstructured.Unstructured{Object: map[string]any{"apiVersion": want[0], "kind": want[1]}}
		Eventually(t, func() error {
			return c.Client.Get(t.Context(), client.ObjectKey{Namespace: namespace, Name: want[2]}, child)
		})
		if owner := metav1.GetControllerOf(child); owner == nil || owner.Kind != "Namespace" || owner.Name != namespace {
			t.Fatalf("%s %s is controlled by %v", want[1], want[2], owner)
		}
		children = append(children, child)
	}
	return children
}

// Events gives each Event about an object as "reason: message".
func (c *Cluster) Events(t T, about client.Object) (lines []string) {
	t.Helper()
	var list corev1.EventList
	Must(t, c.Client.List(t.Context(), &list, client.InNamespace(about.GetNamespace()), client.MatchingFields{"involvedObject.uid": string(about.GetUID())}))
	for _, event := range list.Items {
		lines = append(lines, event.Reason+": "+event.Message)
	}
	return lines
}

// WaitEvent waits for an Event with a reason, whose message contains text.
func (c *Cluster) WaitEvent(t T, about client.Object, reason, text string) (line string) {
	t.Helper()
	Eventually(t, func() error {
		events := c.Events(t, about)
		for _, line = range events {
			if strings.HasPrefix(line, reason+": ") && strings.Contains(line, text) {
				return nil
			}
		}
		return fmt.Errorf("no %s Event with %q among %q", reason, text, events)
	})
	return line
}
