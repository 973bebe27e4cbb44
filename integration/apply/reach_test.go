package apply_test

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/wrapper"
)

var byCommand = map[string]any{"submittedAt": "2026-01-01T00:00:00.000000Z", "byCommand": true}

func (s *scene) reachSubjects() []rbacv1.Subject {
	return []rbacv1.Subject{{APIGroup: rbacv1.GroupName, Kind: "User", Name: "crdbus:deferred:" + s.namespace}}
}

// grantReach lets the wrappers of the scene's namespace write a resource anywhere.
func (s *scene) grantReach(group, resource string) {
	meta := metav1.ObjectMeta{Name: testbed.Unique("reach")}
	s.Apply(s.t, &rbacv1.ClusterRole{ObjectMeta: meta, Rules: []rbacv1.PolicyRule{testbed.Rule(group, resource, "defer")}},
		&rbacv1.ClusterRoleBinding{ObjectMeta: meta, RoleRef: rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "ClusterRole", Name: meta.Name}, Subjects: s.reachSubjects()})
}

func (s *scene) mustNotExist(object *unstructured.Unstructured) {
	s.t.Helper()
	if err := s.Client.Get(s.t.Context(), client.ObjectKeyFromObject(object), object.DeepCopy()); !apierrors.IsNotFound(err) {
		s.t.Fatalf("%s %s should not exist; getting it gave %v", object.GetKind(), object.GetName(), err)
	}
}

// The administrator stands for a GitOps controller, which applies whatever a tenant puts in its namespace.
func TestWrapperStaysInItsNamespaceWhoeverSubmitsIt(t *testing.T) {
	s := newScene(t)
	gadgets := testbed.NewCRD("Gadget").ClusterScoped()
	s.Install(t, s.crd, gadgets)
	s.Apply(t, &rbacv1.RoleBinding{
		ObjectMeta: metav1.ObjectMeta{Namespace: s.namespace, Name: "reach"}, Subjects: s.reachSubjects(),
		RoleRef: rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "ClusterRole", Name: "cluster-admin"},
	})
	beyond := map[string]*unstructured.Unstructured{
		"role":      s.parse("{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: " + s.namespace + "}}")[0],
		"built-in":  s.parse(configMap)[0],
		"elsewhere": s.crd.Object(s.Namespace(t), "one", nil),
		"gadget":    gadgets.Object("", "one", nil),
	}
	for name, object := range beyond {
		s.submit(s.wrap(name, object))
		copied := s.wrap(name+"-copied", object, "once", byCommand)
		copied.SetLabels(map[string]string{"app.kubernetes.io/managed-by": "crdbus-apply"})
		s.submit(copied)
		s.apply(s.wrap(name+"-piped", object, "once", byCommand))
	}
	for name, object := range beyond {
		for _, way := range []string{"", "-copied", "-piped"} {
			testbed.Mentions(t, s.waitFor(name+way, wrapper.Rejected, "OutOfBounds"), "crdbus:deferred:"+s.namespace)
		}
		s.mustNotExist(object)
	}

	t.Log("a grant covers only its resources")
	s.grantReach(gadgets.Spec.Group, "gadgets")
	s.submit(s.wrap("granted", gadgets.Object("", "granted", nil)))
	s.waitFor("granted", wrapper.Applied, "Created")
	s.submit(s.wrap("still", beyond["role"]))
	s.waitFor("still", wrapper.Rejected, "OutOfBounds")
}

func TestApplyDefersAClusterScopedObjectForAnyoneWhoMayWriteIt(t *testing.T) {
	s := newScene(t)
	s.crd = s.crd.ClusterScoped()
	user := s.User(t, mayWrap, s.mayWriteWidgets())
	testbed.CrdbusCLI(t, user.Access).With(manifests(t, s.widget("one", 1), s.widget("edited", 1))).Succeeds(t, "apply", "-f", "-")
	edited := s.wrapperNames()[0]
	s.Patch(t, s.wrap(edited, s.crd.Empty()), `{"spec":{"object":{"metadata":{"name":"other"}},"submitter":null}}`)

	s.Install(t, s.crd)
	s.waitSize("one", 1)
	s.waitFor(edited, wrapper.Rejected, "OutOfBounds")
	s.mustLack("other")
}

func TestDeletedServiceAccountWritesNothing(t *testing.T) {
	for _, named := range []string{"by the wrapper", "as its submitter"} {
		t.Run(named, func(t *testing.T) {
			s := newScene(t)
			s.serviceAccount("installer")
			identity := []any{"serviceAccountName", "installer"}
			if named == "as its submitter" {
				identity = []any{"submitter", map[string]any{"username": fmt.Sprintf("system:serviceaccount:%s:installer", s.namespace)}}
			}
			s.submit(s.wrap("w", s.widget("one", 1), identity...))
			s.waitFor("w", wrapper.Waiting, "KindAbsent")
			account := &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: s.namespace, Name: "installer"}}
			testbed.Must(t, s.Client.Delete(t.Context(), account))
			s.Install(t, s.crd)
			testbed.Mentions(t, s.waitFor("w", wrapper.Rejected, "ServiceAccountMissing"), "installer")
			s.mustLack("one")

			s.Apply(t, account)
			s.waitSize("one", 1)
		})
	}
}
