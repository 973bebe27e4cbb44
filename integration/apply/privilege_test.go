package apply_test

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/wrapper"
)

var (
	mayWrap       = testbed.Rule("crdbus.dev", "deferreds")
	administrator = map[string]any{"username": "admin", "groups": []any{"system:masters"}}
)

func (s *scene) mayWriteWidgets() rbacv1.PolicyRule {
	return testbed.Rule(s.crd.Spec.Group, s.crd.Spec.Names.Plural)
}

// serviceAccount creates one that may write the scene's kind in the scene's namespace.
func (s *scene) serviceAccount(name string) *rbacv1.RoleBinding {
	meta := metav1.ObjectMeta{Namespace: s.namespace, Name: name}
	binding := &rbacv1.RoleBinding{
		ObjectMeta: meta, RoleRef: rbacv1.RoleRef{Kind: "Role", Name: name},
		Subjects: []rbacv1.Subject{{Kind: "ServiceAccount", Namespace: s.namespace, Name: name}},
	}
	testbed.Must(s.t, s.Client.Create(s.t.Context(), &corev1.ServiceAccount{ObjectMeta: meta}))
	testbed.Must(s.t, s.Client.Create(s.t.Context(), &rbacv1.Role{ObjectMeta: meta, Rules: []rbacv1.PolicyRule{s.mayWriteWidgets()}}))
	testbed.Must(s.t, s.Client.Create(s.t.Context(), binding))
	return binding
}

func TestObjectIsWrittenWithItsSubmittersRights(t *testing.T) {
	s := newScene(t)
	user := s.User(t, mayWrap)
	testbed.Must(t, s.submitAs(user.Access, s.wrap("w", s.widget("wrapped", 1))))
	testbed.CrdbusCLI(t, user.Access).With(manifests(t, s.widget("applied", 1))).Succeeds(t, "apply", "-f", "-")
	s.Install(t, s.crd)
	for _, name := range s.wrapperNames() {
		testbed.Mentions(t, s.waitFor(name, wrapper.Rejected, "Forbidden"), user.Name)
	}
	s.mustLack("wrapped")
	s.mustLack("applied")

	user.Grant(t, s.mayWriteWidgets())
	s.waitSize("wrapped", 1)
	s.waitSize("applied", 1)
}

func TestWrapperCannotGrantItsSubmitterARole(t *testing.T) {
	s := newScene(t)
	user := s.User(t, mayWrap, testbed.Rule(rbacv1.GroupName, "rolebindings"))
	s.grantReach(rbacv1.GroupName, "rolebindings")
	binding, err := runtime.DefaultUnstructuredConverter.ToUnstructured(&rbacv1.RoleBinding{
		TypeMeta:   metav1.TypeMeta{APIVersion: "rbac.authorization.k8s.io/v1", Kind: "RoleBinding"},
		ObjectMeta: metav1.ObjectMeta{Name: "more"},
		RoleRef:    rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "ClusterRole", Name: "cluster-admin"},
		Subjects:   []rbacv1.Subject{{Kind: "User", Name: user.Name}},
	})
	testbed.Must(t, err)
	testbed.Must(t, s.submitAs(user.Access, s.wrap("w", &unstructured.Unstructured{Object: binding})))
	testbed.Mentions(t, s.waitFor("w", wrapper.Rejected, "Forbidden"), "not currently held")
}

func TestForgedSubmitterIsRefused(t *testing.T) {
	s := newScene(t)
	user := s.User(t, mayWrap)
	widget := s.widget("one", 1)
	mustRefuse(t, s.submitAs(user.Access, s.wrap("w", widget, "submitter", administrator)), "must be you")
	mustRefuse(t, s.submitAs(user.Access, s.wrap("w", widget, "serviceAccountName", "default")), "not allowed to impersonate")

	testbed.Must(t, s.submitAs(user.Access, s.wrap("w", widget)))
	stored, err := s.wrappers().Get(t.Context(), "w", metav1.GetOptions{})
	testbed.Must(t, err)
	for field, value := range map[string]any{"groups": []any{"system:masters"}, "extra": map[string]any{}, "uid": "another"} {
		me, _, _ := unstructured.NestedMap(stored.Object, "spec", "submitter")
		me[field] = value
		mustRefuse(t, s.submitAs(user.Access, s.wrap("w", widget, "submitter", me)), "must be you")
	}
}

func TestLastEditorsRightsCount(t *testing.T) {
	s := newScene(t)
	s.Install(t, s.crd)
	s.submit(s.wrap("w", s.widget("one", 1)))
	s.waitFor("w", wrapper.Applied, "Created")

	user := s.User(t, mayWrap)
	testbed.Must(t, s.submitAs(user.Access, s.wrap("w", s.widget("one", 2))))
	testbed.Mentions(t, s.waitFor("w", wrapper.Rejected, "Forbidden"), user.Name)
	s.waitSize("one", 1)
}

func TestWrapperGoesAfterItsServiceAccountHasLostItsRights(t *testing.T) {
	s := newScene(t)
	s.Install(t, s.crd)
	binding := s.serviceAccount("installer")
	user := s.User(t, mayWrap, testbed.Rule("", "serviceaccounts", "impersonate"))
	testbed.Must(t, s.submitAs(user.Access, s.wrap("w", s.widget("one", 1), "serviceAccountName", "installer")))
	s.waitFor("w", wrapper.Applied, "Created")
	if owners := s.waitSize("one", 1).GetOwnerReferences(); len(owners) != 1 || owners[0].Name != "w" {
		t.Fatalf("the garbage collector needs the wrapper as the owner, got %v", owners)
	}

	testbed.Must(t, s.Client.Delete(t.Context(), binding))
	s.remove("w")
}
