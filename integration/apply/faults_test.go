package apply_test

import (
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/submitter"
	"github.com/crdbus/crdbus/internal/wrapper"
	"github.com/crdbus/crdbus/workers/deferred"
)

// These need a cluster whose installation they can break, so they take turns on one.
func TestFaults(t *testing.T) {
	t.Parallel()
	cluster := testbed.NewCluster(t, devcluster.Options{})
	installConcurrently(newSceneOn(t, cluster))
	for _, test := range []struct {
		name string
		run  func(*scene, *testbed.Pipeline)
	}{
		{"a newer direct apply wins", newerDirectApplyWins},
		{"a worker that may not impersonate says what to set", workerMayNotImpersonate},
		{"a deferred object survives a kill of everything and a wiped bus", survivesKillAndWipe},
		{"deletions that keep an object need no worker to be quick", keptWhileNoWorkerRuns},
		{"nothing is written while the policy is missing", policyMissing},
		{"an edit is deferred under a CRD that has no digest", deferredWithoutDigest},
	} {
		t.Run(test.name, func(t *testing.T) { test.run(newSceneOn(t, cluster), testbed.NewPipeline(t, cluster)) })
	}
}

func installConcurrently(s *scene) {
	t := s.t
	testbed.Mentions(t, s.crdbus.With(manifests(t, s.widget("one", 1))).Fails(t, "apply", "-f", "-"), "run `crdbus install`")

	theirs := testbed.NewCRDIn("metacontroller.k8s.io", "CompositeController").ClusterScoped()
	theirs.Annotations = map[string]string{"api-approved.kubernetes.io": "unapproved"}
	s.Install(t, theirs)
	var installs errgroup.Group
	for range 3 {
		installs.Go(func() error {
			if stdout, stderr, err := s.crdbus.Run("install"); err != nil {
				return fmt.Errorf("%w: %s%s", err, stdout, stderr)
			}
			return nil
		})
	}
	testbed.Must(t, installs.Wait())

	var after apiextensionsv1.CustomResourceDefinition
	testbed.Must(t, s.Client.Get(t.Context(), client.ObjectKey{Name: theirs.Name}, &after))
	if after.Generation != 1 {
		t.Fatalf("install changed another product's CRD: %v", after.Spec)
	}
	// It is served at once, and a further install leaves it trusted.
	s.submit(s.wrap("w", s.widget("one", 1)))
	s.crdbus.Succeeds(t, "install")
	stored, err := s.wrappers().Get(t.Context(), "w", metav1.GetOptions{})
	testbed.Must(t, err)
	if len(stored.GetAnnotations()) > 0 {
		t.Fatalf("a repeated install marked the wrapper: %v", stored.GetAnnotations())
	}
}

func serveDeferred(t *testing.T, p *testbed.Pipeline) {
	w := p.NewWorker(t)
	testbed.Must(t, deferred.Add(w))
	p.RunWorker(t, w)
}

func newerDirectApplyWins(s *scene, p *testbed.Pipeline) {
	s.apply(s.widget("by-crdbus", 1), s.widget("by-kubectl", 1), s.widget("untouched", 1))
	s.Install(s.t, s.crd)
	s.apply(s.widget("by-crdbus", 2))
	s.Apply(s.t, s.widget("by-kubectl", 2))

	p.Start(s.t)
	serveDeferred(s.t, p)
	s.waitNoWrappers()
	s.waitSize("by-crdbus", 2)
	s.waitSize("by-kubectl", 2)
	s.waitSize("untouched", 1)
}

func workerMayNotImpersonate(s *scene, p *testbed.Pipeline) {
	t := s.t
	worker := s.User(t, mayWrap, testbed.Rule("crdbus.dev", "deferreds/status"),
		testbed.Rule(admissionv1.GroupName, "validatingadmissionpolicies", "get"),
		testbed.Rule(admissionv1.GroupName, "validatingadmissionpolicybindings", "get"))
	p.Start(t)
	serveDeferred(t, p.As(worker.Access))
	s.Install(t, s.crd)
	testbed.Must(t, s.submitAs(s.User(t, mayWrap, s.mayWriteWidgets()).Access, s.wrap("w", s.widget("one", 1))))
	testbed.Mentions(t, s.waitFor("w", wrapper.Waiting, "ServiceAccountUnreadable"), "get on serviceaccounts")
	worker.Grant(t, testbed.Rule("", "serviceaccounts", "get"))
	testbed.Mentions(t, s.waitFor("w", wrapper.Waiting, "ImpersonationForbidden"), "deferred.impersonate")

	worker.Grant(t, testbed.Rule("authentication.k8s.io", "*", "impersonate"),
		rbacv1.PolicyRule{APIGroups: []string{""}, Resources: []string{"users", "groups", "serviceaccounts"}, Verbs: []string{"impersonate"}})
	s.waitSize("one", 1)
	s.remove("w")
	s.mustLack("one")
}

func survivesKillAndWipe(s *scene, p *testbed.Pipeline) {
	t := s.t
	spawn := func() []*process.Process {
		return []*process.Process{p.SpawnWatcher(t), p.SpawnDispatcher(t), p.Spawn(t, s.crdbus.Executable, "worker", "--hooks=false")}
	}
	roles := spawn()
	s.submit(s.wrap("w", s.widget("wrapped", 1)))
	s.apply(s.widget("applied", 1))
	for _, name := range s.wrapperNames() {
		s.waitFor(name, wrapper.Waiting, "KindAbsent")
	}

	for _, role := range roles {
		role.Kill()
	}
	p.NATS.Wipe(t)
	s.submit(s.wrap("w", s.widget("wrapped", 2)))
	s.apply(s.widget("applied", 2))
	testbed.Must(t, s.Server.Restart(t.Context()))
	spawn()
	s.Install(t, s.crd)

	for _, name := range []string{"wrapped", "applied"} {
		if object := s.waitSize(name, 2); object.GetGeneration() != 1 {
			t.Errorf("%s was written %d times, want once", name, object.GetGeneration())
		}
	}
	s.waitFor("w", wrapper.Applied, "Created")
}

func policyMissing(s *scene, p *testbed.Pipeline) {
	t := s.t
	p.Start(t)
	serveDeferred(t, p)
	s.Install(t, s.crd)
	user := s.User(t, mayWrap)
	testbed.Eventually(t, func() error { return s.submitAs(user.Access, s.wrap("tenant", s.widget("tenant", 1))) })
	s.waitFor("tenant", wrapper.Rejected, "Forbidden")

	testbed.Must(t, s.Client.Delete(t.Context(), &admissionv1.ValidatingAdmissionPolicyBinding{ObjectMeta: metav1.ObjectMeta{Name: submitter.PolicyName}}))
	testbed.Eventually(t, func() error {
		return s.submitAs(user.Access, s.wrap("forged", s.widget("forged", 1), "submitter", administrator))
	})
	s.submit(s.wrap("honest", s.widget("honest", 1)))
	testbed.Mentions(t, s.waitFor("forged", wrapper.Waiting, "PolicyMissing"), "crdbus install")
	s.waitFor("honest", wrapper.Waiting, "PolicyMissing")
	absent := testbed.NewCRD("Gadget").Object(s.namespace, "one", nil)
	testbed.Mentions(t, s.crdbus.With(manifests(t, absent)).Fails(t, "apply", "-f", "-"), "cannot be deferred", "crdbus install")

	testbed.Mentions(t, s.crdbus.Succeeds(t, "install"), "existed without the policy")
	s.waitFor("forged", wrapper.Rejected, "Unverified")
	s.mustLack("honest")

	// Confirming keeps the submitter, so only someone who could have named that submitter may do it.
	s.waitFor("tenant", wrapper.Rejected, "Unverified")
	confirm := func(access testbed.Access, name string) error {
		patch := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:null}}}`, submitter.UnverifiedAnnotation)
		_, err := dynamic.NewForConfigOrDie(access.Config).Resource(wrapper.Resource).Namespace(s.namespace).
			Patch(t.Context(), name, types.MergePatchType, patch, metav1.PatchOptions{})
		return err
	}
	mustRefuse(t, confirm(user.Access, "forged"), "must be you")
	testbed.Must(t, confirm(s.Access, "honest"))
	testbed.Must(t, confirm(s.Access, "tenant"))
	testbed.Mentions(t, s.waitFor("tenant", wrapper.Rejected, "Forbidden"), user.Name)
	s.mustLack("tenant")
	s.waitSize("honest", 1)
	s.mustLack("forged")
}

func deferredWithoutDigest(s *scene, p *testbed.Pipeline) {
	t := s.t
	const digest = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/once/properties/replaces/properties/digest"
	testbed.Must(t, s.Client.Patch(t.Context(), s.parse(s.input("released/deferreds"))[0],
		client.RawPatch(types.JSONPatchType, fmt.Appendf(nil, `[{"op":"remove","path":%q}]`, digest))))
	once := map[string]any{"submittedAt": "2026-01-01T00:00:00.000000Z", "replaces": map[string]any{"uid": "a", "generation": int64(1), "digest": "a"}}
	testbed.Eventually(t, func() error {
		err := s.Client.Create(t.Context(), s.wrap("probe", s.widget("probe", 1), "once", once), client.DryRunAll, client.FieldValidation("Strict"))
		if answer := fmt.Sprint(err); !strings.Contains(answer, "replaces.digest") {
			return fmt.Errorf("want the digest to be refused, got %s", answer)
		}
		return nil
	})

	s.Install(t, s.crd)
	s.Apply(t, s.widget("one", 1))
	later := s.widget("one", 2)
	later.SetAPIVersion(s.crd.Spec.Group + "/v2")
	testbed.Mentions(t, s.apply(later), "/one deferred")
	s.Install(t, s.crd.WithVersion("v2"))
	p.Start(t)
	serveDeferred(t, p)
	s.waitSize("one", 2)
}
