package crds_test

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/client-go/dynamic"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/integration/testbed/bulk"
	"github.com/crdbus/crdbus/workers/sharedcrd"
)

// secret is a value that no message may show.
const secret = "hunter2"

const (
	anything = "{type: object, x-kubernetes-preserve-unknown-fields: true}"
	stored   = "storage: true"
	served   = "storage: false"
	status   = ", subresources: {status: {}}"
)

func fields(properties string) string { return "{type: object, properties: {" + properties + "}}" }

// version returns an entry of spec.versions. It is served, unless settings say otherwise.
func version(name, settings, spec string) string {
	if !strings.Contains(settings, "served:") {
		settings += ", served: true"
	}
	return fmt.Sprintf("  - {name: %s, %s, schema: {openAPIV3Schema: %s}}\n", name, settings, fields("spec: "+spec))
}

func v1(spec string) string { return version("v1", stored, spec) }

// definition returns the CRD's YAML, which goes on with the given entries of spec.versions.
func (w widgets) definition(versions string) string { return w.release("") + versions }

// offer installs the CRD as release N.0.0, or with no release for 0, and returns the warnings.
func (w widgets) offer(owner string, release int, versions string) (string, error) {
	o := sharedcrd.Owner{Name: owner}
	if release > 0 {
		o.Release = fmt.Sprintf("%d.0.0", release)
	}
	results, err := w.shared.Install(w.t.Context(), o, w.parse(w.definition(versions))...)
	if err != nil {
		return "", err
	}
	return strings.Join(results[0].Warnings, "\n"), nil
}

func (w widgets) mustOffer(owner string, release int, versions string) string {
	w.t.Helper()
	warnings, err := w.offer(owner, release, versions)
	testbed.Must(w.t, err)
	return warnings
}

// as returns the same CRD, installed with other rights or over another connection.
func (w widgets) as(access testbed.Access) widgets {
	var err error
	w.shared, err = sharedcrd.New(access.Config)
	testbed.Must(w.t, err)
	return w
}

func (w widgets) objects(version string) dynamic.ResourceInterface {
	resource := w.GVR()
	resource.Version = version
	return w.cluster.Dynamic.Resource(resource).Namespace(metav1.NamespaceDefault)
}

// store writes an object in v1, whose spec is given as YAML.
func (w widgets) store(name, spec string) {
	var value map[string]any
	testbed.Must(w.t, yaml.Unmarshal([]byte(spec), &value))
	testbed.Must(w.t, w.put("v1", name, value))
}

// put applies an empty object and then updates it, since a new kind makes a plain create wait.
func (w widgets) put(version, name string, spec map[string]any) error {
	empty := w.Object(metav1.NamespaceDefault, name, nil)
	empty.SetAPIVersion(w.Spec.Group + "/" + version)
	object, err := w.objects(version).Apply(w.t.Context(), name, empty, metav1.ApplyOptions{FieldManager: "test"})
	if err != nil || spec == nil {
		return err
	}
	object.Object["spec"] = spec
	_, err = w.objects(version).Update(w.t.Context(), object, metav1.UpdateOptions{FieldValidation: metav1.FieldValidationIgnore})
	return err
}

// expect checks the outcome of an offer. It wants a refusal that changes nothing, or else a warning
// or none.
func (w widgets) expect(owner string, release int, versions, refusal, warning string) {
	w.t.Helper()
	before, err := w.installed()
	testbed.Must(w.t, err)
	warnings, offerErr := w.offer(owner, release, versions)
	after, err := w.installed()
	testbed.Must(w.t, err)
	if strings.Contains(fmt.Sprint(warnings, offerErr), secret) {
		w.t.Errorf("a value shows in %q or %v", warnings, offerErr)
	}
	if refusal == "" {
		testbed.Must(w.t, offerErr)
		if !strings.Contains(warnings, warning) || (warning == "" && warnings != "") {
			w.t.Fatalf("got the warnings %q, want %q", warnings, warning)
		}
		return
	}
	if _, ok := errors.AsType[*sharedcrd.IncompatibleError](offerErr); !ok {
		w.t.Fatalf("want a refusal, got %v and the warnings %q", offerErr, warnings)
	}
	testbed.Mentions(w.t, offerErr.Error(), refusal)
	if after.Generation != before.Generation || !reflect.DeepEqual(after.Annotations, before.Annotations) {
		w.t.Fatalf("the refused offer left %v", after)
	}
}

func TestAChangeIsJudgedByWhatObjectsLose(t *testing.T) {
	t.Parallel()
	const (
		red      = "{size: 1, colour: " + secret + "}"
		nullable = "colour: {type: string, nullable: true}"
		embedded = "{type: object, x-kubernetes-embedded-resource: true, properties: {data: {type: string}}}"
	)
	listOf := func(item string) string { return fields("parts: {type: array, items: " + item + "}") }
	colour := func(rules string) string { return v1(fields(size + ", colour: {type: string, " + rules + "}")) }
	both := fields(sizeAndColour)
	for name, test := range map[string]struct{ from, object, to, refusal, warning string }{
		"a bound that holds":  {from: v1(both), object: red, to: colour("minLength: 2")},
		"a bound that breaks": {from: v1(both), object: red, to: colour("maxLength: 2"), warning: "v1 .spec.colour would fail validation (Too long) in default/one"},
		"an enum":             {from: v1(both), object: red, to: colour("enum: [blue]"), warning: ".spec.colour would fail validation"},
		"a format":            {from: v1(both), object: red, to: colour("format: date"), warning: ".spec.colour would fail validation"},
		"a CEL rule":          {from: v1(both), object: red, to: colour(`x-kubernetes-validations: [{rule: "self == 'blue'"}]`), warning: ".spec.colour would fail validation"},
		"a required field":    {from: v1(both), object: "{size: 1}", to: v1("{type: object, required: [colour], properties: {" + sizeAndColour + "}}"), warning: "(Required value)"},
		"a default":           {from: v1(both), object: "{size: 1}", to: colour("default: blue")},
		"a set with a repeat": {from: v1(listOf("{type: string}")), object: "{parts: [a, a]}", to: v1(listOf("{type: string}, x-kubernetes-list-type: set")), warning: "(Duplicate value)"},

		"an unused field": {from: v1(both), object: "{size: 1}", to: v1(fields(size))},
		"a field in use":  {from: v1(both), object: red, to: v1(fields(size)), refusal: "v1 .spec.colour would be dropped in default/one"},
		"a field of items": {from: v1(listOf(both)), object: "{parts: [{size: 1}, " + red + "]}", to: v1(listOf(fields(size))),
			refusal: "v1 .spec.parts[*].colour would be dropped in default/one"},
		"a map that closes":       {from: v1("{type: object, additionalProperties: true}"), object: red, to: v1("{type: object}"), refusal: ".spec.colour would be dropped"},
		"unknown fields in use":   {from: v1(anything), object: red, to: v1(fields(size)), refusal: ".spec.colour would be dropped"},
		"unknown fields declared": {from: v1(anything), object: red, to: v1(both)},
		"unknown fields kept":     {from: v1(both), object: red, to: v1(anything)},
		"a key with an escape":    {from: v1(anything), object: `{"\e[2J": 1}`, to: v1(both), refusal: `".spec.\x1b[2J" would be dropped`},
		"no longer embedded":      {from: v1(embedded), object: "{apiVersion: v1, kind: Pod}", to: v1(fields("data: {type: string}")), refusal: ".spec.kind would be dropped"},
		"newly embedded": {from: v1(anything), object: "{apiVersion: v1, kind: Pod, metadata: {name: a, note: b}}", to: v1(embedded),
			refusal: ".spec.metadata.note would be dropped"},
		"a null":            {from: v1(fields(nullable)), object: "{colour: null}", to: v1(both), refusal: ".spec.colour would be dropped"},
		"a null, defaulted": {from: v1(fields(nullable)), object: "{colour: null}", to: colour("default: blue"), refusal: ".spec.colour would be read as another value"},
		"no null in use":    {from: v1(fields(nullable)), object: "{colour: red}", to: v1(both)},

		"a wider type":           {from: v1(fields(size)), object: "{size: 1}", to: v1(fields("size: {x-kubernetes-int-or-string: true}"))},
		"a narrower one, unused": {from: v1(fields("size: {type: number}")), object: "{size: 1}", to: v1(fields(size))},
		"a narrower one, in use": {from: v1(fields("size: {type: number}")), object: "{size: 1.5}", to: v1(fields(size)), refusal: ".spec.size would have the wrong type in default/one"},
		"another type":           {from: v1(both), object: red, to: v1(fields(size + ", colour: {type: boolean}")), refusal: ".spec.colour would have the wrong type"},

		"a status subresource comes": {from: v1(both), object: red, to: version("v1", stored+status, both)},
		"a status subresource goes":  {from: version("v1", stored+status, both), object: red, to: v1(both)},
		"storage moves, and fits":    {from: v1(both), object: "{size: 1}", to: version("v2", stored, fields(size))},
		"storage moves, and does not": {from: v1(both), object: red, to: version("v1", served, both) + version("v2", stored, fields(size)),
			refusal: "v2 .spec.colour would be dropped in default/one"},
		"a new version shows less": {from: v1(both), object: red, to: v1(both) + version("v2", served, fields(size))},
		"a new version misreads":   {from: v1(both), object: red, to: v1(both) + version("v2", served, fields("size: {type: string}")), refusal: "v2 .spec.size would have the wrong type"},
		"a served version goes":    {from: v1(both) + version("v1beta1", served, both), object: red, to: v1(both)},
		"an old gap is no new loss": {from: v1(both) + version("v1beta1", served, fields(size)), object: red,
			to: colour("minLength: 2") + version("v1beta1", served, fields(size+", shape: {type: string}"))},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWidgets(t)
			w.mustOffer("only", 1, test.from)
			w.store("one", test.object)
			w.expect("only", 2, test.to, test.refusal, test.warning)
			if crd, err := w.installed(); err != nil || (test.refusal == "" && crd.Generation != 2) {
				t.Fatalf("the accepted change left %v, %v", crd, err)
			}
		})
	}
}

func TestObjectsMayStillBeInAnEarlierStorageVersion(t *testing.T) {
	w := newWidgets(t)
	both := fields(sizeAndColour)
	w.mustOffer("only", 1, v1(both))
	w.store("one", "{colour: red}")
	const hidden = "storage: false, served: false"
	w.mustOffer("only", 2, version("v1", hidden, both)+version("v2", stored, both))
	w.expect("only", 3, version("v1", hidden, fields(size))+version("v2", stored, both), "v1 .spec.colour would be dropped in default/one", "")

	w.mustOffer("only", 4, version("v1", hidden, both)+version("v2", stored+", served: false", both))
	w.expect("only", 5, version("v1", hidden, both)+version("v2", stored, fields(size)), "no version is served", "")
}

func TestAFieldThatNoServedVersionShowsIsNotDropped(t *testing.T) {
	const unserved = "storage: true, served: false"
	w, both, shown := newWidgets(t), fields(sizeAndColour), version("v2", served, fields(size))
	w.mustOffer("only", 1, v1(both))
	w.store("one", "{colour: red}")
	w.mustOffer("only", 2, version("v1", unserved, both)+shown)
	w.expect("only", 3, version("v1", unserved, fields(size))+shown, "v1 .spec.colour would be dropped in any object that has it", "")
	w.expect("only", 4, version("v1", unserved, fields("colour: {type: string}"))+shown, "", "")
}

func TestAnotherOwnersCopyIsProtected(t *testing.T) {
	t.Parallel()
	both, wide := fields(sizeAndColour), fields("size: {x-kubernetes-int-or-string: true}")
	for name, test := range map[string]struct{ older, newer, loss string }{
		"a new field":       {v1(fields(size)), v1(both), ""},
		"a tighter bound":   {v1(fields(size)), v1(fields("size: {type: integer, minimum: 1}")), ""},
		"a wider type":      {v1(fields(size)), v1(wide), ""},
		"a new version":     {v1(fields(size)), version("v2", stored, both), ""},
		"a dropped field":   {v1(both), v1(fields(size)), "v1 .spec.colour would be dropped"},
		"a narrower type":   {v1(wide), v1(fields(size)), "v1 .spec.size would have the wrong type"},
		"unknown fields":    {v1(anything), v1(both), "v1 .spec.* would be dropped"},
		"a subresource":     {version("v1", stored+status, both), v1(both), "v1 would have no status subresource"},
		"a storage version": {v1(both), version("v2", stored, fields(size)), "v1 .spec.colour would be dropped"},
	} {
		t.Run(name+", newer second", func(t *testing.T) {
			w := newWidgets(t)
			w.mustOffer("old", 1, test.older)
			refusal := ""
			if test.loss != "" {
				refusal = test.loss + " for owner old"
			}
			w.expect("new", 2, test.newer, refusal, "")
		})
		t.Run(name+", older second", func(t *testing.T) {
			w := newWidgets(t)
			w.mustOffer("new", 2, test.newer)
			w.expect("old", 1, test.older, "", test.loss)
			if shared := w.listed(); len(shared.Owners) != 2 || shared.Release != "2.0.0" {
				t.Fatalf("the CRD is now %v", shared)
			}
			// What the older copy has gone without is no reason to refuse the next release.
			w.expect("new", 3, strings.Replace(test.newer, "type: object", "description: New., type: object", 1), "", "")
		})
	}
}

func TestAFieldThatNoOtherOwnerHasCanGo(t *testing.T) {
	w := newWidgets(t)
	w.mustOffer("old", 1, v1(fields(size)))
	w.mustOffer("new", 2, v1(fields(sizeAndColour)))
	w.expect("new", 3, v1(fields("colour: {type: string}")), ".spec.size would be dropped for owner old", "")
	w.expect("new", 3, v1(fields(size)), "", "")
}

func TestANewStatusSubresourceWarnsOfOwnersThatWriteStatus(t *testing.T) {
	w := newWidgets(t)
	withStatus := func(settings string) string { return version("v1", settings, anything+", status: "+anything) }
	const ignored = "v1 .status would be ignored outside the status subresource"
	w.mustOffer("old", 1, withStatus(stored))
	w.expect("new", 2, withStatus(stored+status), "", ignored+" for owner old")
	w.expect("old", 1, withStatus(stored), "", ignored)
}

func TestAnInvalidSchemaIsAnErrorFromAnyOwner(t *testing.T) {
	w := newWidgets(t)
	w.mustOffer("first", 2, v1(fields(size)))
	for owner, release := range map[string]int{"first": 0, "older": 1, "newer": 3} {
		_, err := w.offer(owner, release, v1(`{$ref: "#/definitions/spec"}`))
		testbed.Mentions(t, fmt.Sprint(err), "ref")
	}
}

func TestARecordWithNoOutlinesProtectsTheInstalledFields(t *testing.T) {
	w := newWidgets(t)
	crd := w.parse(w.definition(v1(fields(sizeAndColour))))[0]
	crd.Annotations = map[string]string{"crdbus.dev/owners": `{"format":1,"release":"1.0.0","owners":{"a":["v1"],"b":["v1"]}}`}
	w.cluster.Install(t, testbed.CRD{CustomResourceDefinition: crd})
	w.expect("a", 2, v1(fields(size)), ".spec.colour would be dropped for owner b", "")
}

func TestScopeAndKindNeverChange(t *testing.T) {
	w := newWidgets(t)
	text := w.release(size, "v1")
	w.mustOffer("first", 2, v1(fields(size)))
	for want, changed := range map[string]string{
		"spec.scope changes from Namespaced to Cluster": strings.Replace(text, "Namespaced", "Cluster", 1),
		"spec.names.kind changes from Widget to Gadget": strings.Replace(text, "kind: Widget", "kind: Gadget", 1),
	} {
		for _, owner := range []sharedcrd.Owner{{Name: "first", Release: "3.0.0"}, {Name: "second", Release: "1.0.0"}} {
			_, err := w.shared.ForceInstall(t.Context(), owner, w.parse(changed)...)
			testbed.Mentions(t, fmt.Sprint(err), want)
		}
	}
}

func TestWithoutTheRightToListOnlyAPossibleLossIsRefused(t *testing.T) {
	w := newWidgets(t)
	w = w.as(w.cluster.User(t, testbed.Rule(apiextensionsv1.GroupName, "customresourcedefinitions")).Access)
	right := "the right to list " + w.Name + " in all namespaces"
	w.mustOffer("only", 1, v1(fields(size)))
	w.expect("only", 2, v1(fields(sizeAndColour)), "", right)
	w.expect("only", 3, v1(fields(size)), right+"; v1 .spec.colour would be dropped", "")
	w.expect("only", 3, v1(anything), "", right)
	w.expect("only", 4, v1("{type: object, x-kubernetes-preserve-unknown-fields: true, properties: {"+size+"}}"), ".spec.size would have the wrong type", "")
	w.expect("older", 1, v1(fields(size)), "", "")

	_, err := w.shared.Uninstall(t.Context(), "only", w.Name)
	testbed.Must(t, err)
	_, err = w.shared.Uninstall(t.Context(), "older", w.Name)
	testbed.Mentions(t, fmt.Sprint(err), right)
}

func TestALargeKindIsReadInPagesAndGivesAShortRefusal(t *testing.T) {
	w := newWidgets(t)
	const count = 1200
	bulk.Load(t, w.cluster, w.CRD, count, func(i int) *unstructured.Unstructured {
		return w.Object(fmt.Sprint("team-", i%3), fmt.Sprintf("w%04d", i), map[string]any{"colour": secret, fmt.Sprint("key", i, strings.Repeat("y", 500)): secret})
	})
	w.mustOffer("only", 1, v1(anything))
	proxy := testbed.NewAPIProxy(t, w.cluster.Access)
	var expired atomic.Bool
	proxy.Intercept(func(out http.ResponseWriter, r *http.Request, forward http.Handler) {
		next := r.URL.Query().Get("continue")
		if next == "" || expired.Swap(true) {
			forward.ServeHTTP(out, r)
			return
		}
		out.Header().Set("Content-Type", "application/json")
		out.WriteHeader(http.StatusGone)
		fmt.Fprintf(out, `{"apiVersion":"v1","kind":"Status","status":"Failure","code":410,"reason":"Expired","metadata":{"continue":%q}}`, next)
	})
	_, err := w.as(proxy.Access).offer("only", 2, v1(fields(size)))

	refusal := fmt.Sprint(err)
	testbed.Mentions(t, refusal, fmt.Sprintf("v1 .spec.colour would be dropped in team-0/w0000, team-0/w0003, team-0/w0006 and %d more", count-3))
	if len(refusal) > 4000 || strings.Contains(refusal, secret) {
		t.Errorf("the refusal is long, or shows a value: %s", refusal)
	}
	pages := proxy.Requests("/v1/widgets")
	for _, page := range pages {
		if page.Query.Get("limit") == "" {
			t.Errorf("a list had no limit: %v", page)
		}
	}
	if len(pages) < 2 {
		t.Errorf("the kind was read in %d pages", len(pages))
	}
}

func TestTheCommandWarnsRefusesAndForces(t *testing.T) {
	w := newWidgets(t)
	crdbus := testbed.CrdbusCLI(t, w.cluster.Access)
	folder := t.TempDir()
	install := func(spec string, more ...string) (string, error) {
		testbed.Must(t, os.WriteFile(filepath.Join(folder, "crd.yaml"), []byte(w.definition(v1(spec))), 0o600))
		stdout, stderr, err := crdbus.Run(append([]string{"crds", "install", "-f", folder, "--owner", "only"}, more...)...)
		return stdout + stderr, err
	}
	succeeds := func(spec string, more ...string) string {
		output, err := install(spec, more...)
		if err != nil {
			t.Fatalf("%v: %s", err, output)
		}
		return output
	}
	testbed.Must(t, os.WriteFile(filepath.Join(folder, "kustomization.yaml"), []byte("resources: [crd.yaml]\n"), 0o600))
	testbed.Mentions(t, succeeds(fields(size)), "created", "kustomization.yaml skipped")
	w.store("one", "{size: 0}")

	testbed.Mentions(t, succeeds(fields("size: {type: integer, minimum: 1}")), "upgraded", "warning: "+w.Name, ".spec.size would fail validation", "default/one")
	testbed.Mentions(t, succeeds(fields("size: {x-kubernetes-int-or-string: true}")), "upgraded")
	testbed.Mentions(t, succeeds("{type: object, additionalProperties: true}"), "upgraded")
	output, err := install("{type: object}")
	if err == nil {
		t.Fatalf("a loss was accepted: %s", output)
	}
	testbed.Mentions(t, output, "v1 .spec.size would be dropped in default/one", "--force")
	testbed.Mentions(t, succeeds("{type: object}", "--force"), "upgraded", "forced, although v1 .spec.size would be dropped in default/one")
}
