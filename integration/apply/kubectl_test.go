package apply_test

import (
	"fmt"
	"reflect"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
)

// kubectlApplied creates an object with the request that `kubectl apply` sends.
func (s *scene) kubectlApplied(text string) {
	s.t.Helper()
	object := s.parse(text)[0]
	applied, err := object.MarshalJSON()
	testbed.Must(s.t, err)
	object.SetAnnotations(map[string]string{corev1.LastAppliedConfigAnnotation: string(applied)})
	testbed.Must(s.t, s.Client.Create(s.t.Context(), object, client.FieldOwner("kubectl-client-side-apply")))
}

func (s *scene) kubectlAppliedServerSide(text string) {
	s.t.Helper()
	testbed.Must(s.t, s.Client.Apply(s.t.Context(), client.ApplyConfigurationFromUnstructured(s.parse(text)[0]), client.FieldOwner("kubectl")))
}

func TestFieldsThatKubectlAppliedGoWithTheManifest(t *testing.T) {
	for tool, first := range map[string]func(*scene, string){
		"kubectl apply": (*scene).kubectlApplied, "kubectl apply --server-side": (*scene).kubectlAppliedServerSide,
	} {
		t.Run(tool, func(t *testing.T) {
			s := newScene(t)
			s.Install(t, s.crd)
			deployment := s.input("csa-deploy-2")
			for _, steps := range [][]string{
				{s.input("csa-1"), s.input("csa-2"), strings.Replace(s.input("csa-2"), "mode: live", "level: high", 1)},
				{s.input("csa-deploy-1"), deployment, strings.Replace(s.input("csa-deploy-1"), "shop:1", "shop:2", 1)},
				{s.input("widget"), manifests(t, s.widget("one", 2))},
			} {
				first(s, steps[0])
				s.Patch(t, s.live(steps[0]), `{"metadata":{"labels":{"team":"other"}}}`)
				for _, step := range steps[1:] {
					s.succeeds(step)
					// Apart from the other writer's label, it must equal an object made from this manifest alone.
					got, want := s.live(step), s.parse(step)[0]
					want.SetName("fresh")
					testbed.Must(t, s.Client.Create(t.Context(), want, client.DryRunAll))
					if !reflect.DeepEqual(got.Object["spec"], want.Object["spec"]) || !reflect.DeepEqual(got.Object["data"], want.Object["data"]) {
						t.Fatalf("got %v, want %v", got, want)
					}
					s.mustHave(got, "other", "metadata", "labels", "team")
				}
			}
			if generation := s.live(deployment).GetGeneration(); tool == "kubectl apply --server-side" && generation != 3 {
				t.Fatalf("two edits took the Deployment to generation %d", generation)
			}
		})
	}
}

func TestKubectlCanTakeOverAgain(t *testing.T) {
	s := newScene(t)
	s.kubectlApplied(s.input("csa-1"))
	s.Patch(t, s.live(s.input("csa-1")), `{"data":{"debug":"edited"}}`)
	s.succeeds(s.input("csa-2"))
	object := s.live(s.input("csa-2"))
	s.mustHave(object, "", "data", "debug")
	want := fmt.Sprintf(`{"apiVersion":"v1","data":{"mode":"live"},"kind":"ConfigMap","metadata":{"annotations":{},"name":"shop","namespace":%q}}`+"\n", s.namespace)
	s.mustHave(object, want, "metadata", "annotations", corev1.LastAppliedConfigAnnotation)
}

func TestNullIsAnAbsentFieldAsItIsToKubectl(t *testing.T) {
	s := newScene(t)
	s.kubectlApplied(s.input("csa-1"))
	s.succeeds(strings.Replace(s.input("csa-1"), `"true"`, "null", 1))
	if data := fmt.Sprint(s.live(s.input("csa-1")).Object["data"]); data != "map[mode:live]" {
		t.Fatal(data)
	}

	s.succeeds(strings.Replace(s.input("widget"), "red", "null", 1))
	s.succeeds(s.input("crd-size-colour"))
	s.waitSize("one", 1)
}

func TestManifestMayOutgrowKubectlsAnnotation(t *testing.T) {
	s := newScene(t)
	s.kubectlApplied(s.input("csa-1"))
	s.succeeds(strings.Replace(s.input("csa-2"), "mode: live", "mode: live, large: "+strings.Repeat("x", 300_000), 1))
	s.succeeds(strings.Replace(s.input("csa-2"), "mode: live", "small: x", 1))
	if data, _, _ := unstructured.NestedStringMap(s.live(s.input("csa-2")).Object, "data"); len(data) != 1 {
		t.Fatalf("want one key, got %d", len(data))
	}
}

func TestDeferredUpdateDropsKubectlsFieldsToo(t *testing.T) {
	s := newScene(t)
	s.Install(t, s.crd)
	s.kubectlApplied(s.input("widget"))
	later := s.widget("one", 2)
	later.SetAPIVersion(s.crd.Spec.Group + "/v2")
	s.apply(later)
	s.Install(t, s.crd.WithVersion("v2"))
	s.waitNoWrappers()
	s.mustHave(s.waitSize("one", 2), "", "spec", "colour")
}

func TestRefusalDoesNotQuoteASecret(t *testing.T) {
	s := newScene(t)
	const secret = "apiVersion: v1\nkind: Secret\nmetadata: {name: keys}\ndata: {kept: aHVudGVyMg==, edited: %s}"
	s.kubectlApplied(fmt.Sprintf(secret, "eA=="))
	if out := s.crdbus.With(fmt.Sprintf(secret, "not-base64")).Fails(t, s.applyArgs(nil)...); strings.Contains(out, "aHVudGVyMg") {
		t.Fatal(out)
	}
}

func TestWorkloadNeverHoldsAMixOfTwoManifests(t *testing.T) {
	for tool, first := range map[string]func(*scene, string){
		"kubectl apply": (*scene).kubectlApplied, "kubectl apply --server-side": (*scene).kubectlAppliedServerSide,
	} {
		t.Run(tool, func(t *testing.T) {
			s := newScene(t)
			first(s, s.input("csa-deploy-1"))
			renamed := strings.Replace(s.input("csa-deploy-1"), "- name: shop", "- name: web", 1)
			s.succeeds(renamed)
			if generation := s.live(renamed).GetGeneration(); generation != 2 {
				t.Fatalf("renaming a container took the Deployment to generation %d", generation)
			}
		})
	}
}

func TestRepeatedKeyThatKubectlAcceptedIsNoFailure(t *testing.T) {
	s := newScene(t)
	text := strings.Replace(s.input("csa-deploy-1"), "readinessProbe: {tcpSocket: {port: 80}}", "env: [{name: A, value: a}, {name: A, value: b}]", 1)
	s.kubectlApplied(text)
	s.succeeds(strings.Replace(text, "shop:1", "shop:2", 1))
	testbed.Mentions(t, fmt.Sprint(s.live(text).Object["spec"]), "shop:2")
	s.fails(strings.Replace(text, "image:", "imag:", 1), "imag")
}

// Server-side apply replaces these maps whole, and kubectl merges them by key.
func TestAnotherWritersKeyStaysInAnAtomicMap(t *testing.T) {
	for kind, test := range map[string]struct {
		text string
		path []string
	}{
		"Service": {"{apiVersion: v1, kind: Service, metadata: {name: shop}, spec: {clusterIP: None, selector: {%s}}}", []string{"spec", "selector"}},
		"Deployment": {
			"{apiVersion: apps/v1, kind: Deployment, metadata: {name: shop}, spec: {selector: {matchLabels: {app: shop}}, " +
				"template: {metadata: {labels: {app: shop}}, spec: {containers: [{name: a, image: a}], nodeSelector: {%s}}}}}",
			[]string{"spec", "template", "spec", "nodeSelector"},
		},
	} {
		t.Run(kind, func(t *testing.T) {
			s := newScene(t)
			text := func(keys string) string { return fmt.Sprintf(test.text, keys) }
			s.kubectlApplied(text("app: shop"))
			for _, step := range []struct{ added, keys, want string }{
				{"track", "app: shop", "map[app:shop track:other]"},
				{"", "app: shop", "map[app:shop track:other]"},
				{"", "app: web, tier: front", "map[app:web tier:front track:other]"},
				{"", "app: web", "map[app:web track:other]"},
				// Here the manifest is the whole map, so crdbus comes to hold it.
				{"", "app: web, track: ours", "map[app:web track:ours]"},
				{"zone", "app: web", "map[app:web zone:other]"},
			} {
				if step.added != "" {
					object := s.live(text(""))
					testbed.Must(t, unstructured.SetNestedField(object.Object, "other", append(test.path, step.added)...))
					testbed.Must(t, s.Client.Update(t.Context(), object, client.FieldOwner("other")))
				}
				s.crdbus.With(text(step.keys)).Succeeds(t, s.applyArgs(nil)...)
				if got, _, _ := unstructured.NestedStringMap(s.live(text("")).Object, test.path...); fmt.Sprint(got) != step.want {
					t.Fatalf("applying {%s} gave %v, want %s", step.keys, got, step.want)
				}
			}
		})
	}
}
