package apply_test

import (
	"os"
	"path/filepath"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/manifest"
)

// input joins files of testdata, with their Widget moved to the scene's API group.
func (s *scene) input(names ...string) string {
	s.t.Helper()
	var documents []string
	for _, name := range names {
		text, err := os.ReadFile(filepath.Join("testdata", name+".yaml"))
		testbed.Must(s.t, err)
		documents = append(documents, strings.ReplaceAll(string(text), "example.com", s.crd.Spec.Group))
	}
	return join(documents...)
}

func join(documents ...string) string { return strings.Join(documents, "\n---\n") }

func (s *scene) parse(text string) (objects []*unstructured.Unstructured) {
	s.t.Helper()
	parsed, err := manifest.Parse("input", strings.NewReader(text))
	testbed.Must(s.t, err)
	for _, object := range parsed {
		if object.GetNamespace() == "" {
			object.SetNamespace(s.namespace)
		}
		objects = append(objects, object.Unstructured)
	}
	return objects
}

// live returns the first object of a manifest as the API server has it.
func (s *scene) live(text string) *unstructured.Unstructured {
	s.t.Helper()
	object := s.parse(text)[0]
	testbed.Must(s.t, s.Client.Get(s.t.Context(), client.ObjectKeyFromObject(object), object))
	return object
}

func (s *scene) applyArgs(flags []string) []string {
	return append([]string{"apply", "-n", s.namespace, "-f", "-"}, flags...)
}

// succeeds applies text, after a dry run that must succeed too. It returns all that was printed.
func (s *scene) succeeds(text string, flags ...string) string {
	s.t.Helper()
	s.crdbus.With(text).Succeeds(s.t, append(s.applyArgs(flags), "--dry-run")...)
	stdout, stderr, err := s.crdbus.With(text).Run(s.applyArgs(flags)...)
	if err != nil {
		s.t.Fatalf("the dry run succeeded, and the real run gave %v:\n%s%s", err, stdout, stderr)
	}
	return stdout + stderr
}

// fails requires that a dry run and a real run both fail, and both give the reasons.
func (s *scene) fails(text string, reasons ...string) {
	s.t.Helper()
	for _, mode := range []string{"server", "none"} {
		testbed.Mentions(s.t, s.crdbus.With(text).Fails(s.t, s.applyArgs([]string{"--dry-run=" + mode})...), reasons...)
	}
}

func (s *scene) mustHave(object *unstructured.Unstructured, want string, path ...string) {
	s.t.Helper()
	if got, _, _ := unstructured.NestedString(object.Object, path...); got != want {
		s.t.Fatalf("%s of %s is %q, want %q", strings.Join(path, "."), object.GetName(), got, want)
	}
}
