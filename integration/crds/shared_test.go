// Package crds_test covers CRDs that several parties ship, and CRDs that are a controller's children.
package crds_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/workers/sharedcrd"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// widgets is one CRD of a test's own, in as many releases as the test likes.
type widgets struct {
	testbed.CRD
	t       *testing.T
	cluster *testbed.Cluster
	shared  *sharedcrd.Client
}

func newWidgets(t *testing.T) widgets {
	t.Parallel()
	cluster := testbed.Shared(t)
	shared, err := sharedcrd.New(cluster.Config)
	testbed.Must(t, err)
	return widgets{testbed.NewCRD("Widget"), t, cluster, shared}
}

// release returns the CRD's YAML with these spec fields. Its last version is the storage one.
func (w widgets) release(fields string, versions ...string) string {
	text := fmt.Sprintf(`apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: %s}
spec:
  group: %s
  scope: Namespaced
  names: {kind: Widget, plural: widgets}
  versions:
`, w.Name, w.Spec.Group)
	for i, version := range versions {
		text += fmt.Sprintf("  - {name: %s, served: true, storage: %t, schema: {openAPIV3Schema: {type: object, properties: {spec: {type: object, properties: {%s}}}}}}\n",
			version, i == len(versions)-1, fields)
	}
	return text
}

func (w widgets) parse(text string) []*apiextensionsv1.CustomResourceDefinition {
	crds, err := sharedcrd.Parse("release", strings.NewReader(text))
	testbed.Must(w.t, err)
	return crds
}

func (w widgets) install(owner, text string) ([]sharedcrd.Result, error) {
	crds, err := sharedcrd.Parse("release", strings.NewReader(text))
	if err != nil {
		return nil, err
	}
	return w.shared.Install(w.t.Context(), sharedcrd.Owner{Name: owner}, crds...)
}

func (w widgets) installed() (*apiextensionsv1.CustomResourceDefinition, error) {
	crd := &apiextensionsv1.CustomResourceDefinition{}
	return crd, w.cluster.Client.Get(w.t.Context(), client.ObjectKey{Name: w.Name}, crd)
}

func (w widgets) listed() sharedcrd.Shared {
	all, err := w.shared.List(w.t.Context())
	testbed.Must(w.t, err)
	i := slices.IndexFunc(all, func(s sharedcrd.Shared) bool { return s.Name == w.Name })
	if i < 0 {
		w.t.Fatalf("%s is not among %v", w.Name, all)
	}
	return all[i]
}

const (
	size          = "size: {type: integer}"
	sizeAndColour = size + ", colour: {type: string}"
)

func TestTwoReleasesShareACRDAndOneIsRemoved(t *testing.T) {
	w := newWidgets(t)
	crdbus := testbed.CrdbusCLI(t, w.cluster.Access)
	newer, older := testbed.Unique("newer"), testbed.Unique("older")
	testbed.Mentions(t, crdbus.With(w.release(sizeAndColour, "v1")).Succeeds(t, "crds", "install", "-f", "-", "--owner", newer), "created")
	testbed.Mentions(t, crdbus.With(w.release(size, "v1")).Succeeds(t, "crds", "install", "-f", "-", "--owner", older), "kept: the installed copy is newer")
	testbed.Mentions(t, crdbus.Succeeds(t, "crds", "list"), w.Name, newer+","+older)

	widget := w.Object(w.cluster.Namespace(t), "one", map[string]any{"colour": "red"})
	w.cluster.Apply(t, widget)
	testbed.Mentions(t, crdbus.Succeeds(t, "crds", "uninstall", "--owner", newer), "kept: it is owned by "+older)
	testbed.Mentions(t, crdbus.Succeeds(t, "crds", "uninstall", "--owner", older), "still has objects", "/one")
	testbed.Must(t, w.cluster.Client.Get(t.Context(), client.ObjectKeyFromObject(widget), widget))
	if colour := widget.Object["spec"].(map[string]any)["colour"]; colour != "red" {
		t.Fatalf("the newer release's field became %v", colour)
	}

	testbed.Must(t, w.cluster.Client.Delete(t.Context(), widget))
	testbed.Mentions(t, crdbus.Succeeds(t, "crds", "uninstall", "--owner", older, w.Name), "deleted")
	w.cluster.WaitGone(t, w.CustomResourceDefinition)
}

func TestConcurrentInstallersAreAllRecorded(t *testing.T) {
	w := newWidgets(t)
	const owners = 8
	each := func(do func(i int, owner string) error) {
		var group errgroup.Group
		for i := range owners {
			group.Go(func() error { return do(i, fmt.Sprint("owner-", i)) })
		}
		testbed.Must(t, group.Wait())
	}
	each(func(i int, owner string) error {
		fields := size
		for field := range i {
			fields += fmt.Sprintf(", field%d: {type: string}", field)
		}
		_, err := w.install(owner, w.release(fields, "v1"))
		return err
	})
	crd, err := w.installed()
	testbed.Must(t, err)
	fields := crd.Spec.Versions[0].Schema.OpenAPIV3Schema.Properties["spec"].Properties
	if recorded := w.listed().Owners; len(recorded) != owners || len(fields) != owners {
		t.Fatalf("want %d owners and the newest schema, got %v and %d fields", owners, recorded, len(fields))
	}

	each(func(_ int, owner string) error {
		_, err := w.shared.Uninstall(t.Context(), owner, w.Name)
		return err
	})
	w.cluster.WaitGone(t, crd)
}

func TestVersionsThatAreStoredOrUsedStay(t *testing.T) {
	w := newWidgets(t)
	for _, step := range []struct {
		owner    string
		versions []string
		want     []string
	}{
		{"first", []string{"v1alpha1", "v1beta1"}, []string{"v1alpha1", "v1beta1"}},
		{"second", []string{"v1"}, []string{"v1", "v1alpha1", "v1beta1"}},
		// Nobody uses v1alpha1 or v1beta1 now, but v1beta1 has been the storage version.
		{"first", []string{"v1", "v2"}, []string{"v1", "v2", "v1beta1"}},
		{"third", []string{"v1alpha2"}, []string{"v1", "v2", "v1beta1", "v1alpha2"}},
	} {
		_, err := w.install(step.owner, w.release(size, step.versions...))
		testbed.Must(t, err)
		if got := w.listed().Versions; !slices.Equal(got, step.want) {
			t.Fatalf("after %s installed %v the CRD serves %v, want %v", step.owner, step.versions, got, step.want)
		}
	}
}

func TestRefusalWritesNothing(t *testing.T) {
	w := newWidgets(t)
	_, err := w.install("first", w.release(size, "v1"))
	testbed.Must(t, err)
	other := w
	other.CRD = testbed.NewCRD("Widget")
	good := other.release(size, "v1") + "---\n"

	_, err = w.install("second", good+w.release("size: {type: string}", "v1"))
	if _, ok := errors.AsType[*sharedcrd.IncompatibleError](err); !ok {
		t.Fatalf("want an IncompatibleError, got %v", err)
	}
	testbed.Mentions(t, err.Error(), "v1 .spec.size would have the wrong type for owner first")

	crdbus := testbed.CrdbusCLI(t, w.cluster.Access)
	for want, bad := range map[string]string{
		"<stdin>:11: the object has no kind": strings.Replace(w.release(size, "v1"), "kind: CustomResourceDefinition\n", "", 1),
		`unknown field "spec.scop"`:          strings.Replace(w.release(size, "v1"), "scope:", "scop:", 1),
		"Unsupported value":                  w.release(size+", colour: {type: text}", "v1"),
	} {
		testbed.Mentions(t, crdbus.With(good+bad).Fails(t, "crds", "install", "-f", "-", "--owner", "second"), want)
	}
	if _, err := other.installed(); !apierrors.IsNotFound(err) || len(w.listed().Owners) != 1 {
		t.Fatalf("something was written: owners %v, and getting the other CRD gave %v", w.listed().Owners, err)
	}
}

func TestSomeoneElsesCRDIsUsedAsItIs(t *testing.T) {
	w := newWidgets(t)
	w.cluster.Install(t, w.CRD)
	before, err := w.installed()
	testbed.Must(t, err)

	results, err := w.install("guest", w.release(size, "v1", "v2"))
	testbed.Must(t, err)
	testbed.Mentions(t, results[0].String(), "used as it is", "v2 would not be served")
	results, err = w.shared.Uninstall(t.Context(), "guest", w.Name)
	testbed.Must(t, err)

	after, err := w.installed()
	testbed.Must(t, err)
	if results[0].Action != sharedcrd.Foreign || after.ResourceVersion != before.ResourceVersion {
		t.Fatalf("uninstalling gave %v, and the CRD is now %v", results, after)
	}
}
