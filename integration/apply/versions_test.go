package apply_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/client-go/discovery"

	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/wrapper"
)

func TestTheManualStatesTheTestedVersions(t *testing.T) {
	t.Parallel()
	server, err := discovery.NewDiscoveryClientForConfigOrDie(testbed.Shared(t).Config).ServerVersion()
	testbed.Must(t, err)
	if own := server.Major + "." + server.Minor; own != devcluster.OwnVersion {
		t.Fatalf("the dev cluster is Kubernetes %s, and devcluster.OwnVersion is %s", own, devcluster.OwnVersion)
	}
	root, err := process.Root()
	testbed.Must(t, err)
	stated := fmt.Sprintf("Kubernetes %s to %s", devcluster.OldestVersion, devcluster.OwnVersion)
	for _, page := range []string{"README.md", "docs/installing.md"} {
		text, err := os.ReadFile(filepath.Join(root, page))
		testbed.Must(t, err)
		if !strings.Contains(string(text), stated) {
			t.Errorf("%s does not say that %s are supported", page, stated)
		}
	}
}

// Every other test runs on the dev cluster's own version. This one takes the installer, the three
// roles, the admission policies and a late CRD through each earlier one.
func TestEachEarlierSupportedKubernetes(t *testing.T) {
	t.Parallel()
	own := version.MustParseMajorMinor(devcluster.OwnVersion)
	for v := version.MustParseMajorMinor(devcluster.OldestVersion); v.LessThan(own); v = v.AddMinor(1) {
		t.Run(v.String(), func(t *testing.T) { deferOn(t, v) })
	}
}

func deferOn(t *testing.T, kubernetes *version.Version) {
	s := newSceneOn(t, testbed.NewCluster(t, devcluster.Options{APIServerFlags: []string{"--emulated-version=" + kubernetes.String()}}))
	testbed.Mentions(t, s.crdbus.Succeeds(t, "install"), "is in force")
	p := testbed.NewPipeline(t, s.Cluster)
	p.Start(t)
	serveDeferred(t, p)

	s.serviceAccount("installer")
	user := s.User(t, mayWrap, s.mayWriteWidgets())
	// Only from 1.36 can an admission policy fill in the submitter, or drop a field instead of refusing it.
	if kubernetes.AtLeast(version.MajorMinor(1, 36)) {
		s.submit(s.wrap("w", s.widget("wrapped", 1)))
	} else {
		mustRefuse(t, s.submitAs(s.Access, s.wrap("w", s.widget("wrapped", 1))), "set spec.serviceAccountName")
		s.submit(s.wrap("w", s.widget("wrapped", 1), "serviceAccountName", "installer"))
		mustRefuse(t, s.submitAs(user.Access, s.wrap("forged", s.widget("forged", 1), "submitter", administrator)), "must be you")
		mustRefuse(t, s.submitAs(s.Access, s.wrap("copy", s.widget("copy", 1), "serviceAccountName", "installer", "once", byCommand)), "only crdbus apply")
	}
	testbed.CrdbusCLI(t, user.Access).With(manifests(t, s.widget("applied", 1))).Succeeds(t, "apply", "-f", "-")
	s.waitFor("w", wrapper.Waiting, "KindAbsent")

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
