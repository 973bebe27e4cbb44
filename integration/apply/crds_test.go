package apply_test

import (
	"encoding/base64"
	"fmt"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/wrapper"
)

func (s *scene) share(text, owner string) {
	s.t.Helper()
	s.crdbus.With(text).Succeeds(s.t, "crds", "install", "--owner", owner, "-f", "-")
}

func (s *scene) mustBeRed() {
	s.t.Helper()
	s.mustHave(s.live(s.input("widget")), "red", "spec", "colour")
}

func TestCRDChangeThatLosesDataIsRefused(t *testing.T) {
	for name, install := range map[string]func(*scene, string){
		"crds install": func(s *scene, text string) { s.share(text, "shop") },
		"crdbus apply": func(s *scene, text string) { s.succeeds(text) },
		"kubectl":      func(s *scene, text string) { s.kubectlApplied(text) },
	} {
		t.Run("installed by "+name, func(t *testing.T) {
			s := newScene(t)
			install(s, s.input("crd-size-colour"))
			s.succeeds(s.input("widget"), "--wait")
			s.fails(s.input("crd-size"), ".spec.colour", s.namespace+"/one", "--force")
			testbed.Mentions(t, s.crdbus.With(s.input("crd-size")).Fails(t, "apply", "-f", "-", "--dry-run=client"), ".spec.colour")
			s.mustBeRed()

			testbed.Mentions(t, s.succeeds(strings.Replace(s.input("crd-size-min"), "minimum: 0", "minimum: 5", 1)), "warning", ".spec.size")
			testbed.Mentions(t, s.succeeds(s.input("crd-size"), "--force"), "warning", ".spec.colour")
			if stored := fmt.Sprint(s.live(s.input("crd-size")).Object["spec"]); strings.Contains(stored, "colour") {
				t.Fatalf("--force left the field: %s", stored)
			}
		})
	}
}

func TestFieldCanLeaveACRDAndItsObjectsTogether(t *testing.T) {
	s := newScene(t)
	s.succeeds(s.input("crd-size-colour", "widget"))
	s.succeeds(join(s.input("crd-size"), manifests(t, s.widget("one", 2))))
	s.waitSize("one", 2)
}

func TestNewObjectWaitsForACRDThatIsRefusedAtFirst(t *testing.T) {
	s := newScene(t)
	defaulting := func(crd, size string) string {
		return strings.Replace(s.input(crd), "size: {type: integer", "size: {type: integer, default: "+size, 1)
	}
	sizeless := func(name string) string { return manifests(t, s.crd.Object(s.namespace, name, map[string]any{})) }
	s.succeeds(join(defaulting("crd-size-colour", "1"), s.input("widget")))

	t.Log("if the CRD stays refused, the object is created under the one that is served")
	s.fails(join(defaulting("crd-size", "5"), sizeless("early")), ".spec.colour", "1 of 2 objects failed")
	s.waitSize("early", 1)

	s.succeeds(join(defaulting("crd-size", "5"), manifests(t, s.widget("one", 2)), sizeless("two"), sizeless("ahead")))
	s.waitSize("one", 2)
	s.waitSize("two", 5)
	s.waitSize("ahead", 5)
}

func TestApplyTakesNothingFromTheOwnersOfASharedCRD(t *testing.T) {
	s := newScene(t)
	owner := testbed.Unique("shop")
	s.share(s.input("crd-size"), owner)
	exported := strings.Replace(s.input("crd-size-colour"), "metadata: {", `metadata: {annotations: {crdbus.dev/owners: '{"format": 1}'}, `, 1)
	s.succeeds(exported)
	// The owner never had the field that apply added.
	s.succeeds(s.input("crd-size"))
	s.fails(strings.Replace(s.input("crd-size"), "size:", "weight:", 1), ".spec.size", owner)
	testbed.Mentions(t, s.crdbus.Succeeds(t, "crds", "list"), owner)
}

func TestCRDChangeNeedsTheRightToSeeWhatItCouldLose(t *testing.T) {
	s := newScene(t)
	const group, crds = "apiextensions.k8s.io", "customresourcedefinitions"
	user := s.User(t, testbed.Rule(group, crds, "create", "patch"))
	s.crdbus = testbed.CrdbusCLI(t, user.Access)
	s.crdbus.With(s.input("crd-size-colour")).Succeeds(t, "apply", "-f", "-")
	s.fails(s.input("crd-size"), "cannot be checked", "cannot get")
	user.Grant(t, testbed.Rule(group, crds, "get"))
	s.fails(s.input("crd-size"), "right to list")
}

func TestInjectedCAStaysUntilItsWebhookIsDropped(t *testing.T) {
	for name, install := range map[string]func(*scene, string){
		"crdbus apply": func(s *scene, text string) {
			testbed.Mentions(s.t, s.succeeds(text, "--timeout=6s"), "not served yet", "caBundle")
		},
		"kubectl": func(s *scene, text string) { s.kubectlApplied(text) },
	} {
		t.Run("installed by "+name, func(t *testing.T) {
			s := newScene(t)
			install(s, s.input("cabundle-1"))
			injected := base64.StdEncoding.EncodeToString(s.Config.CAData)
			s.Patch(t, s.crd.DeepCopy(), fmt.Sprintf(`{"spec":{"conversion":{"webhook":{"clientConfig":{"caBundle":%q}}}}}`, injected))

			s.succeeds(s.input("cabundle-2"))
			s.mustHave(s.live(s.input("cabundle-2")), injected, "spec", "conversion", "webhook", "clientConfig", "caBundle")

			plain, _, _ := strings.Cut(s.input("cabundle-2"), "  conversion:")
			s.succeeds(plain)
			if conversion, _, _ := unstructured.NestedMap(s.live(plain).Object, "spec", "conversion"); fmt.Sprint(conversion) != "map[strategy:None]" {
				t.Fatalf("the conversion is %v", conversion)
			}
		})
	}
}

func TestCRDThatCanNeverBeServedFails(t *testing.T) {
	s := newScene(t)
	s.Install(t, s.crd)
	s.fails(strings.ReplaceAll(s.input("crd-size"), "widgets", "gadgets"), "another CRD has one of its names")
}

func TestWrappedCRDIsJudgedAndNeverDeleted(t *testing.T) {
	s := newScene(t)
	s.grantReach("apiextensions.k8s.io", "customresourcedefinitions")
	s.submit(s.wrap("w", s.parse(s.input("crd-size-colour"))[0]))
	s.waitFor("w", wrapper.Applied, "Created")
	s.succeeds(s.input("widget"), "--wait")

	s.submit(s.wrap("w", s.parse(s.input("crd-size"))[0]))
	testbed.Mentions(t, s.waitFor("w", wrapper.Rejected, "WouldLoseData"), ".spec.colour")
	s.submit(s.wrap("w", s.parse(s.input("crd-size-min"))[0]))
	s.waitFor("w", wrapper.Applied, "Created")
	s.remove("w")
	if s.live(s.input("crd-size")).GetDeletionTimestamp() != nil {
		t.Fatal("the CRD is being deleted")
	}
	s.mustBeRed()
}

func TestWebhookThatAnotherToolSetIsNamedAndCanBeDropped(t *testing.T) {
	s := newScene(t)
	s.share(strings.Replace(s.input("cabundle-1"), ", caBundle: Cg==", "", 1), "shop")
	plain, _, _ := strings.Cut(s.input("cabundle-1"), "  conversion:")
	testbed.Mentions(t, s.succeeds(plain), "conversion webhook stays", "spec.conversion.strategy")
	s.mustHave(s.live(plain), "Webhook", "spec", "conversion", "strategy")
	s.succeeds(plain + "  conversion: {strategy: None}")
	s.mustHave(s.live(plain), "None", "spec", "conversion", "strategy")
}

func TestVersionThatTheSubmissionsOwnCRDDoesNotServeIsRefused(t *testing.T) {
	s := newScene(t)
	s.fails(join(s.input("crd-size-colour"), strings.Replace(s.input("widget"), "/v1", "/v2", 1)), "does not serve v2")
	s.fails(strings.Replace(s.input("crd-size-colour", "widget"), "served: true", "served: false", 1), "does not serve v1")
	if names := s.wrapperNames(); len(names) > 0 {
		t.Fatalf("the object was deferred all the same: %v", names)
	}
}
