package sdk

import (
	"context"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

// secretReader is a way into the cluster that may read Secrets only in the rig's namespace.
func (r *rig) secretReader() testbed.Access {
	r.t.Helper()
	user := r.cluster.User(r.t)
	r.cluster.Apply(r.t,
		&rbacv1.Role{ObjectMeta: r.meta("secrets"), Rules: []rbacv1.PolicyRule{testbed.Rule("", "secrets", "get", "list")}},
		&rbacv1.RoleBinding{
			ObjectMeta: r.meta("secrets"),
			RoleRef:    rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "Role", Name: "secrets"},
			Subjects:   []rbacv1.Subject{{Kind: rbacv1.UserKind, APIGroup: rbacv1.GroupName, Name: user.Name}},
		})
	direct, err := client.New(user.Config, client.Options{Scheme: testbed.Scheme})
	r.must(err)
	r.eventually(func() error { return direct.List(r.t.Context(), &corev1.SecretList{}, client.InNamespace(r.namespace)) })
	return user.Access
}

func TestNoSecretIsRequestedThatItsMetadataRulesOut(t *testing.T) {
	r := newRig(t)
	access, owner := r.secretReader(), r.put(r.widgets, "owner")
	// The cluster is shared, so the name and the label's value are this test's alone.
	name, team := r.namespace, labels.Set{"team": r.namespace}
	ours := ownedBy(owner, &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: r.namespace, Name: name, Labels: team}})
	theirs := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: r.cluster.Namespace(t), Name: "theirs"}}
	write := func(step string) {
		for _, secret := range []*corev1.Secret{theirs, ours} {
			r.cluster.Apply(t, &corev1.Secret{ObjectMeta: *secret.ObjectMeta.DeepCopy(), Data: map[string][]byte{"step": []byte(step)}})
		}
	}
	write("listed")

	selecting := func(byLabel labels.Set, byField string) func(*workers.Options) {
		return func(o *workers.Options) {
			o.Selectors = []workers.Selector{{Object: &corev1.Secret{}, Labels: byLabel.AsSelector(), Fields: fields.ParseSelectorOrDie(byField)}}
		}
	}
	cases := map[string]func(*workers.Options){
		"namespaces":         func(o *workers.Options) { o.Namespaces = []string{r.namespace} },
		"namespace":          selecting(nil, "metadata.namespace="+r.namespace),
		"namespace-and-type": selecting(nil, "type=Opaque,metadata.namespace=="+r.namespace),
		"name":               selecting(nil, "metadata.name="+name),
		"label":              selecting(team, ""),
		"claim":              func(*workers.Options) {},
		"owner":              func(*workers.Options) {},
	}
	var seen journal
	proxies, running := map[string]*testbed.APIProxy{}, map[string]*workers.Worker{}
	for by, configure := range cases {
		proxies[by] = testbed.NewAPIProxy(t, access)
		w := r.worker(configure, func(o *workers.Options) { o.Instance, o.Config = by, proxies[by].Config })
		look := func(secret client.Object) bool {
			seen.note("%s %s %s", by, secret.GetName(), secret.(*corev1.Secret).Data["step"])
			return true
		}
		builder := w.Controller("c")
		switch by {
		case "claim":
			builder.For(&corev1.Secret{}, predicate.NewPredicateFuncs(look)).Claims("metadata.labels.team", r.namespace)
		case "owner":
			builder.For(r.widgets.Empty()).Owns(&corev1.Secret{}, predicate.NewPredicateFuncs(look))
		default:
			builder.For(r.widgets.Empty()).Watches(&corev1.Secret{}, handler.EnqueueRequestsFromMapFunc(func(_ context.Context, secret client.Object) []reconcile.Request {
				look(secret)
				return nil
			}))
		}
		r.must(builder.Complete(&journal{}))
		r.run(w, by+"/c")
		r.await(&seen, by+" "+name+" listed")
		running[by] = w
	}

	write("changed")
	r.delete(theirs)
	write("created")
	for by, w := range running {
		r.await(&seen, by+" "+name+" created")
		if by == "claim" || by == "owner" { // These confine keys, and not reads.
			continue
		}
		secret := &corev1.Secret{}
		r.must(w.Client().Get(t.Context(), client.ObjectKeyFromObject(ours), secret))
		r.must(same("created", string(secret.Data["step"])))
		if err := w.Client().Get(t.Context(), client.ObjectKeyFromObject(theirs), secret); by == "namespaces" {
			r.mustMention(err, "Options.Namespaces")
		} else if !apierrors.IsNotFound(err) {
			t.Errorf("by %s, a Get of a Secret outside the scope gave %v", by, err)
		}
		if strings.HasPrefix(by, "namespace") {
			var list corev1.SecretList
			r.must(w.Client().List(t.Context(), &list))
			r.must(same(1, len(list.Items)))
		}
	}
	r.delete(ours)
	write("again")
	for by, proxy := range proxies {
		r.await(&seen, by+" "+name+" again")
		allowed := "/api/v1/namespaces/" + r.namespace + "/secrets"
		for _, request := range proxy.Requests("/secrets") {
			if request.Path != allowed && request.Path != allowed+"/"+name {
				t.Errorf("by %s, the worker requested %s", by, request.Path)
			}
		}
	}
	r.must(same(false, slices.ContainsFunc(seen.all(), func(note string) bool { return strings.Contains(note, "theirs") })))
	r.must(same(false, strings.Contains(r.Log.String(), "routing failed")))
}

// Only its body tells a Secret's type, so the worker must fetch it and then let it wake nothing.
func TestSelectorOnTheTypeOfSecretsConfinesKeys(t *testing.T) {
	r := newRig(t)
	const wanted = "example.com/wanted"
	write := func(name string, secretType corev1.SecretType, step string) {
		r.cluster.Apply(t, &corev1.Secret{ObjectMeta: r.meta(name), Type: secretType, Data: map[string][]byte{"step": []byte(step)}})
	}
	write("listed", wanted, "1")
	write("other", corev1.SecretTypeOpaque, "1")
	var keys journal
	w := r.worker(func(o *workers.Options) {
		o.Instance, o.Namespaces = "typed", []string{r.namespace}
		o.Selectors = []workers.Selector{{Object: &corev1.Secret{}, Fields: fields.OneTermEqualSelector("type", wanted)}}
	})
	r.must(w.Controller("secrets").For(&corev1.Secret{}).Complete(&keys))
	r.run(w, "typed/secrets")
	r.await(&keys, "listed")
	r.awaitStatus("typed/secrets", "idle", func(s protocol.ControllerStatus) bool { return s.Keys == protocol.KeyCounts{} })
	write("other", corev1.SecretTypeOpaque, "2")
	write("created", wanted, "1")
	r.awaitOnly(&keys, "listed", "created")
}
