package apply_test

import (
	"testing"

	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/wrapper"
)

// Before 1.36 no admission policy can fill in the submitter.
func TestDeferredOnTheOldestKubernetes(t *testing.T) {
	t.Parallel()
	s := newSceneOn(t, testbed.NewCluster(t, devcluster.Options{APIServerFlags: []string{"--emulated-version=" + devcluster.OldestVersion}}))
	testbed.Mentions(t, s.crdbus.Succeeds(t, "install"), "is in force")
	p := testbed.NewPipeline(t, s.Cluster)
	p.Start(t)
	serveDeferred(t, p)

	s.serviceAccount("installer")
	mustRefuse(t, s.submitAs(s.Access, s.wrap("w", s.widget("wrapped", 1))), "set spec.serviceAccountName")
	s.submit(s.wrap("w", s.widget("wrapped", 1), "serviceAccountName", "installer"))
	user := s.User(t, mayWrap, s.mayWriteWidgets())
	mustRefuse(t, s.submitAs(user.Access, s.wrap("forged", s.widget("forged", 1), "submitter", administrator)), "must be you")
	testbed.CrdbusCLI(t, user.Access).With(manifests(t, s.widget("applied", 1))).Succeeds(t, "apply", "-f", "-")
	s.waitFor("w", wrapper.Waiting, "KindAbsent")
	mustRefuse(t, s.submitAs(s.Access, s.wrap("copy", s.widget("copy", 1), "serviceAccountName", "installer", "once", byCommand)), "only crdbus apply")

	s.Install(t, s.crd)
	s.waitSize("wrapped", 1)
	s.waitSize("applied", 1)
	s.remove("w")
	s.mustLack("wrapped")
}

func TestOnlyDeferredIsOffWithoutAdmissionPolicies(t *testing.T) {
	t.Parallel()
	const api = "admissionregistration.k8s.io/v1/"
	s := newSceneOn(t, testbed.NewCluster(t, devcluster.Options{APIServerFlags: []string{
		"--disable-admission-plugins=ValidatingAdmissionPolicy,MutatingAdmissionPolicy",
		"--runtime-config=" + api + "validatingadmissionpolicies=false," + api + "validatingadmissionpolicybindings=false," +
			api + "mutatingadmissionpolicies=false," + api + "mutatingadmissionpolicybindings=false",
	}}))
	testbed.Mentions(t, s.crdbus.Succeeds(t, "install"), "controllers.crdbus.dev is served", "Deferred is off", "ValidatingAdmissionPolicy")
	p := testbed.NewPipeline(t, s.Cluster)
	p.Start(t)
	serveDeferred(t, p)

	testbed.Mentions(t, s.crdbus.With(manifests(t, s.widget("early", 1))).Fails(t, "apply", "-f", "-"), "cannot be deferred", "1.30")
	testbed.Mentions(t, s.apply(s.widget("direct", 1), s.crd), "/direct applied")
	s.submit(s.wrap("w", s.widget("wrapped", 1), "submitter", administrator))
	testbed.Mentions(t, s.waitFor("w", wrapper.Waiting, "PolicyUnsupported"), "Deferred is off")
	s.mustLack("wrapped")
	s.remove("w")
}
