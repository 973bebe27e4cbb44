package sdk

import (
	"bytes"
	"errors"
	"fmt"
	"go/doc"
	"go/format"
	"go/parser"
	"go/token"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	eventsv1 "k8s.io/api/events/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/install"
)

// exampleObjects is what the examples find in their cluster.
const exampleObjects = `
{apiVersion: v1, kind: Namespace, metadata: {name: shop}}
{apiVersion: v1, kind: ServiceAccount, metadata: {namespace: shop, name: till}}
{apiVersion: v1, kind: ConfigMap, metadata: {namespace: shop, name: prices, labels: {team: a}}}
{apiVersion: v1, kind: Service, metadata: {namespace: shop, name: front}, spec: {ports: [{port: 80}]}}
{apiVersion: batch/v1, kind: Job, metadata: {namespace: shop, name: count}, spec: {template: {spec: {restartPolicy: Never, containers: [{name: c, image: i}]}}}}
{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {namespace: shop, name: door}, spec: {ingressClassName: acme, rules: [{host: shop.example.com}]}}
{apiVersion: apps/v1, kind: Deployment, metadata: {namespace: shop, name: web}, spec: {replicas: 3, selector: {matchLabels: {a: b}}, template: {metadata: {labels: {a: b}}, spec: {serviceAccountName: till, containers: [{name: c, image: i}]}}}}
{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: httproutes.gateway.networking.k8s.io, annotations: {api-approved.kubernetes.io: unapproved}}, spec: {group: gateway.networking.k8s.io, scope: Namespaced, names: {kind: HTTPRoute, plural: httproutes}, versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]}}
{apiVersion: crdbus.dev/v1alpha1, kind: Deferred, metadata: {namespace: shop, name: route}, spec: {serviceAccountName: till, object: {apiVersion: gateway.networking.k8s.io/v1, kind: HTTPRoute, metadata: {name: deferred}}}}
{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {namespace: shop, name: till}, roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}, subjects: [{kind: ServiceAccount, namespace: shop, name: till}]}
`

// exampleResult is what an example that needs a cluster must print, or leave in the cluster.
type exampleResult struct {
	prints string
	times  int
	leaves func(t *testing.T, c client.Client) error
}

var exampleResults = map[string]exampleResult{
	"Example":                  {prints: "shop/web wants 3"},
	"ExampleOptions":           {prints: "shop/prices"},
	"ExampleOptions_singleton": {prints: "shop/door"},
	"ExampleWorker_Start":      {prints: "shop/front"},
	"ExampleWorker_IndexField": {prints: "shop/web"},
	"ExampleWorker_Wake":       {prints: "default/kubernetes", times: 3},
	"ExampleWorker_Remove":     {prints: "objects may still carry []"},
	"ExampleWorker_Client":     {prints: "shop/front does without monitoring for now"},
	"ExampleWorker_Kind":       {prints: "httproutes is Established"},
	"ExampleBuilder_Claims":    {prints: "shop/door"},
	"ExampleBuilder_Limit":     {prints: "shop/front"},
	"ExampleWakeOn":            {prints: "shop/web has 0 ReplicaSets"},
	"ExampleClient_Install":    {prints: "widgets.examples.test"},
	"ExampleWorker_Events": {leaves: func(t *testing.T, c client.Client) error {
		var events eventsv1.EventList
		err := c.List(t.Context(), &events, client.InNamespace("shop"))
		return errors.Join(err, same(true, slices.ContainsFunc(events.Items, func(e eventsv1.Event) bool { return e.Note == "it has 1 ports" })))
	}},
	"ExampleChildren_Sync": {leaves: func(t *testing.T, c client.Client) error {
		return c.Get(t.Context(), client.ObjectKey{Name: "shop:till"}, &rbacv1.ClusterRole{})
	}},
	"ExampleAdd": {leaves: func(t *testing.T, c client.Client) error {
		return c.Get(t.Context(), client.ObjectKey{Namespace: "shop", Name: "deferred"}, testbed.NewCRDIn("gateway.networking.k8s.io", "HTTPRoute").Empty())
	}},
}

// The examples watch whole built-in kinds, so they get a cluster of their own.
func TestGoExamplesRun(t *testing.T) {
	t.Parallel()
	executable, names := buildGoExamples(t)
	testbed.Must(t, same(slices.Sorted(maps.Keys(exampleResults)), names))
	cluster := testbed.NewCluster(t, devcluster.Options{})
	_, err := install.Run(t.Context(), install.Options{Config: cluster.Config, Namespace: "crdbus-system"})
	testbed.Must(t, err)
	for line := range strings.Lines(strings.TrimSpace(exampleObjects)) {
		object := &unstructured.Unstructured{}
		testbed.Must(t, yaml.Unmarshal([]byte(line), object))
		cluster.Apply(t, object)
	}
	dir := t.TempDir()
	widgets := testbed.NewCRDIn("examples.test", "Widget")
	widgets.APIVersion, widgets.Kind = "apiextensions.k8s.io/v1", "CustomResourceDefinition"
	crds, err := yaml.Marshal(widgets.CustomResourceDefinition)
	testbed.Must(t, err)
	testbed.Must(t, os.WriteFile(filepath.Join(dir, "crds.yaml"), crds, 0o600))

	for name, want := range exampleResults {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := testbed.NewPipeline(t, cluster)
			p.Start(t)
			cmd := testbed.Command(executable, append(p.Env(), "METRICS_ADDRESS="+testbed.FreeAddress(t)), name)
			cmd.Dir = dir
			example := testbed.Spawn(t, cmd)
			testbed.Eventually(t, func() error {
				if want.leaves != nil {
					return want.leaves(t, cluster.Client)
				}
				if printed := strings.Count(example.Log(), want.prints); printed < max(want.times, 1) {
					return fmt.Errorf("%q was printed %d times", want.prints, printed)
				}
				return nil
			})
		})
	}
}

// buildGoExamples makes one program of the public packages' examples, which runs the one that its
// argument names. It lists those that "go test" does not run, since they state no output.
func buildGoExamples(t *testing.T) (executable string, names []string) {
	root, err := process.Root()
	testbed.Must(t, err)
	dir := t.TempDir()
	var sources []string
	write := func(source []byte) {
		sources = append(sources, filepath.Join(dir, fmt.Sprintf("source%d.go", len(sources))))
		testbed.Must(t, os.WriteFile(sources[len(sources)-1], source, 0o600))
	}
	testbed.Must(t, filepath.WalkDir(filepath.Join(root, "workers"), func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.Name() != "example_test.go" {
			return err
		}
		positions := token.NewFileSet()
		file, err := parser.ParseFile(positions, path, nil, parser.ParseComments)
		if err != nil {
			return err
		}
		for _, example := range doc.Examples(file) {
			if example.Output == "" {
				names = append(names, "Example"+example.Name)
			}
		}
		file.Name.Name = "main"
		var source bytes.Buffer
		err = format.Node(&source, positions, file)
		write(source.Bytes())
		return err
	}))
	main := "package main\nimport \"os\"\nfunc main() { map[string]func(){\n"
	for _, name := range names {
		main += fmt.Sprintf("%q: %s,\n", name, name)
	}
	write([]byte(main + "}[os.Args[1]]() }\n"))

	executable = filepath.Join(dir, "examples")
	build := exec.CommandContext(t.Context(), "go", append([]string{"build", "-o", executable}, sources...)...)
	build.Dir, build.Stderr = root, t.Output()
	testbed.Must(t, build.Run())
	slices.Sort(names)
	return executable, names
}
