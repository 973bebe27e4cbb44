package sharedcrd

import (
	"fmt"
	"strings"
	"testing"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"pgregory.net/rapid"
)

// offerOf takes the schema of the CRD's one version, without its braces and type.
func offerOf(t rapid.TB, owner, release, version, schema string) offer {
	crds, err := Parse("test", strings.NewReader(fmt.Sprintf(`{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition,
  metadata: {name: widgets.example.com},
  spec: {group: example.com, scope: Namespaced, names: {kind: Widget, plural: widgets},
    versions: [{name: %s, served: true, storage: true, schema: {openAPIV3Schema: {type: object, %s}}}]}}`, version, schema)))
	if err != nil {
		t.Fatal(err)
	}
	return newOffer(Owner{owner, release}, crds[0])
}

func TestMergeDecisions(t *testing.T) {
	const (
		a     = "properties: {a: {type: string}}"
		ab    = "properties: {a: {type: string}, b: {type: string}}"
		ac    = "properties: {a: {type: string}, c: {type: string}}"
		short = "properties: {a: {type: string, maxLength: 5}}"
		ruled = "properties: {a: {type: string, pattern: '^x'}}"
		enumX = "properties: {a: {type: string, enum: [p]}}"
		enumY = "properties: {a: {type: string, enum: [p, q]}}"
	)
	for _, test := range []struct{ name, have, haveRelease, offered, release, want string }{
		{"the same", a, "", a, "", "kept"},
		{"a new field", a, "", ab, "", "upgraded"},
		{"a missing field", ab, "", a, "", "kept: the installed copy is newer"},
		{"a new enum value", enumX, "", enumY, "", "upgraded"},
		{"a missing enum value", enumY, "", enumX, "", "kept: the installed"},
		{"forks", ab, "", ac, "", "v1 .b: lacks the field; v1 .c: adds the field"},
		{"another type", a, "1.0.0", "properties: {a: {type: integer}}", "2.0.0", "v1 .a: changes from string to integer"},
		{"a newer release drops a field", ab, "1.0.0", a, "1.1.0", "v1 .b: lacks the field"},
		{"an older release needs a dropped field", a, "1.1.0", ab, "1.0.0", "v1 .b: adds the field"},
		{"a newly required field", a, "", ab + ", required: [b]", "", "v1 .b: is required"},
		{"a required field with a default", a, "", "required: [b], properties: {a: {type: string}, b: {type: string, default: x}}", "", "upgraded"},
		{"a tighter bound", a, "1.0.0", short, "1.1.0", "v1 .a: is limited by maxLength"},
		{"a looser bound", short, "1.0.0", a, "1.1.0", "upgraded"},
		{"a rule, with no order", a, "", ruled, "", "pattern differs; nothing says which copy is newer"},
		{"a rule, from a newer release", a, "1.9.0", ruled, "v1.10.0", "upgraded"},
		{"a rule, from the first to state a release", a, "", ruled, "1.0.0", "upgraded"},
		{"a rule, from an older release", a, "1.0.0", ruled, "1.0.0-rc.1", "kept: the installed"},
	} {
		t.Run(test.name, func(t *testing.T) {
			installed := offerOf(t, "first", test.haveRelease, "v1", test.have).first()
			merged, result, err := merge(installed, offerOf(t, "second", test.release, "v1", test.offered))
			got := result.String()
			if err != nil {
				got = err.Error()
			} else if changed := !equality.Semantic.DeepEqual(merged.Spec, installed.Spec); changed != (result.Action == Upgraded) {
				t.Errorf("the result is %s, but changed is %t", result, changed)
			}
			if !strings.Contains(got, test.want) {
				t.Errorf("got %q, want %q", got, test.want)
			}
		})
	}
}

func TestConversionWebhookKeepsWorking(t *testing.T) {
	withWebhook := func(o offer, url, ca string) offer {
		o.crd.Spec.Conversion = &apiextensionsv1.CustomResourceConversion{Strategy: apiextensionsv1.WebhookConverter,
			Webhook: &apiextensionsv1.WebhookConversion{ClientConfig: &apiextensionsv1.WebhookClientConfig{URL: &url, CABundle: []byte(ca)}}}
		return o
	}
	installed := withWebhook(offerOf(t, "first", "", "v1", ""), "https://first.example.com", "injected").first()

	merged, _, err := merge(installed, withWebhook(offerOf(t, "first", "", "v2", ""), "https://moved.example.com", ""))
	if err != nil {
		t.Fatal(err)
	}
	if hook := webhookOf(merged.Spec.Conversion); *hook.URL != "https://moved.example.com" || string(hook.CABundle) != "injected" {
		t.Errorf("an upgrade left the webhook as %v", hook)
	}
	for _, version := range []string{"v2", "v1alpha1"} {
		if _, _, err := merge(installed, offerOf(t, "second", "", version, "")); err == nil || !strings.Contains(err.Error(), "conversion webhook") {
			t.Errorf("%s without a webhook gave %v", version, err)
		}
	}

	both := offerOf(t, "second", "2.0.0", "v2", "")
	both.crd.Spec.Versions = append(both.crd.Spec.Versions, *versionOf(merged, "v1"))
	if _, _, err := merge(merged, both); err == nil || !strings.Contains(err.Error(), "no conversion webhook") {
		t.Errorf("a newer copy with both versions and no webhook gave %v", err)
	}
}

func TestVersionsWithNoWebhookMustFitTheStorageVersion(t *testing.T) {
	for schema, want := range map[string]string{
		"properties: {replicas: {type: integer}}": "v1alpha1 .size: lacks the field in the storage version v1",
		"properties: {size: {type: string}}":      "v1alpha1 .size: changes from integer to string in the storage version v1",
	} {
		a, b := offerOf(t, "a", "", "v1alpha1", "properties: {size: {type: integer}}"), offerOf(t, "b", "", "v1", schema)
		for _, pair := range [][2]offer{{a, b}, {b, a}} {
			if _, _, err := merge(pair[0].first(), pair[1]); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("with %s second, got %v, want %q", pair[1].owner, err, want)
			}
		}
	}
}

func TestOrderOfInstallersDoesNotMatter(t *testing.T) {
	history := []struct{ version, schema string }{
		{"v1alpha1", "properties: {a: {type: string}}"},
		{"v1beta1", "properties: {a: {type: string}}"},
		{"v1", "properties: {a: {type: string}, b: {type: string}}"},
		{"v1", "properties: {a: {type: string}, b: {type: string}, c: {type: string}}"},
	}
	rapid.Check(t, func(t *rapid.T) {
		var installed *definition
		order := rapid.SliceOfN(rapid.IntRange(0, len(history)-1), 1, 6).Draw(t, "order")
		newest := 0
		for owner, i := range order {
			newest = max(newest, i)
			o := offerOf(t, fmt.Sprint("owner", owner), "", history[i].version, history[i].schema)
			if installed == nil {
				installed = o.first()
				continue
			}
			var err error
			if installed, _, err = merge(installed, o); err != nil {
				t.Fatal(err)
			}
		}
		want := offerOf(t, "", "", history[newest].version, history[newest].schema).crd.Spec.Versions[0]
		if got := versionOf(installed, want.Name); !equality.Semantic.DeepEqual(got, &want) {
			t.Fatalf("the newest version is %v, want %v", got, want)
		}
		for _, i := range order {
			if v := versionOf(installed, history[i].version); v == nil || !v.Served || v.Storage != (v.Name == want.Name) {
				t.Fatalf("an owner's version %s is %v", history[i].version, v)
			}
		}
	})
}
