package testbed

import (
	"fmt"
	"path/filepath"

	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
)

// Access is a way into a cluster: a Config for this process, and the same as a file for children.
type Access struct {
	Config     *rest.Config
	Kubeconfig string
}

// NewAccess writes a kubeconfig with config's server, certificate authority and token.
func NewAccess(t T, config *rest.Config) Access {
	t.Helper()
	const name = "testbed"
	path := filepath.Join(t.TempDir(), "kubeconfig")
	Must(t, clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{name: {Server: config.Host, CertificateAuthorityData: config.CAData}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{name: {Token: config.BearerToken}},
		Contexts:       map[string]*clientcmdapi.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	}, path))
	return Access{Config: config, Kubeconfig: path}
}

// ServiceAccount returns access as an existing service account.
func (c *Cluster) ServiceAccount(t T, namespace, name string) Access {
	t.Helper()
	account := &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}}
	request := &authenticationv1.TokenRequest{}
	Must(t, c.Client.SubResource("token").Create(t.Context(), account, request))
	config := rest.CopyConfig(c.Config)
	config.BearerToken = request.Status.Token
	return NewAccess(t, config)
}

// User is a service account that may do only what it has been granted.
type User struct {
	Access
	// Name is the user's name as the API server knows it.
	Name string

	cluster *Cluster
	role    *rbacv1.ClusterRole
}

// Rule allows verbs on one resource of an API group. With no verbs, it allows all.
func Rule(group, resource string, verbs ...string) rbacv1.PolicyRule {
	if len(verbs) == 0 {
		verbs = []string{rbacv1.VerbAll}
	}
	return rbacv1.PolicyRule{APIGroups: []string{group}, Resources: []string{resource}, Verbs: verbs}
}

// User creates a user with cluster-wide rules.
func (c *Cluster) User(t T, rules ...rbacv1.PolicyRule) *User {
	t.Helper()
	const namespace = metav1.NamespaceDefault
	name := Unique("user")
	role := &rbacv1.ClusterRole{ObjectMeta: metav1.ObjectMeta{Name: name}}
	c.Apply(t, role,
		&corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}},
		&rbacv1.ClusterRoleBinding{
			ObjectMeta: metav1.ObjectMeta{Name: name},
			RoleRef:    rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "ClusterRole", Name: name},
			Subjects:   []rbacv1.Subject{{Kind: rbacv1.ServiceAccountKind, Namespace: namespace, Name: name}},
		})
	u := &User{
		Access:  c.ServiceAccount(t, namespace, name),
		Name:    "system:serviceaccount:" + namespace + ":" + name,
		cluster: c,
		role:    role,
	}
	u.Grant(t, rules...)
	return u
}

// Grant adds rules, and returns once the API server honours them.
func (u *User) Grant(t T, rules ...rbacv1.PolicyRule) {
	t.Helper()
	u.SetRules(t, append(u.role.Rules, rules...)...)
}

// SetRules replaces the user's rules, and returns once the API server goes by the new ones.
// Watches that are already open stay open.
func (u *User) SetRules(t T, rules ...rbacv1.PolicyRule) {
	t.Helper()
	// A path that only this version of the role allows shows when the authorizer has seen it.
	marker := "/" + Unique("rules")
	u.role.Rules = append([]rbacv1.PolicyRule{{NonResourceURLs: []string{marker}, Verbs: []string{"get"}}}, rules...)
	u.cluster.Apply(t, u.role)
	Eventually(t, func() error {
		review := &authorizationv1.SubjectAccessReview{Spec: authorizationv1.SubjectAccessReviewSpec{
			User:                  u.Name,
			NonResourceAttributes: &authorizationv1.NonResourceAttributes{Path: marker, Verb: "get"},
		}}
		if err := u.cluster.Client.Create(t.Context(), review); err != nil || review.Status.Allowed {
			return err
		}
		return fmt.Errorf("the new rules of %s are not in force", u.Name)
	})
}
