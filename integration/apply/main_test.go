// Package apply_test covers `crdbus install`, `crdbus apply` and Deferred objects.
package apply_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/dynamic"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/wrapper"
)

func TestMain(m *testing.M) { testbed.Main(withCrdbus{m}) }

// withCrdbus runs the tests beside one `crdbus run` on the shared cluster, since every
// installation would serve every wrapper.
type withCrdbus struct{ m *testing.M }

func (w withCrdbus) Run() (code int) {
	err := testbed.Run(context.Background(), func(t testbed.T) {
		crdbus := testbed.CrdbusCLI(t, testbed.Shared(t).Access)
		crdbus.Succeeds(t, "install", "--timeout=1m")
		testbed.Spawn(t, testbed.Command(crdbus.Executable, crdbus.Env, "run", "--hooks=false"))
		if code = w.m.Run(); code != 0 {
			t.Errorf("tests failed") // This shows the log of `crdbus run`.
		}
	})
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	return code
}

// scene is a namespace, and a kind that is not installed yet.
type scene struct {
	*testbed.Cluster
	t         *testing.T
	namespace string
	crd       testbed.CRD
	crdbus    testbed.CLI
}

func newScene(t *testing.T) *scene {
	t.Parallel()
	return newSceneOn(t, testbed.Shared(t))
}

func newSceneOn(t *testing.T, cluster *testbed.Cluster) *scene {
	return &scene{cluster, t, cluster.Namespace(t), testbed.NewCRD("Widget"), testbed.CrdbusCLI(t, cluster.Access)}
}

func (s *scene) widget(name string, size int64) *unstructured.Unstructured {
	return s.crd.Object(s.namespace, name, map[string]any{"size": size})
}

// limitSize gives the kind a schema.
func (s *scene) limitSize(maximum float64) {
	type props = apiextensionsv1.JSONSchemaProps
	s.crd.Spec.Versions[0].Schema.OpenAPIV3Schema = &props{Type: "object", Properties: map[string]props{
		"spec": {Type: "object", Properties: map[string]props{"size": {Type: "integer", Maximum: &maximum}}},
	}}
}

// wrap returns a wrapper with further spec fields, given as pairs.
func (s *scene) wrap(name string, object *unstructured.Unstructured, spec ...any) *unstructured.Unstructured {
	d := wrapper.Empty()
	d.SetNamespace(s.namespace)
	d.SetName(name)
	fields := map[string]any{"object": object.Object}
	for i := 0; i < len(spec); i += 2 {
		fields[spec[i].(string)] = spec[i+1]
	}
	d.Object["spec"] = fields
	return d
}

func (s *scene) wrappers() dynamic.ResourceInterface {
	return s.Dynamic.Resource(wrapper.Resource).Namespace(s.namespace)
}

// submitAs applies a wrapper with someone's own credentials.
func (s *scene) submitAs(access testbed.Access, d *unstructured.Unstructured) error {
	_, err := dynamic.NewForConfigOrDie(access.Config).Resource(wrapper.Resource).Namespace(s.namespace).
		Apply(s.t.Context(), d.GetName(), d, metav1.ApplyOptions{FieldManager: "test", Force: true})
	return err
}

func (s *scene) submit(d *unstructured.Unstructured) {
	s.t.Helper()
	testbed.Must(s.t, s.submitAs(s.Access, d))
}

// waitFor returns the message of the wrapper's true condition, once that has this type and reason.
func (s *scene) waitFor(name, condition, reason string) (message string) {
	s.t.Helper()
	testbed.Eventually(s.t, func() error {
		stored, err := s.wrappers().Get(s.t.Context(), name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		d, err := wrapper.From(stored)
		if err != nil {
			return err
		}
		current := d.Current()
		if current == nil || current.Type != condition || current.Reason != reason {
			return fmt.Errorf("wrapper %s is at %+v, want %s because of %s", name, current, condition, reason)
		}
		message = current.Message
		return nil
	})
	return message
}

func (s *scene) remove(name string) {
	s.t.Helper()
	testbed.Must(s.t, s.wrappers().Delete(s.t.Context(), name, metav1.DeleteOptions{}))
	s.WaitGone(s.t, s.wrap(name, s.crd.Empty()))
}

func (s *scene) wrapperNames() (names []string) {
	s.t.Helper()
	list, err := s.wrappers().List(s.t.Context(), metav1.ListOptions{})
	testbed.Must(s.t, err)
	for _, item := range list.Items {
		names = append(names, item.GetName())
	}
	return names
}

func (s *scene) waitNoWrappers() {
	s.t.Helper()
	testbed.Eventually(s.t, func() error {
		if names := s.wrapperNames(); len(names) > 0 {
			return fmt.Errorf("wrappers remain: %v", names)
		}
		return nil
	})
}

func (s *scene) get(name string) (*unstructured.Unstructured, error) {
	namespace := s.namespace
	if s.crd.Spec.Scope == apiextensionsv1.ClusterScoped {
		namespace = ""
	}
	return s.Objects(s.crd).Namespace(namespace).Get(s.t.Context(), name, metav1.GetOptions{})
}

func (s *scene) waitSize(name string, want int64) (object *unstructured.Unstructured) {
	s.t.Helper()
	testbed.Eventually(s.t, func() (err error) {
		if object, err = s.get(name); err != nil {
			return err
		}
		if size, _, _ := unstructured.NestedInt64(object.Object, "spec", "size"); size != want {
			return fmt.Errorf("%s has size %d, want %d", name, size, want)
		}
		return nil
	})
	return object
}

func (s *scene) mustLack(name string) {
	s.t.Helper()
	if _, err := s.get(name); !apierrors.IsNotFound(err) {
		s.t.Fatalf("%s should not exist; getting it gave %v", name, err)
	}
}

func manifests(t *testing.T, objects ...client.Object) string {
	t.Helper()
	var documents []string
	for _, object := range objects {
		if crd, ok := object.(testbed.CRD); ok {
			typed := crd.DeepCopy()
			typed.SetGroupVersionKind(apiextensionsv1.SchemeGroupVersion.WithKind("CustomResourceDefinition"))
			object = typed
		}
		text, err := yaml.Marshal(object)
		testbed.Must(t, err)
		documents = append(documents, string(text))
	}
	return strings.Join(documents, "---\n")
}

// writeFiles returns a new folder with these files.
func writeFiles(t *testing.T, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, text := range files {
		path := filepath.Join(dir, name)
		testbed.Must(t, os.MkdirAll(filepath.Dir(path), 0o755))
		testbed.Must(t, os.WriteFile(path, []byte(text), 0o600))
	}
	return dir
}

func mustRefuse(t *testing.T, err error, because string) {
	t.Helper()
	if err == nil {
		t.Fatalf("want a refusal because of %q", because)
	}
	testbed.Mentions(t, err.Error(), because)
}
