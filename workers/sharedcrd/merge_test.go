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
// A release of the form ANNOTATION=VALUE is stated by the CRD, and not by its owner.
func offerOf(t rapid.TB, owner, release, version, schema string) offer {
	crds, err := Parse("test", strings.NewReader(fmt.Sprintf(`{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition,
  metadata: {name: widgets.example.com},
  spec: {group: example.com, scope: Namespaced, names: {kind: Widget, plural: widgets},
    versions: [{name: %s, served: true, storage: true, schema: {openAPIV3Schema: {type: object, %s}}}]}}`, version, schema)))
	if err != nil {
		t.Fatal(err)
	}
	if annotation, value, ok := strings.Cut(release, "="); ok {
		crds[0].Annotations, release = map[string]string{annotation: value}, ""
	}
	return newOffer(Owner{owner, release}, crds[0])
}

func TestWhichCopyIsNewer(t *testing.T) {
	const (
		a     = "properties: {a: {type: string}}"
		ab    = "properties: {a: {type: string}, b: {type: string}}"
		ac    = "properties: {a: {type: string}, c: {type: string}}"
		open  = a + ", x-kubernetes-preserve-unknown-fields: true"
		wider = "properties: {a: {x-kubernetes-int-or-string: true}}"
		ruled = "properties: {a: {type: string, pattern: '^x'}}"
		enumX = "properties: {a: {type: string, enum: [p]}}"
		enumY = "properties: {a: {type: string, enum: [p, q]}}"

		bundle = "gateway.networking.k8s.io/bundle-version="
	)
	for _, test := range []struct {
		name, have, haveRelease, offered, release string
		fromOwner, fromAnother                    age
	}{
		{"the same", a, "", a, "", newer, unordered},
		{"a new field", a, "", ab, "", newer, newer},
		{"a missing field", ab, "", a, "", fewerFields, fewerFields},
		{"a wider type", a, "", wider, "", newer, newer},
		{"no unknown fields", open, "", a, "", newer, fewerFields},
		{"a new enum value", enumX, "", enumY, "", newer, newer},
		{"a missing enum value", enumY, "", enumX, "", newer, fewerFields},
		{"forks", ab, "", ac, "", newer, forked},
		{"a rule", a, "", ruled, "", newer, unordered},
		{"a rule, from the first to state a release", a, "", ruled, "1.0.0", newer, newer},
		{"a missing field, from the first to state a release", ab, "", a, "1.0.0", newer, fewerFields},
		{"a missing field, from a later release", ab, "1.9.0", a, "v1.10.0", newer, newer},
		{"a new field, from an earlier release", a, "1.0.0", ab, "1.0.0-rc.1", older, older},
		{"a new field, from an earlier Gateway API bundle", a, bundle + "v1.2.0", ab, bundle + "v1.1.0", older, older},
	} {
		t.Run(test.name, func(t *testing.T) {
			installed := offerOf(t, "first", test.haveRelease, "v1", test.have).first()
			for owner, want := range map[string]age{"first": test.fromOwner, "second": test.fromAnother} {
				o := offerOf(t, owner, test.release, "v1", test.offered)
				p, err := merge(installed, o)
				if err != nil || p.age != want {
					t.Fatalf("from %s: got age %d and %v, want %d", owner, p.age, err, want)
				}
				inForce := installed
				if want.replaces() {
					inForce = o.crd
				}
				if !equality.Semantic.DeepEqual(p.crd.Spec, inForce.Spec) {
					t.Errorf("from %s: the definition became %v", owner, p.crd.Spec)
				}
			}
		})
	}
}

func withWebhook(o offer, url string) offer {
	o.crd.Spec.Conversion = &apiextensionsv1.CustomResourceConversion{Strategy: apiextensionsv1.WebhookConverter,
		Webhook: &apiextensionsv1.WebhookConversion{ClientConfig: &apiextensionsv1.WebhookClientConfig{URL: &url}}}
	return o
}

func TestOnlyASoleOwnerMovesTheConversionWebhook(t *testing.T) {
	installed := withWebhook(offerOf(t, "first", "", "v1", ""), "https://first.example.com").first()
	for owner, want := range map[string]string{"first": "https://moved.example.com", "second": "https://first.example.com"} {
		p, err := merge(installed, withWebhook(offerOf(t, owner, "", "v2", ""), "https://moved.example.com"))
		if err != nil {
			t.Fatal(err)
		}
		if got := *p.crd.Spec.Conversion.Webhook.ClientConfig.URL; got != want {
			t.Errorf("%s left the webhook at %s, want %s", owner, got, want)
		}
		if warnings := fmt.Sprint(p.result.Warnings); !strings.Contains(warnings, "v1 stays") {
			t.Errorf("%s was warned of %s", owner, warnings)
		}
	}
}

func TestAnOlderVersionIsServedUnlessItWouldBeMisread(t *testing.T) {
	const size = "properties: {size: {type: integer}}"
	plain := func(version, schema string) offer { return offerOf(t, "owner-of-"+version, "", version, schema) }
	hooked := func(version string) offer { return withWebhook(plain(version, size), "https://hook.example.com") }
	for name, test := range map[string]struct {
		installed, older offer
		served           bool
		warning          string
	}{
		"the same fields":           {plain("v1", size), plain("v1alpha1", size), true, ""},
		"a field that was dropped":  {plain("v1", ""), plain("v1alpha1", size), true, "v1alpha1 .size would be dropped"},
		"another type":              {plain("v1", "properties: {size: {type: string}}"), plain("v1alpha1", size), false, "v1alpha1 would not be served"},
		"the installed one's hook":  {hooked("v1"), plain("v1alpha1", size), false, "v1alpha1 would not be served"},
		"a hook that is not in use": {plain("v1", size), hooked("v1alpha1"), false, "v1alpha1 would not be served"},
	} {
		p, err := merge(test.installed.first(), test.older)
		if err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		warnings := strings.Join(p.result.Warnings, "\n")
		if served := versionOf(p.crd, "v1alpha1") != nil; served != test.served || !strings.Contains(warnings, test.warning) || (test.warning == "") != (warnings == "") {
			t.Errorf("%s: served is %t, with warnings %q", name, served, warnings)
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
			p, err := merge(installed, o)
			if err != nil {
				t.Fatal(err)
			}
			installed = p.crd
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

func TestAnOwnerOfEarlierVersionsDoesNotHoldBackAnUpdate(t *testing.T) {
	const low, high = "properties: {size: {type: integer, maximum: 5}}", "properties: {size: {type: integer, maximum: 9}}"
	for name, joiner := range map[string]offer{
		"served":     offerOf(t, "second", "", "v1alpha1", low),
		"not served": withWebhook(offerOf(t, "second", "", "v1alpha1", low), "https://hook.example.com"),
	} {
		joined, err := merge(offerOf(t, "first", "", "v1", low).first(), joiner)
		if err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		if p, err := merge(joined.crd, offerOf(t, "first", "", "v1", high)); err != nil || p.age != newer {
			t.Errorf("%s: the update has age %d and error %v, want it newer", name, p.age, err)
		}
		joiner.force = true
		if p, err := merge(joined.crd, joiner); err != nil || p.age.replaces() {
			t.Errorf("%s: the older copy, forced, has age %d and error %v", name, p.age, err)
		}
	}
}
