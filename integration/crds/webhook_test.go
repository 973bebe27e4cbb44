package crds_test

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/workers/sharedcrd"
)

// converter is a conversion webhook. Where other versions have spec.size, v2 has spec.replicas.
type converter struct {
	url string
	ca  []byte
	// down makes every call fail.
	down atomic.Bool
}

func newConverter(t *testing.T) *converter {
	c := &converter{}
	server := httptest.NewTLSServer(c)
	t.Cleanup(server.Close)
	c.url, c.ca = server.URL, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	return c
}

func (c *converter) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var review apiextensionsv1.ConversionReview
	if err := json.NewDecoder(r.Body).Decode(&review); err != nil || c.down.Load() {
		http.Error(w, "the converter is down", http.StatusBadGateway)
		return
	}
	review.Response = &apiextensionsv1.ConversionResponse{UID: review.Request.UID, Result: metav1.Status{Status: metav1.StatusSuccess}}
	for _, raw := range review.Request.Objects {
		object := &unstructured.Unstructured{}
		if err := object.UnmarshalJSON(raw.Raw); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		object.SetAPIVersion(review.Request.DesiredAPIVersion)
		from, to := "replicas", "size"
		if object.GroupVersionKind().Version == "v2" {
			from, to = to, from
		}
		if spec, _ := object.Object["spec"].(map[string]any); spec[from] != nil {
			spec[to] = spec[from]
			delete(spec, from)
		}
		review.Response.ConvertedObjects = append(review.Response.ConvertedObjects, runtime.RawExtension{Object: object})
	}
	_ = json.NewEncoder(w).Encode(review) // The API server reports a broken reply.
}

// conversion returns spec.conversion, to follow spec.versions.
func (c *converter) conversion(ca []byte) string {
	return fmt.Sprintf("  conversion: {strategy: Webhook, webhook: {conversionReviewVersions: [v1], clientConfig: {url: %q, caBundle: %q}}}\n",
		c.url, base64.StdEncoding.EncodeToString(ca))
}

func TestAPlaceholderCAIsNamedAndAnInjectedOneStays(t *testing.T) {
	w := newWidgets(t)
	hook := newConverter(t)
	placeholder := hook.conversion([]byte("\n"))
	ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
	defer cancel()
	_, err := w.shared.Install(ctx, sharedcrd.Owner{Name: "only"}, w.parse(w.definition(v1(anything)+placeholder))...)
	testbed.Mentions(t, fmt.Sprint(err), "the caBundle of its conversion webhook holds no certificate")
	if ctx.Err() != nil {
		t.Fatal("the cause was named only at the time-out")
	}

	w.cluster.Patch(t, w.DeepCopy(), fmt.Sprintf(`{"spec":{"conversion":{"webhook":{"clientConfig":{"caBundle":%q}}}}}`, base64.StdEncoding.EncodeToString(hook.ca)))
	versions := version("v1", served, anything) + version("v2", stored, anything)
	for _, conversion := range []string{placeholder, hook.conversion(nil)} {
		w.expect("only", 0, versions+conversion, "", "")
		crd, err := w.installed()
		testbed.Must(t, err)
		if ca := crd.Spec.Conversion.Webhook.ClientConfig.CABundle; !bytes.Equal(ca, hook.ca) || len(crd.Spec.Versions) != 2 {
			t.Fatalf("the CRD has %d versions and the CA %q", len(crd.Spec.Versions), ca)
		}
	}
}

func TestASharedWebhookTakesTheCAOfANewerCopyAtItsAddress(t *testing.T) {
	w := newWidgets(t)
	// With one version, the webhook is never called.
	copyWith := func(service string, ca []byte) string {
		return v1(anything) + fmt.Sprintf("  conversion: {strategy: Webhook, webhook: {conversionReviewVersions: [v1], clientConfig: {service: {namespace: default, name: %s}, caBundle: %q}}}\n",
			service, base64.StdEncoding.EncodeToString(ca))
	}
	expectCA := func(when string, want []byte) {
		t.Helper()
		crd, err := w.installed()
		testbed.Must(t, err)
		if !bytes.Equal(crd.Spec.Conversion.Webhook.ClientConfig.CABundle, want) {
			t.Fatalf("the CRD has the wrong CA after %s", when)
		}
	}
	first := newConverter(t).ca
	second := bytes.Repeat(first, 2) // Another bundle, without the cost of generating keys.
	w.mustOffer("a", 1, copyWith("hook", first))
	w.expect("b", 1, copyWith("hook", first), "", "")
	w.expect("a", 2, copyWith("hook", second), "", "")
	expectCA("a later release", second)
	for _, release := range []int{1, 2} {
		w.expect("b", release, copyWith("hook", first), "", "keeps its installed caBundle")
		expectCA("a copy that is no newer", second)
	}
	w.expect("b", 2, copyWith("hook", nil), "", "")
	w.expect("b", 3, copyWith("hook", []byte("\n")), "", "")
	expectCA("a placeholder", second)
	w.expect("b", 4, copyWith("elsewhere", first), "", "")
	expectCA("a copy with another address", second)

	_, err := w.shared.ForceInstall(t.Context(), sharedcrd.Owner{Name: "a", Release: "4.0.0"}, w.parse(w.definition(copyWith("hook", first)))...)
	testbed.Must(t, err)
	expectCA("a forced copy of the same release", first)
}

func TestACRDThatWasNeverServedCanBeUninstalled(t *testing.T) {
	w := newWidgets(t)
	w.mustOffer("only", 0, v1(anything))
	clash := w.parse(w.definition(v1(anything)))[0]
	clash.Name, clash.Spec.Names.Plural = "others."+w.Spec.Group, "others"
	_, err := w.shared.Install(t.Context(), sharedcrd.Owner{Name: "only"}, clash)
	testbed.Mentions(t, fmt.Sprint(err), "already in use")
	results, err := w.shared.Uninstall(t.Context(), "only", clash.Name)
	testbed.Mentions(t, fmt.Sprint(results, err), clash.Name+" deleted")
}

func TestConversionWebhooks(t *testing.T) {
	t.Parallel()
	replicas := fields("replicas: {type: integer}")
	loose := version("v2", served, anything) + v1(anything)
	moved := version("v1", served, anything) + version("v2", stored, anything)
	for name, test := range map[string]struct {
		// history is installed with the webhook, and the object is stored after its first release.
		history  []string
		object   string
		down     bool
		to       string
		dropHook bool
		refusal  string
		warning  string
	}{
		"storage moves to a schema that the webhook fills": {history: []string{v1(fields(size))}, object: "{size: 1}",
			to: version("v1", served, fields(size)) + version("v2", stored, replicas)},
		"a converted field goes": {history: []string{loose}, object: "{size: 1}",
			to: version("v2", served, fields(size)) + v1(anything), refusal: "v2 .spec.replicas would be dropped in default/one"},
		"it is down, and the storage version changes": {history: []string{loose}, object: "{size: 1}", down: true,
			to: version("v2", served, anything) + v1(fields(size))},
		"it is down, and another version could lose": {history: []string{loose}, object: "{size: 1}", down: true,
			to: version("v2", served, replicas) + v1(anything), refusal: "conversion webhook for"},
		"it goes, and its version with it":    {history: []string{loose}, object: "{size: 1}", to: v1(anything), dropHook: true},
		"it goes, and it changed nothing":     {history: []string{loose, moved}, object: "{colour: red}", to: moved, dropHook: true},
		"it goes, and it converted a field":   {history: []string{loose, moved}, object: "{size: 1}", to: moved, dropHook: true, refusal: "v2 .spec.replicas would be dropped in default/one"},
		"it goes while down, and is needless": {history: []string{loose}, object: "{size: 1}", down: true, to: loose, dropHook: true},
		"it goes while down, and is needed":   {history: []string{loose, moved}, object: "{size: 1}", down: true, to: moved, dropHook: true, refusal: "without the conversion webhook"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWidgets(t)
			hook := newConverter(t)
			for i, versions := range test.history {
				w.mustOffer("only", i+1, versions+hook.conversion(hook.ca))
				if i == 0 {
					w.store("one", test.object)
				}
			}
			hook.fail(w, test.down)
			if !test.dropHook {
				test.to += hook.conversion(nil)
			}
			w.expect("only", len(test.history)+1, test.to, test.refusal, test.warning)
		})
	}
}

// fail stops the webhook if down is true, and waits until the API server has no conversions cached.
func (c *converter) fail(w widgets, down bool) {
	if !down {
		return
	}
	c.down.Store(true)
	w.cluster.Patch(w.t, w.DeepCopy(), fmt.Sprintf(`{"spec":{"conversion":{"webhook":{"clientConfig":{"url":%q}}}}}`, c.url+"/down"))
	testbed.Eventually(w.t, func() error {
		for _, version := range []string{"v1", "v2"} {
			if _, err := w.objects(version).List(w.t.Context(), metav1.ListOptions{Limit: 10}); err != nil {
				return nil
			}
		}
		return fmt.Errorf("every version can still be listed")
	})
}

func TestAnotherOwnerKeepsItsConversionWebhook(t *testing.T) {
	w := newWidgets(t)
	hook := newConverter(t)
	w.mustOffer("old", 1, v1(anything)+hook.conversion(hook.ca))
	w.expect("new", 2, version("v2", stored, anything), "v1 would have no conversion webhook for owner old", "")
}

func TestUninstallNeedsNoWebhook(t *testing.T) {
	t.Parallel()
	for want, later := range map[string]string{
		"still has objects, such as default/one": "",
		"conversion webhook for":                 version("v1", served, anything) + version("v2", stored, anything),
	} {
		t.Run(want, func(t *testing.T) {
			w := newWidgets(t)
			hook := newConverter(t)
			w.mustOffer("only", 1, version("v2", served, anything)+v1(anything)+hook.conversion(hook.ca))
			w.store("one", "{size: 1}")
			if later != "" {
				w.mustOffer("only", 2, later+hook.conversion(hook.ca))
			}
			hook.fail(w, true)
			results, err := w.shared.Uninstall(t.Context(), "only", w.Name)
			testbed.Must(t, err)
			testbed.Mentions(t, results[0].String(), "kept", want)
			if owners := w.listed().Owners; len(owners) > 0 {
				t.Fatalf("the owners are still %v", owners)
			}
		})
	}
}
