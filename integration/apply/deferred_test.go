package apply_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/wrapper"
)

func TestWrapperFollowsEditsAndTakesItsObjectAlong(t *testing.T) {
	for _, scope := range []string{"namespaced", "cluster-scoped"} {
		t.Run(scope, func(t *testing.T) {
			s := newScene(t)
			if scope == "cluster-scoped" {
				s.crd = s.crd.ClusterScoped()
				s.grantReach(s.crd.Spec.Group, "widgets")
			}
			first := s.widget("one", 1)
			first.SetLabels(map[string]string{"tier": "gold"})
			s.submit(s.wrap("w", first))
			testbed.Mentions(t, s.waitFor("w", wrapper.Waiting, "KindAbsent"), "Widget", s.crd.Spec.Group)

			s.Install(t, s.crd)
			s.waitFor("w", wrapper.Applied, "Created")
			created := s.waitSize("one", 1)

			s.submit(s.wrap("w", s.widget("one", 2)))
			if edited := s.waitSize("one", 2); edited.GetUID() != created.GetUID() || len(edited.GetLabels()) > 0 {
				t.Fatalf("want the same object without its label, got %v", edited)
			}

			s.submit(s.wrap("w", s.widget("two", 3)))
			s.waitSize("two", 3)
			s.mustLack("one")

			s.Uninstall(t, s.crd)
			s.waitFor("w", wrapper.Waiting, "KindAbsent")
			s.Install(t, s.crd)
			s.waitSize("two", 3)

			s.remove("w")
			s.mustLack("two")
		})
	}
}

func TestWrapperNeverRemovesAnObjectThatItDidNotCreate(t *testing.T) {
	s := newScene(t)
	s.Install(t, s.crd)

	t.Log("an object that was there first")
	s.Apply(t, s.widget("first", 1))
	s.submit(s.wrap("first", s.widget("first", 2)))
	s.waitFor("first", wrapper.Rejected, "Conflict")
	agreeing := s.widget("first", 1)
	agreeing.SetLabels(map[string]string{"tier": "gold"})
	s.submit(s.wrap("first", agreeing))
	s.waitFor("first", wrapper.Applied, "Updated")
	s.remove("first")
	if kept := s.waitSize("first", 1); kept.GetLabels()["tier"] != "gold" || len(kept.GetOwnerReferences()) > 0 {
		t.Fatalf("want the label and no owner, got %v", kept)
	}

	t.Log("a copy that replaced the wrapper's object")
	s.submit(s.wrap("copied", s.widget("copied", 1)))
	s.waitFor("copied", wrapper.Applied, "Created")
	original := s.waitSize("copied", 1)
	testbed.Must(t, s.Client.Delete(t.Context(), original))
	duplicate := s.widget("copied", 1)
	duplicate.SetAnnotations(original.GetAnnotations())
	s.Apply(t, duplicate)
	s.remove("copied")
	s.waitSize("copied", 1)

	t.Log("an object that only the wrapper's status names")
	s.submit(s.wrap("misled", s.widget("misled", 1)))
	s.waitFor("misled", wrapper.Applied, "Created")
	status := fmt.Appendf(nil, `{"status":{"object":{"name":"first","uid":%q}}}`, s.waitSize("first", 1).GetUID())
	_, err := s.wrappers().Patch(t.Context(), "misled", types.MergePatchType, status, metav1.PatchOptions{}, "status")
	testbed.Must(t, err)
	s.remove("misled")
	s.waitSize("first", 1)
}

func TestRejectionIsVisibleAndNotRetriedInALoop(t *testing.T) {
	s := newScene(t)
	s.submit(s.wrap("large", s.widget("large", 50)))
	s.submit(s.wrap("misspelt", s.crd.Object(s.namespace, "misspelt", map[string]any{"sise": int64(1)})))
	s.waitFor("large", wrapper.Waiting, "KindAbsent")
	s.limitSize(10)
	s.Install(t, s.crd)
	testbed.Mentions(t, s.waitFor("large", wrapper.Rejected, "Invalid"), "spec.size", "10")
	testbed.Mentions(t, s.waitFor("misspelt", wrapper.Rejected, "Invalid"), "sise")

	// Each refusal is confirmed, and the CRD's own settling may cause a further try each. A back-off would make five each.
	before := s.countApplies()
	time.Sleep(3 * time.Second)
	if after := s.countApplies(); before < 2 || after > before+4 {
		t.Fatalf("the API server counted %d applies, and three seconds later %d", before, after)
	}

	s.submit(s.wrap("misspelt", s.widget("misspelt", 1)))
	s.waitFor("misspelt", wrapper.Applied, "Created")
	s.limitSize(100)
	s.Install(t, s.crd)
	s.waitSize("large", 50)
}

// countApplies reads from the API server's metrics how often the scene's kind has been applied.
func (s *scene) countApplies() (total int) {
	metrics, err := kubernetes.NewForConfigOrDie(s.Config).RESTClient().Verb(http.MethodGet).AbsPath("/metrics").DoRaw(s.t.Context())
	testbed.Must(s.t, err)
	for line := range strings.Lines(string(metrics)) {
		if strings.HasPrefix(line, "apiserver_request_total{") && strings.Contains(line, s.crd.Spec.Group) && strings.Contains(line, `verb="APPLY"`) {
			var count int
			_, err := fmt.Sscan(line[strings.LastIndex(line, " "):], &count)
			testbed.Must(s.t, err)
			total += count
		}
	}
	return total
}

func TestWrapperWaitsForItsObjectsNamespace(t *testing.T) {
	s := newScene(t)
	s.Install(t, s.crd)
	s.grantReach(s.crd.Spec.Group, "widgets")
	later := testbed.Unique("later")
	s.submit(s.wrap("w", s.crd.Object(later, "one", nil)))
	s.waitFor("w", wrapper.Waiting, "NamespaceMissing")
	testbed.Must(t, s.Client.Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: later}}))
	s.waitFor("w", wrapper.Applied, "Created")
}

func TestSecretsCannotBeWrapped(t *testing.T) {
	s := newScene(t)
	secret := &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": "v1", "kind": "Secret", "metadata": map[string]any{"name": "s"}, "stringData": map[string]any{"key": "hunter2"},
	}}
	list := &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": "v1", "kind": "List", "metadata": map[string]any{"name": "l"}, "items": []any{secret.Object},
	}}
	mustRefuse(t, s.submitAs(s.Access, s.wrap("w", secret)), "cannot wrap a Secret")
	mustRefuse(t, s.submitAs(s.Access, s.wrap("w", list)), "wraps one object")
	mustRefuse(t, s.submitAs(s.Access, s.wrap("w", s.wrap("inner", secret))), "wraps one object")
}

func TestChartWithAWrappedObjectInstallsBeforeItsCRD(t *testing.T) {
	s := newScene(t)
	helm := testbed.HelmCLI(t, s.Access)
	app := writeFiles(t, map[string]string{
		"Chart.yaml":  "{apiVersion: v2, name: app, version: 1.0.0}",
		"values.yaml": "size: 1",
		"templates/widget.yaml": fmt.Sprintf(`apiVersion: crdbus.dev/v1alpha1
kind: Deferred
metadata:
  name: {{ .Release.Name }}
spec:
  object:
    apiVersion: %s
    kind: Widget
    metadata:
      name: {{ .Release.Name }}
    spec:
      size: {{ .Values.size }}
`, s.crd.GVK().GroupVersion()),
	})
	operator := writeFiles(t, map[string]string{
		"Chart.yaml": "{apiVersion: v2, name: operator, version: 1.0.0}", "crds/widgets.yaml": manifests(t, s.crd),
	})

	helm.Succeeds(t, "install", "kept", app, "-n", s.namespace, "--dry-run=server")
	for _, release := range []string{"kept", "cancelled"} {
		helm.Succeeds(t, "install", release, app, "-n", s.namespace)
		s.waitFor(release, wrapper.Waiting, "KindAbsent")
	}
	helm.Succeeds(t, "uninstall", "cancelled", "-n", s.namespace, "--wait")

	helm.Succeeds(t, "install", "operator", operator, "-n", s.namespace)
	s.waitSize("kept", 1)
	helm.Succeeds(t, "upgrade", "kept", app, "-n", s.namespace, "--set", "size=2")
	s.waitSize("kept", 2)
	helm.Succeeds(t, "uninstall", "kept", "-n", s.namespace, "--wait")
	s.waitNoWrappers()
	s.mustLack("kept")
	s.mustLack("cancelled")
}
