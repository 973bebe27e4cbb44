package pipeline_test

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"testing"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/watcher"
	"github.com/crdbus/crdbus/workers"
)

func unavailable(w http.ResponseWriter, _ *http.Request) {
	http.Error(w, "overloaded", http.StatusServiceUnavailable)
}

func wantMention(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not mentioned in: %s", part, text)
		}
	}
}

// widgetsV2 is the fixture's kind at its second version.
func (f *fixture) widgetsV2() *unstructured.Unstructured {
	kind := f.widgets.Empty()
	kind.SetAPIVersion(f.widgets.Spec.Group + "/v2")
	return kind
}

func TestControllerWaitsWhileItsVersionIsNotServed(t *testing.T) {
	f := newFixture(t)
	both := f.widgets.WithVersion("v2")
	f.cluster.Install(t, both)
	f.Start(t)
	v1, v2 := f.run(controller{name: "v1"}), f.run(controller{name: "v2", kind: f.widgetsV2()})
	before := f.applyWidgets("before")
	v1.waitSaw(before)
	v2.waitSaw(before)

	upgraded := f.widgets.WithVersion("v2")
	upgraded.Spec.Versions[1].Served = false
	f.cluster.Install(t, upgraded)
	wantMention(t, f.waitKind("v2", "widgets", protocol.Unavailable, protocol.ReasonVersionNotServed).Message, "v2", "served: v1")
	during := f.applyWidgets("during")
	v1.waitSaw(during)

	f.cluster.Install(t, both)
	v2.waitSaw(during)
	v2.neverSawGone()
}

func TestFailingConversionStopsOnlyTheVersionThatNeedsIt(t *testing.T) {
	f := newFixture(t)
	broken := f.widgets.WithVersion("v2")
	broken.Spec.Conversion = &apiextensionsv1.CustomResourceConversion{
		Strategy: apiextensionsv1.WebhookConverter,
		Webhook: &apiextensionsv1.WebhookConversion{
			ClientConfig:             &apiextensionsv1.WebhookClientConfig{URL: new("https://" + testbed.FreeAddress(t))},
			ConversionReviewVersions: []string{"v1"},
		},
	}
	f.cluster.Install(t, broken)
	widget := f.applyWidgets("one")
	f.Start(t)
	v1, v2 := f.run(controller{name: "v1"}), f.run(controller{name: "v2", kind: f.widgetsV2()})
	f.waitKind("v2", "widgets", protocol.Unavailable, protocol.ReasonConversionFailing)
	v1.waitSaw(widget)

	f.cluster.Patch(t, broken.DeepCopy(), `{"spec":{"conversion":{"strategy":"None","webhook":null}}}`)
	v2.waitSaw(widget)
}

func TestKindOverTheSizeLimitStopsNoOther(t *testing.T) {
	f := newFixture(t)
	gadgets := testbed.NewCRD("Gadget")
	f.cluster.Install(t, f.widgets, gadgets)
	for _, name := range numbered(3) {
		f.cluster.Apply(t, gadgets.Object(f.namespace, name, map[string]any{"data": strings.Repeat("x", 50_000)}))
	}
	options := f.WatcherOptions()
	options.MaxKindBytes = 100_000
	w, err := watcher.New(options)
	testbed.Must(t, err)
	testbed.StartRole(t, w)
	f.StartDispatcher(t)
	f.run(controller{name: "gadgets", kind: gadgets.Empty()})
	r := f.run(controller{})

	wantMention(t, f.waitKind("gadgets", "gadgets", protocol.Unavailable, protocol.ReasonTooLarge).Message, "--max-kind-bytes")
	r.waitSaw(f.applyWidgets("one"))
}

func TestGrantingAForbiddenWatchIsEnough(t *testing.T) {
	f := newFixture(t)
	f.cluster.Install(t, f.widgets)
	widget := f.applyWidgets("one")
	user := f.cluster.User(t,
		testbed.Rule("coordination.k8s.io", "leases"),
		testbed.Rule("apiextensions.k8s.io", "customresourcedefinitions", "list", "watch"))
	f.As(user.Access).StartWatcher(t)
	f.StartDispatcher(t)
	r := f.run(controller{})

	for _, verb := range []string{"list", "watch"} {
		f.WaitController(t, "widgets", func(c protocol.ControllerStatus) bool {
			kind := c.Kinds[0]
			return c.State == protocol.ControllerWaiting && kind.Reason == protocol.ReasonForbidden &&
				strings.Contains(kind.Message, "cannot "+verb+` resource "widgets"`)
		})
		user.Grant(t, testbed.Rule(f.widgets.Spec.Group, "widgets", verb))
	}
	r.waitSaw(widget)
}

func TestForbiddenReadOfAnUndeclaredKindFailsOnlyItsKey(t *testing.T) {
	f := newFixture(t)
	f.cluster.Install(t, f.widgets)
	f.applyWidgets("a-nosy", "b", "c")
	f.Start(t)
	f.Pipeline = f.As(f.cluster.User(t, testbed.Rule(f.widgets.Spec.Group, "widgets")).Access)
	r := f.run(controller{step: func(ctx context.Context, c client.Client, object *unstructured.Unstructured) (reconcile.Result, error) {
		if object.GetName() != "a-nosy" {
			return reconcile.Result{}, nil
		}
		settings := f.configMap("settings")
		return reconcile.Result{}, c.Get(ctx, client.ObjectKeyFromObject(settings), settings)
	}})

	r.waitCall("was forbidden", func(c call) bool { return apierrors.IsForbidden(c.err) })
	r.waitNames("b", "c")
	status := f.WaitController(t, "widgets", func(c protocol.ControllerStatus) bool { return len(c.Failures) == 1 })
	wantMention(t, status.Failures[0].Error, "forbidden", "configmaps")
}

// sizedWidget is a Go type that is stricter than its CRD's schema.
type sizedWidget struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Size int `json:"size"`
	} `json:"spec"`
}

func (w *sizedWidget) DeepCopyObject() runtime.Object {
	other := *w
	w.DeepCopyInto(&other.ObjectMeta)
	return &other
}

func TestObjectThatDoesNotDecodeIsNamedAndStopsNoOther(t *testing.T) {
	f := newFixture(t)
	f.cluster.Install(t, f.widgets)
	good := numbered(99)
	f.applyWidgets(good...)
	bad := f.widgets.Object(f.namespace, "n050-bad", map[string]any{"size": "large"})
	f.cluster.Apply(t, bad)
	f.Start(t)

	w := f.NewWorker(t, func(o *workers.Options) {
		o.Scheme = runtime.NewScheme()
		o.Scheme.AddKnownTypeWithName(f.widgets.GVK(), &sizedWidget{})
	})
	recorders := map[string]*recorder{}
	for name, predicates := range map[string][]predicate.Predicate{"plain": nil, "filtered": {predicate.GenerationChangedPredicate{}}} {
		recorders[name] = &recorder{t: t, worker: w, controller: controller{
			kind: f.widgets.Empty(),
			step: func(ctx context.Context, c client.Client, object *unstructured.Unstructured) (reconcile.Result, error) {
				return reconcile.Result{}, c.Get(ctx, client.ObjectKeyFromObject(object), &sizedWidget{})
			},
		}}
		testbed.Must(t, w.Controller(name).For(&sizedWidget{}, predicates...).Complete(recorders[name]))
	}
	f.RunWorker(t, w)

	for name, r := range recorders {
		r.waitNames(good...)
		status := f.WaitController(t, name, func(c protocol.ControllerStatus) bool { return len(c.Failures) == 1 })
		wantMention(t, status.Failures[0].Error, bad.GetName(), "does not decode", "size")
	}
	f.cluster.Patch(t, bad, `{"spec":{"size":3}}`)
	for name, r := range recorders {
		r.waitSaw(bad)
		f.WaitController(t, name, func(c protocol.ControllerStatus) bool { return len(c.Failures) == 0 })
	}
}

func TestPanicsAreRetriedAndTerminalErrorsAreNot(t *testing.T) {
	f := newFixture(t)
	f.cluster.Install(t, f.widgets)
	f.applyWidgets("panics", "hopeless", "fine")
	f.Start(t)
	r := f.run(controller{step: func(_ context.Context, _ client.Client, object *unstructured.Unstructured) (reconcile.Result, error) {
		switch object.GetName() {
		case "panics":
			panic("on purpose")
		case "hopeless":
			return reconcile.Result{}, reconcile.TerminalError(errors.New("beyond repair"))
		}
		return reconcile.Result{}, nil
	}})

	r.waitNames("fine")
	status := f.WaitController(t, "widgets", func(c protocol.ControllerStatus) bool {
		return c.Keys.Failed == 1 && len(c.Failures) == 2 && c.Failures[1].Attempts >= 3
	})
	wantMention(t, status.Failures[0].Error, "beyond repair")
	wantMention(t, status.Failures[1].Error, "panic: on purpose")
	staysAt(t, "reconciles that did not panic", r.count)
}
