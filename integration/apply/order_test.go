package apply_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/wrapper"
)

const (
	hold    = `{"metadata":{"finalizers":["example.com/hold"]}}`
	letGo   = `{"metadata":{"finalizers":null}}`
	limits  = "{apiVersion: v1, kind: LimitRange, metadata: {name: limits}, spec: {limits: [{type: Container, default: {cpu: 100m}}]}}"
	noPods  = "{apiVersion: v1, kind: ResourceQuota, metadata: {name: quota}, spec: {hard: {pods: '5'}}}"
	classed = "{apiVersion: v1, kind: Pod, metadata: {name: classed}, spec: {priorityClassName: %[1]s, serviceAccountName: shop, containers: [{name: a, image: a}]}}\n---\n" +
		"{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: %[1]s}, value: 7}"
)

func TestEveryOrderGivesTheSameEndState(t *testing.T) {
	for _, order := range []string{"forwards", "backwards"} {
		t.Run(order, func(t *testing.T) {
			s := newScene(t)
			documents := strings.Split(join(noPods, s.input("webhook-late", "widget", "crd-size-colour", "pod-before-account"), fmt.Sprintf(classed, s.namespace), limits), "\n---\n")
			if order == "backwards" {
				slices.Reverse(documents)
			}
			if out := s.succeeds(join(documents...)); strings.Count(out, " applied") != len(documents) {
				t.Fatal(out)
			}
			s.mustBeRed()
			testbed.Mentions(t, fmt.Sprint(s.live(s.input("pod-before-account")).Object["spec"]), "cpu:100m")
		})
	}
}

// The API server would accept an earlier write, under the old schema or without the defaults.
func TestObjectsWaitUntilANewSchemaOrNewDefaultsAreInUse(t *testing.T) {
	for resource, text := range map[string]func(*scene) string{
		"widgets": func(s *scene) string { return s.input("widget", "crd-size-colour") },
		"pods":    func(s *scene) string { return join(s.input("pod-before-account"), limits) },
	} {
		t.Run(resource, func(t *testing.T) {
			s := newScene(t)
			s.succeeds(s.input("crd-size"))
			var shapedAt atomic.Pointer[time.Time]
			var waited atomic.Bool
			proxy := testbed.NewAPIProxy(t, s.Access)
			proxy.Intercept(func(w http.ResponseWriter, r *http.Request, next http.Handler) {
				switch {
				case r.Method == http.MethodGet:
				case strings.Contains(r.URL.Path, "/customresourcedefinitions/"), strings.Contains(r.URL.Path, "/limitranges/"):
					shapedAt.Store(new(time.Now()))
				case strings.Contains(r.URL.Path, "/"+resource+"/"):
					if at := shapedAt.Load(); at == nil || time.Since(*at) < 2*time.Second {
						t.Errorf("%s was written too early", r.URL.Path)
					}
					waited.Store(true)
				}
				next.ServeHTTP(w, r)
			})
			testbed.CrdbusCLI(t, proxy.Access).With(text(s)).Succeeds(t, s.applyArgs(nil)...)
			if !waited.Load() {
				t.Errorf("no %s were written", resource)
			}
		})
	}
}

func TestObjectWaitsForItsWebhook(t *testing.T) {
	s := newScene(t)
	// This one also guards the scene's ConfigMaps, which cannot be deferred.
	webhook := strings.Replace(s.input("webhook-late"), "rules: [", `rules: [{apiGroups: [""], apiVersions: [v1], resources: [configmaps], operations: [CREATE]}, `, 1) +
		"  namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: " + s.namespace + "}}\n"
	s.succeeds(join(webhook, s.input("crd-size-colour", "widget")))
	testbed.Eventually(t, func() error {
		if s.Client.Create(t.Context(), s.parse(configMap)[0], client.DryRunAll) == nil {
			return fmt.Errorf("webhook %s is not called yet", s.crd.Name)
		}
		return nil
	})

	testbed.Mentions(t, s.succeeds(manifests(t, s.widget("one", 2), s.widget("two", 2))), "/one deferred: waits for a webhook", "/two deferred")
	testbed.Mentions(t, s.crdbus.With(configMap).Fails(t, s.applyArgs([]string{"--timeout=6s"})...), "failed calling webhook", "--timeout")
	retrying := s.start(configMap, "configmap/settings retrying")

	t.Log("a submission that mends the webhook is not held up by it")
	s.crdbus.With(join(s.input("csa-1"), webhook+"  failurePolicy: Ignore\n")).Succeeds(t, s.applyArgs(nil)...)
	testbed.Must(t, s.exit(retrying))
	s.waitSize("one", 2)
	s.waitSize("two", 2)
}

func TestDeferredEditYieldsToAnEditButNotToAStatus(t *testing.T) {
	s := newScene(t)
	// Without the subresource, a write of the status raises the generation.
	s.crd.Spec.Versions[0].Subresources = nil
	s.Install(t, s.crd)
	s.Apply(t, s.widget("reported", 1))
	s.Apply(t, s.widget("edited", 1))
	// The webhook stops only the deferred edits, so the other writes are sure to come first.
	webhook := s.parse(s.input("webhook-late") + "  matchConditions: [{name: edit, expression: object.spec.size == 2}]\n")[0]
	testbed.Must(t, s.Client.Create(t.Context(), webhook))
	testbed.Eventually(t, func() error {
		if s.Client.Create(t.Context(), s.widget("probe", 2), client.DryRunAll) == nil {
			return fmt.Errorf("webhook %s is not called yet", s.crd.Name)
		}
		return nil
	})
	testbed.Mentions(t, s.apply(s.widget("reported", 2), s.widget("edited", 2)), "/reported deferred", "/edited deferred")

	s.Patch(t, s.widget("reported", 1), `{"status":{"phase":"Ready"}}`)
	s.Patch(t, s.widget("edited", 1), `{"spec":{"size":3}}`)
	testbed.Must(t, s.Client.Delete(t.Context(), webhook))
	s.waitNoWrappers()
	s.mustHave(s.waitSize("reported", 2), "Ready", "status", "phase")
	s.waitSize("edited", 3)
}

func TestNothingIsCalledAppliedThatIsAboutToVanish(t *testing.T) {
	for name, doom := range map[string]func(*scene) client.Object{
		"CRD": func(s *scene) client.Object { return s.crd.DeepCopy() },
		"namespace": func(s *scene) client.Object {
			return &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: s.namespace}}
		},
		"object": func(s *scene) client.Object { return s.widget("one", 1) },
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			text := join(s.input("crd-size-colour", "widget"), manifests(t, s.widget("two", 2)), "{apiVersion: v1, kind: Namespace, metadata: {name: "+s.namespace+"}}")
			s.succeeds(text)
			s.Patch(t, s.widget("one", 1), hold)
			testbed.Must(t, s.Client.Delete(t.Context(), doom(s)))

			for _, mode := range []string{"server", "none"} {
				stdout, stderr, err := s.crdbus.With(text).Run(s.applyArgs([]string{"--timeout=6s", "--dry-run=" + mode})...)
				if err == nil || strings.Contains(stdout, "/one applied") || !strings.Contains(stderr, "being deleted") {
					t.Fatalf("--dry-run=%s gave %v:\n%s%s", mode, err, stdout, stderr)
				}
			}

			retrying := s.start(text, "retrying", "--wait", "--timeout=1m")
			s.Patch(t, s.widget("one", 1), letGo)
			testbed.Must(t, s.exit(retrying))
			for name, size := range map[string]int64{"one": 1, "two": 2} {
				if object := s.waitSize(name, size); object.GetDeletionTimestamp() != nil {
					t.Fatalf("%s is being deleted", name)
				}
			}
		})
	}
}

func TestObjectOfATerminatingKindIsDeferred(t *testing.T) {
	s := newScene(t)
	s.Install(t, s.crd)
	s.Apply(t, s.widget("one", 1))
	s.Patch(t, s.widget("one", 1), hold)
	testbed.Must(t, s.Client.Delete(t.Context(), s.crd.DeepCopy()))
	testbed.Mentions(t, s.succeeds(manifests(t, s.widget("one", 2), s.widget("two", 2))), "/one deferred", "/two deferred", "being deleted")
	for _, name := range s.wrapperNames() {
		s.waitFor(name, wrapper.Waiting, "KindTerminating")
	}

	s.Patch(t, s.widget("one", 1), letGo)
	s.WaitGone(t, s.crd.CustomResourceDefinition)
	s.Install(t, s.crd)
	s.waitSize("one", 2)
	s.waitSize("two", 2)
}

func TestDryRunAgreesWithTheRealRun(t *testing.T) {
	const rule = "spec: {x-kubernetes-validations: [{rule: self.size > 1, message: too small}], type: object"
	tighter := func(s *scene) string { return strings.Replace(s.input("crd-size-min"), "minimum: 0", "minimum: 5", 1) }
	for name, test := range map[string]struct {
		before  []string
		text    func(*scene) string
		refusal string
	}{
		"a field that the submission adds":  {[]string{"crd-size"}, func(s *scene) string { return s.input("widget", "crd-size-colour") }, ""},
		"a field that the submission drops": {[]string{"crd-size-colour"}, func(s *scene) string { return s.input("widget", "crd-size") }, "spec.colour"},
		"a field that a new CRD lacks":      {nil, func(s *scene) string { return s.input("widget", "crd-size") }, "spec.colour"},
		"a bound of a new CRD":              {nil, func(s *scene) string { return join(s.input("widget"), tighter(s)) }, "spec.size"},
		"a value that was invalid already":  {[]string{"crd-size-colour", "widget"}, func(s *scene) string { return join(s.input("widget"), tighter(s)) }, ""},
		"a null":                            {nil, func(s *scene) string { return strings.Replace(s.input("widget", "crd-size-colour"), "red", "null", 1) }, ""},
		"a rule of a new CRD": {nil, func(s *scene) string {
			return strings.Replace(s.input("widget", "crd-size-colour"), "spec: {type: object", rule, 1)
		}, "too small"},
		"a Pod that is invalid besides": {nil, func(s *scene) string {
			return strings.Replace(s.input("pod-before-account"), "[{name: shop", "[{name: Shop", 1)
		}, "spec.containers[0].name"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			if test.before != nil {
				s.succeeds(s.input(test.before...))
			}
			if test.refusal == "" {
				s.succeeds(test.text(s))
			} else {
				s.fails(test.text(s), test.refusal)
			}
		})
	}
	t.Run("an invalid object in a new namespace", func(t *testing.T) {
		s := newScene(t)
		s.namespace = testbed.Unique("planned")
		s.fails(join(configMap+"data: {not valid: x}", "{apiVersion: v1, kind: Namespace, metadata: {name: "+s.namespace+"}}"), "not valid")
	})
	t.Run("a new kind in a missing namespace", func(t *testing.T) {
		s := newScene(t)
		s.namespace = testbed.Unique("missing")
		s.fails(s.input("widget", "crd-size-colour"), "not found")
	})
	t.Run("a new kind that the caller may not write", func(t *testing.T) {
		s := newScene(t)
		s.crdbus = testbed.CrdbusCLI(t, s.User(t, testbed.Rule("apiextensions.k8s.io", "customresourcedefinitions")).Access)
		s.fails(s.input("widget", "crd-size-colour"), "forbidden")
	})
}

func TestApplySendsOneRequestForEachObject(t *testing.T) {
	s := newScene(t)
	s.Install(t, s.crd)
	proxy := testbed.NewAPIProxy(t, s.Access)
	requests := func(count int, size int64) int {
		var widgets []client.Object
		for i := range count {
			widgets = append(widgets, s.widget(fmt.Sprint("w", i), size))
		}
		before := len(proxy.Requests(""))
		testbed.CrdbusCLI(t, proxy.Access).With(manifests(t, widgets...)).Succeeds(t, "apply", "-f", "-")
		return len(proxy.Requests("")) - before
	}
	if one, created, updated := requests(1, 1), requests(21, 1), requests(21, 2); created != one+20 || updated != one+20 {
		t.Fatalf("one object took %d requests; 21 took %d when new, and %d when edited", one, created, updated)
	}
}
