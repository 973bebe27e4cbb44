package apply_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"
	"golang.org/x/text/encoding/unicode"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/wrapper"
)

const configMap = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: settings}\n"

func (s *scene) apply(objects ...client.Object) string {
	s.t.Helper()
	return s.crdbus.With(manifests(s.t, objects...)).Succeeds(s.t, "apply", "-f", "-")
}

func (s *scene) mustBeUntouched() {
	s.t.Helper()
	err := s.Client.Get(s.t.Context(), client.ObjectKey{Namespace: s.namespace, Name: "settings"}, &corev1.ConfigMap{})
	if names := s.wrapperNames(); !apierrors.IsNotFound(err) || len(names) > 0 {
		s.t.Fatalf("something was written: wrappers %v, and getting the ConfigMap gave %v", names, err)
	}
}

func TestApplyDefersWhatItCannotApply(t *testing.T) {
	s := newScene(t)
	dir := writeFiles(t, map[string]string{
		"settings.yaml": configMap,
		"README.md":     "not a manifest",
		"more/list.json": fmt.Sprintf(`{"apiVersion": "v1", "kind": "List", "items": [
			{"apiVersion": "%s", "kind": "Widget", "metadata": {"name": "one"}, "spec": {"size": 1}}]}`, s.crd.GVK().GroupVersion()),
	})
	deferred := fmt.Sprintf("widget.%[1]s/one deferred: waits for kind Widget in %[1]s/v1", s.crd.Spec.Group)

	for _, mode := range []string{"client", "server"} {
		testbed.Mentions(t, s.crdbus.Succeeds(t, "apply", "-R", "-f", dir, "-n", s.namespace, "--dry-run="+mode), deferred, mode+" dry run")
	}
	s.mustBeUntouched()
	if out := s.crdbus.Succeeds(t, "apply", "-f", dir, "-n", s.namespace); out != "configmap/settings applied\n" {
		t.Fatalf("without -R, got %q", out)
	}
	testbed.Mentions(t, s.crdbus.Succeeds(t, "apply", "-R", "-f", dir, "-n", s.namespace), "configmap/settings applied", deferred)
	testbed.Mentions(t, s.crdbus.Fails(t, "apply", "-R", "-f", dir, "-n", s.namespace, "--wait", "--timeout=6s"), "--timeout", "still deferred")

	waiting := s.start(configMap, deferred, "-R", "-f", dir, "--wait")
	s.Install(t, s.crd)
	testbed.Must(t, s.exit(waiting))
	testbed.Mentions(t, waiting.Log(), "/one applied")
	s.waitNoWrappers()
	if left := s.waitSize("one", 1); len(left.GetOwnerReferences()) > 0 {
		t.Fatalf("the object has owners: %v", left.GetOwnerReferences())
	}
}

func TestDryRunAllowsForTheSubmissionsOwnNamespaceAndCRD(t *testing.T) {
	s := newScene(t)
	namespace := testbed.Unique("planned")
	text := configMap + "---\n" + manifests(t, s.crd.Object("", "one", nil), s.crd) + "---\n{apiVersion: v1, kind: Namespace, metadata: {name: " + namespace + "}}"
	out := s.crdbus.With(text).Succeeds(t, "apply", "-f", "-", "-n", namespace, "--dry-run")
	testbed.Mentions(t, out, "its namespace is part of this dry run", "its CRD is part of this dry run")
	if err := s.Client.Get(t.Context(), client.ObjectKey{Name: s.crd.Name}, s.crd.DeepCopy()); !apierrors.IsNotFound(err) {
		t.Fatalf("getting the CRD gave %v", err)
	}
}

func TestBadSubmissionIsRefusedBeforeAnythingIsWritten(t *testing.T) {
	s := newScene(t)
	for text, want := range map[string]string{
		"kind: Widget\n  metadata: {}\n":                                             "bad.yaml:6:",
		"apiVersion: v1\nmetadata: {name: x}\n":                                      "bad.yaml:5: the object has no kind",
		"apiVersion: apps/v1\nkind: Deploymnet\nmetadata: {name: x}\n":               "did you mean Deployment?",
		"apiVersion: apps/v1beta1\nkind: Deployment\nmetadata: {name: x}\n":          "serves it as apps/v1",
		"apiVersion: v1\nkind: ConfigMap\nmetadata: {name: x, namespace: default}\n": "but -n says",
		configMap + "data: {a: b}\n":                                                 "bad.yaml:1, with other content",
	} {
		dir := writeFiles(t, map[string]string{"bad.yaml": configMap + "---\n" + text})
		testbed.Mentions(t, s.crdbus.Fails(t, "apply", "-n", s.namespace, "-f", filepath.Join(dir, "bad.yaml")), want)
	}
	s.mustBeUntouched()
}

func TestMisspeltCustomKindGetsASuggestion(t *testing.T) {
	s := newScene(t)
	s.Install(t, s.crd)
	misspelt := s.widget("one", 1)
	misspelt.SetKind("Widgte")
	testbed.Mentions(t, s.apply(misspelt), "deferred", "did you mean Widget?")
}

// start runs `crdbus apply` in the background, and returns once it has printed the text.
func (s *scene) start(text, printed string, flags ...string) *process.Process {
	s.t.Helper()
	path := filepath.Join(writeFiles(s.t, map[string]string{"objects.yaml": text}), "objects.yaml")
	running := testbed.Spawn(s.t, testbed.Command(s.crdbus.Executable, s.crdbus.Env, append([]string{"apply", "-n", s.namespace, "-f", path}, flags...)...))
	ctx, cancel := context.WithTimeout(s.t.Context(), testbed.Patience)
	defer cancel()
	testbed.Must(s.t, running.WaitForLog(ctx, printed))
	return running
}

func (s *scene) exit(running *process.Process) error {
	ctx, cancel := context.WithTimeout(s.t.Context(), testbed.Patience)
	defer cancel()
	return running.Wait(ctx)
}

func TestWaitFailsOnARejection(t *testing.T) {
	s := newScene(t)
	s.limitSize(10)
	waiting := s.start(manifests(t, s.widget("large", 50)), "deferred", "--wait")
	s.Install(t, s.crd)
	if s.exit(waiting) == nil {
		t.Fatalf("want a failure, got:\n%s", waiting.Log())
	}
	testbed.Mentions(t, waiting.Log(), "spec.size", "1 of 1 deferred objects failed")

	testbed.Mentions(t, s.apply(s.widget("large", 5)), "applied")
	s.waitNoWrappers()
}

func TestWaitSaysWhenTheWrapperYielded(t *testing.T) {
	s := newScene(t)
	s.Install(t, s.crd)
	s.Apply(t, s.widget("one", 1))
	later := s.widget("one", 2)
	later.SetAPIVersion(s.crd.Spec.Group + "/v2")
	waiting := s.start(manifests(t, later), "deferred", "--wait")

	s.Apply(t, s.widget("one", 3))
	s.Install(t, s.crd.WithVersion("v2"))
	testbed.Must(t, s.exit(waiting))
	testbed.Mentions(t, waiting.Log(), "/one superseded")
	s.waitSize("one", 3)
}

func TestBindingFollowsItsRoleAndIsNeverDeferred(t *testing.T) {
	s := newScene(t)
	const (
		head    = "apiVersion: rbac.authorization.k8s.io/v1\nmetadata: {name: reader}\n"
		binding = head + "kind: RoleBinding\nroleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: reader}\n"
		both    = binding + "---\n" + head + "kind: Role\n"
	)
	// Only someone who may not bind every role has the role looked up.
	const group = "rbac.authorization.k8s.io"
	user := s.User(t, mayWrap, testbed.Rule(group, "rolebindings"), testbed.Rule(group, "roles", "create", "patch"))
	crdbus := testbed.CrdbusCLI(t, user.Access)
	testbed.Mentions(t, crdbus.With(binding).Fails(t, "apply", "-n", s.namespace, "-f", "-"), "not found")
	s.mustBeUntouched()
	testbed.Mentions(t, crdbus.With(both).Succeeds(t, "apply", "-n", s.namespace, "-f", "-", "--dry-run"), "its role is part of this dry run")
	testbed.Mentions(t, crdbus.With(both).Succeeds(t, "apply", "-n", s.namespace, "-f", "-"), "rolebinding."+group+"/reader applied")
}

func TestApplyReplacesWhatItSawUnderAnotherVersion(t *testing.T) {
	s := newScene(t)
	s.Install(t, s.crd)
	s.Apply(t, s.widget("seen", 1), s.widget("edited", 1))
	seen, edited := s.widget("seen", 2), s.widget("edited", 2)
	seen.SetAPIVersion(s.crd.Spec.Group + "/v2")
	edited.SetAPIVersion(s.crd.Spec.Group + "/v2")
	testbed.Mentions(t, s.apply(seen, edited), "deferred", "serves it as "+s.crd.Spec.Group+"/v1")
	s.Apply(t, s.widget("edited", 3))

	s.Install(t, s.crd.WithVersion("v2"))
	s.waitNoWrappers()
	s.waitSize("seen", 2)
	s.waitSize("edited", 3)
}

func TestLaterOfTwoWrappersWins(t *testing.T) {
	s := newScene(t)
	s.crd = s.crd.ClusterScoped()
	other := newSceneOn(t, s.Cluster)
	// Until the kind comes nobody knows that it has no namespace, so each copy gets its own wrapper.
	for i, at := range []*scene{s, other} {
		at.crdbus.With(manifests(t, s.crd.Object("", "one", map[string]any{"size": i}))).Succeeds(t, "apply", "-f", "-", "-n", at.namespace)
	}
	s.Install(t, s.crd)
	s.waitNoWrappers()
	other.waitNoWrappers()
	s.waitSize("one", 1)
}

func TestApplyReadsFilesAsPeopleSaveThem(t *testing.T) {
	s := newScene(t)
	clean := fmt.Sprintf("apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: settings\ndata:\n  a: |\n    café\n    two\n  b: same\n  c: same\n---\n"+
		"apiVersion: %s\nkind: Widget\nmetadata:\n  name: one\nspec:\n  size: 1\n", s.crd.GVK().GroupVersion())
	crlf := strings.ReplaceAll(clean, "\n", "\r\n")
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(crlf)
	testbed.Must(t, err)

	outcome := func(text string) string {
		namespace := s.Namespace(t)
		out := s.crdbus.With(text).Succeeds(t, "apply", "-f", "-", "-n", namespace)
		var settings corev1.ConfigMap
		testbed.Must(t, s.Client.Get(t.Context(), client.ObjectKey{Namespace: namespace, Name: "settings"}, &settings))
		list, err := s.Dynamic.Resource(wrapper.Resource).Namespace(namespace).List(t.Context(), metav1.ListOptions{})
		testbed.Must(t, err)
		d, err := wrapper.From(&list.Items[0])
		testbed.Must(t, err)
		return fmt.Sprintf("%s%q %v", out, settings.Data, d.Spec.Object)
	}
	want := outcome(clean)
	for name, text := range map[string]string{
		"CRLF": crlf, "BOM": "\ufeff" + clean, "UTF-16": utf16,
		"comments":        "# head\n" + strings.Replace(clean, "---\n", "--- # next\n# note\n", 1) + "# tail",
		"anchors":         strings.Replace(clean, "b: same\n  c: same", "b: &v same\n  c: *v", 1),
		"empty documents": "---\n---\n" + strings.Replace(clean, "---\n", "---\n\n---\n", 1) + "---\n",
	} {
		if got := outcome(text); got != want {
			t.Errorf("%s: got %s, want %s", name, got, want)
		}
	}
}

// It does not run in parallel: a hundred new CRDs would slow every other test's API server.
func TestCRDAndItsObjectsConvergeInAnyOrder(t *testing.T) {
	s := newSceneOn(t, testbed.Shared(t))
	random := rand.New(rand.NewPCG(17, 0))
	var (
		submissions errgroup.Group
		crds        []testbed.CRD
	)
	submissions.SetLimit(8)
	for range 10 {
		var parts []client.Object
		for range 10 {
			crd := testbed.NewCRD("Widget")
			crds = append(crds, crd)
			parts = append(parts, crd, crd.Object(s.namespace, "one", nil), crd.Object(s.namespace, "two", nil))
		}
		random.Shuffle(len(parts), func(i, j int) { parts[i], parts[j] = parts[j], parts[i] })
		crdbus := s.crdbus.With(manifests(t, parts...))
		submissions.Go(func() error {
			if stdout, stderr, err := crdbus.Run("apply", "-f", "-"); err != nil {
				return fmt.Errorf("%w: %s%s", err, stdout, stderr)
			}
			return nil
		})
	}
	testbed.Must(t, submissions.Wait())
	s.waitNoWrappers()
	for _, s.crd = range crds {
		for _, name := range []string{"one", "two"} {
			_, err := s.get(name)
			testbed.Must(t, err)
		}
	}
}
