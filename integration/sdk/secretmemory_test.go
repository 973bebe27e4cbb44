package sdk

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

// proxiedWorker is confined to the rig's namespace, and its requests can be counted.
func (r *rig) proxiedWorker(access testbed.Access, configure ...func(*workers.Options)) (*workers.Worker, *testbed.APIProxy) {
	proxy := testbed.NewAPIProxy(r.t, access)
	confine := func(o *workers.Options) {
		o.Instance, o.Namespaces, o.Config = "i", []string{r.namespace}, proxy.Config
	}
	return r.worker(append(configure, confine)...), proxy
}

func (r *rig) putSecret(name, value string) *corev1.Secret {
	secret := &corev1.Secret{ObjectMeta: r.meta(name), Data: map[string][]byte{"k": []byte(value)}}
	r.cluster.Apply(r.t, secret)
	return secret
}

func valueOf(secret client.Object) string { return string(secret.(*corev1.Secret).Data["k"]) }

func byLength(secret client.Object) []string { return []string{fmt.Sprint(len(valueOf(secret)))} }

// readSecrets reads the Secret a in every way, and gives the values that each way showed.
func (r *rig) readSecrets(ctx context.Context, c client.Client) string {
	var shown []string
	var typed corev1.Secret
	r.must(c.Get(ctx, r.key("a"), &typed))
	shown = append(shown, valueOf(&typed))
	typed.Data["k"][0] = '!' // No later read may show this.

	loose := &unstructured.Unstructured{}
	loose.SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind("Secret"))
	r.must(c.Get(ctx, r.key("a"), loose))
	r.must(same(typed.ResourceVersion, loose.GetResourceVersion()))
	r.must(same(true, field(loose, "data.k") != ""))
	r.must(same(true, apierrors.IsNotFound(c.Get(ctx, r.key("missing"), &typed))))

	for _, option := range []client.ListOption{
		client.InNamespace(r.namespace), client.Limit(1), client.MatchingFields{"type": "Opaque"}, client.MatchingFields{"length": "3"},
	} {
		var list corev1.SecretList
		r.must(c.List(ctx, &list, option))
		values := ""
		for i := range list.Items {
			values += valueOf(&list.Items[i]) + ","
		}
		shown = append(shown, values)
	}
	return strings.Join(shown, " ")
}

func TestAnUnchangedSecretCostsNoRequest(t *testing.T) {
	r := newRig(t)
	r.putSecret("a", "one")
	r.cluster.Apply(t, &corev1.Secret{ObjectMeta: r.meta("b"), Type: "example.com/other", Data: map[string][]byte{"k": []byte("other")}})
	w, proxy := r.proxiedWorker(r.cluster.Access)
	r.must(w.IndexField(&corev1.Secret{}, "length", byLength))
	r.must(w.Controller("c").For(r.widgets.Empty()).Reads(&corev1.Secret{}).Complete(&journal{}))
	r.run(w, "i/c")
	c, ctx := w.Client(), t.Context()
	free := func(want string) {
		t.Helper()
		before := len(proxy.Requests("/secrets"))
		for range 20 {
			r.must(same(want, r.readSecrets(ctx, c)))
		}
		r.must(same(before, len(proxy.Requests("/secrets"))))
	}
	r.readSecrets(ctx, c)
	free("one one,other, one, one, one,")

	r.putSecret("a", "second")
	r.eventually(func() error {
		var secret corev1.Secret
		r.must(c.Get(ctx, r.key("a"), &secret))
		return same("second", valueOf(&secret))
	})
	free("second second,other, second, second, ")

	// The worker's own write is seen at once and for nothing, and a dry run is not seen.
	secret := &corev1.Secret{ObjectMeta: r.meta("a"), Data: map[string][]byte{"k": []byte("own")}}
	r.must(c.Update(ctx, secret))
	secret.Data["k"] = []byte("dry")
	r.must(c.Update(ctx, secret, client.DryRunAll))
	free("own own,other, own, own, own,")

	r.must(c.Delete(ctx, secret))
	r.must(same(true, apierrors.IsNotFound(c.Get(ctx, r.key("a"), secret))))
}

func TestAPagedListOfSecretsFetchesEachOnce(t *testing.T) {
	r := newRig(t)
	var want, got []string
	for i := range 30 {
		want = append(want, valueOf(r.putSecret(fmt.Sprint("s", 10+i), fmt.Sprint(i))))
	}
	w, proxy := r.proxiedWorker(r.cluster.Access)
	r.must(w.Controller("c").For(r.widgets.Empty()).Reads(&corev1.Secret{}).Complete(&journal{}))
	r.run(w, "i/c")
	outlines := &metav1.PartialObjectMetadataList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "SecretList"}}
	r.awaitWatcher(proxy, "/secrets", func() error { return w.Client().List(t.Context(), outlines, workers.SecretOutlines{}) })
	before := len(proxy.Requests("/secrets"))
	var list corev1.SecretList
	for more := true; more; more = list.Continue != "" {
		r.must(w.Client().List(t.Context(), &list, client.Limit(12), client.Continue(list.Continue)))
		for i := range list.Items {
			got = append(got, valueOf(&list.Items[i]))
		}
	}
	r.must(same(want, got))
	r.must(same(before+1, len(proxy.Requests("/secrets"))))
}

// The watcher still has the old label, so the first List finds an outline for which the API server gives no body.
func TestASecretThatOneListLostIsNotLeftOutOfAnother(t *testing.T) {
	r := newIdleRig(t)
	r.cluster.Install(t, r.widgets)
	secret := labelled(&corev1.Secret{ObjectMeta: r.meta("a")}, "team", "old")
	r.cluster.Apply(t, secret)
	lagging := testbed.NewAPIProxy(t, r.cluster.Access)
	r.As(lagging.Access).StartWatcher(t)
	r.StartDispatcher(t)
	w, _ := r.proxiedWorker(r.cluster.Access)
	r.must(w.Controller("c").For(r.widgets.Empty()).Reads(&corev1.Secret{}).Complete(&journal{}))
	r.run(w, "i/c")

	defer lagging.HoldWatches("/secrets")()
	r.cluster.Patch(t, secret, `{"metadata":{"labels":{"team":"new"}}}`)
	var list corev1.SecretList
	opaque := client.MatchingFields{"type": "Opaque"}
	r.must(w.Client().List(t.Context(), &list, opaque, client.MatchingLabels{"team": "old"}))
	r.must(same(0, len(list.Items)))
	r.must(w.Client().List(t.Context(), &list, opaque))
	r.must(same(1, len(list.Items)))
}

func TestAnUnchangedSecretCostsNoRequestThoughItsKindIsUndeclared(t *testing.T) {
	r := newRig(t)
	r.putSecret("a", "one")
	w, proxy := r.proxiedWorker(r.cluster.Access)
	r.must(w.IndexField(&corev1.Secret{}, "length", byLength))
	var seen journal
	r.must(w.Controller("c").For(r.widgets.Empty()).ResyncEvery(time.Second).Complete(act(func(ctx context.Context, _ client.ObjectKey) error {
		before := len(proxy.Requests("/secrets"))
		var secret corev1.Secret
		var list corev1.SecretList
		err := errors.Join(w.Client().Get(ctx, r.key("a"), &secret), w.Client().List(ctx, &list, client.MatchingFields{"length": "3"}))
		seen.note("%s, %d listed, %d requests", valueOf(&secret), len(list.Items), len(proxy.Requests("/secrets"))-before)
		return err
	})))
	r.run(w, "i/c")
	r.put(r.widgets, "w")
	r.await(&seen, "one, 1 listed, 0 requests")
	r.putSecret("a", "second")
	r.await(&seen, "second, 0 listed, 0 requests")
}

func TestASecretFromMemoryIsKeptOutOfErrors(t *testing.T) {
	const password = "correct-horse-battery"
	r := newRig(t)
	var traffic journal
	r.tap(&traffic)
	r.putSecret("login", password)
	w, proxy := r.proxiedWorker(r.cluster.Access)
	r.must(w.Controller("c").For(r.widgets.Empty()).Reads(&corev1.Secret{}).Complete(act(func(ctx context.Context, key client.ObjectKey) error {
		list := corev1.SecretList{Items: make([]corev1.Secret, 1)}
		var err error
		if strings.HasPrefix(key.Name, "get") {
			err = w.Client().Get(ctx, r.key("login"), &list.Items[0])
		} else {
			err = w.Client().List(ctx, &list)
		}
		if err != nil {
			return err
		}
		return reconcile.TerminalError(fmt.Errorf("%s cannot log in with %s", key.Name, valueOf(&list.Items[0])))
	})))
	r.run(w, "i/c")
	fail := func(name string) {
		r.put(r.widgets, name)
		r.eventually(func() error { return same(true, strings.Contains(r.Log.String(), name+" cannot log in with [secret]")) })
	}
	fail("get-first")
	before := len(proxy.Requests("/secrets"))
	fail("get-again")
	fail("list")
	r.must(same(before, len(proxy.Requests("/secrets"))))
	r.awaitStatus("i/c", "idle", func(s protocol.ControllerStatus) bool { return s.Keys.Queued+s.Keys.Running == 0 })
	r.mustNotCarry(&traffic, "login", password)
	r.must(same(false, strings.Contains(r.Log.String(), password)))
}

// noteBodies is a handler that notes the values that it is shown.
func noteBodies(seen *journal, show func(client.Object) string) handler.Funcs {
	return handler.Funcs{
		CreateFunc: func(_ context.Context, e event.CreateEvent, _ queue) { seen.note("create %s", show(e.Object)) },
		UpdateFunc: func(_ context.Context, e event.UpdateEvent, _ queue) {
			seen.note("update %s %s", show(e.ObjectOld), show(e.ObjectNew))
		},
		DeleteFunc: func(_ context.Context, e event.DeleteEvent, _ queue) { seen.note("delete %s", show(e.Object)) },
	}
}

// The edits outrun the routing, and the replica that routes the last ones has seen none of the first.
func TestHandlersSeeEveryBodyOfASecretOnAnyReplica(t *testing.T) {
	t.Parallel()
	for name, cacheBytes := range map[string]int64{"default cache": 0, "no room": 1} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			var seen journal
			skipsFive := predicate.Funcs{UpdateFunc: func(e event.UpdateEvent) bool { return valueOf(e.ObjectOld) != "5" }}
			start := func() (*testbed.APIProxy, func()) {
				user := r.cluster.User(t, testbed.Rule("", "secrets", "list"))
				w, proxy := r.proxiedWorker(user.Access, func(o *workers.Options) { o.CacheBytes = cacheBytes })
				r.must(w.Controller("c").For(r.widgets.Empty()).Watches(&corev1.Secret{}, noteBodies(&seen, valueOf), skipsFive).Complete(&journal{}))
				return proxy, r.run(w, "i/c")
			}
			r.putSecret("a", "0")
			_, stop := start()
			r.await(&seen, "create 0")
			proxy, _ := start()
			r.awaitWorkers("i/c", 2)
			stop()

			proxy.DelayRequests(20 * time.Millisecond)
			want := []string{"create 0", "delete 10"}
			var secret *corev1.Secret
			for i := range 10 {
				secret = r.putSecret("a", fmt.Sprint(i+1))
				if i != 5 {
					want = append(want, fmt.Sprintf("update %d %d", i, i+1))
				}
			}
			r.delete(secret)
			r.awaitOnly(&seen, want...)
		})
	}
}

func TestAResyncCostsNoRequestForEachSecret(t *testing.T) {
	const count = 620 // This is more than a page of the API server's, and several of a resync's.
	r := newRig(t)
	for i := range count {
		secret := &corev1.Secret{ObjectMeta: r.meta(fmt.Sprint("s", i)), Data: map[string][]byte{"k": []byte("v")}}
		if i%10 == 0 {
			secret.Type = "example.com/other"
		}
		r.must(r.cluster.Client.Create(t.Context(), secret))
	}
	w, proxy := r.proxiedWorker(r.cluster.Access, func(o *workers.Options) {
		o.Selectors = []workers.Selector{{Object: &corev1.Secret{}, Fields: fields.OneTermEqualSelector("type", "Opaque")}}
	})
	var judged, read journal
	judge := predicate.NewPredicateFuncs(func(secret client.Object) bool {
		judged.note("%s", valueOf(secret))
		return true
	})
	r.must(w.Controller("c").For(&corev1.Secret{}, judge).ResyncEvery(time.Second).Complete(act(func(ctx context.Context, key client.ObjectKey) error {
		var secret corev1.Secret
		err := w.Client().Get(ctx, key, &secret)
		read.note("%s", valueOf(&secret))
		return err
	})))
	r.run(w, "i/c")
	r.awaitCount(&read, "v", 3*count*9/10)
	r.must(same([]string{"v"}, judged.distinct()))
	r.must(same([]string{"v"}, read.distinct()))
	if requests := proxy.Requests("/secrets"); len(requests) > 5 {
		t.Errorf("three resyncs of %d Secrets cost %d requests, such as %v", count, len(requests), requests[5])
	}
}

func TestAMetadataOnlySourceOfSecretsNeedsNoGet(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		rules     []rbacv1.PolicyRule
		annotated string
	}{
		"no rights": {nil, "update a= a="},
		"list":      {[]rbacv1.PolicyRule{testbed.Rule("", "secrets", "list")}, "update a= a=yes"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			w, proxy := r.proxiedWorker(r.cluster.User(t, test.rules...).Access)
			metadata := &metav1.PartialObjectMetadata{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Secret"}}
			var seen journal
			show := func(secret client.Object) string { return secret.GetName() + "=" + secret.GetAnnotations()["note"] }
			r.must(w.Controller("c").For(r.widgets.Empty()).
				Watches(metadata, noteBodies(&seen, show), predicate.AnnotationChangedPredicate{}).Complete(&journal{}))
			r.run(w, "i/c")
			secret := r.putSecret("a", "1")
			r.await(&seen, "create a=")
			r.putSecret("a", "2")
			r.delete(r.putSecret("b", "1"))
			r.await(&seen, "delete b=")
			r.must(same(0, seen.count("update a= a=")))
			r.must(same(nil, proxy.Requests("/secrets")))

			// The watcher drops this annotation, yet its change must not be lost.
			r.cluster.Patch(t, secret, `{"metadata":{"annotations":{"note":"yes"}}}`)
			r.await(&seen, test.annotated)
			r.must(same(false, strings.Contains(r.Log.String(), "routing failed")))
		})
	}
}

// This test spends most of its time waiting for the rights to run out.
func TestARevokedRightToSecretsTakesEffectWithinAMinute(t *testing.T) {
	r := newRig(t)
	byName := testbed.Rule("", "secrets", "get")
	for i := range 20 {
		byName.ResourceNames = append(byName.ResourceNames, r.putSecret(fmt.Sprint("s", i), "v").Name)
	}
	names := byName.ResourceNames
	user := r.cluster.User(t, byName, testbed.Rule("", "secrets", "list"))
	w, proxy := r.proxiedWorker(user.Access)
	r.must(w.Controller("c").For(r.widgets.Empty()).Reads(&corev1.Secret{}).Complete(&journal{}))
	r.run(w, "i/c")
	get := func(name string) error { return w.Client().Get(t.Context(), r.key(name), &corev1.Secret{}) }
	list := func() error { return w.Client().List(t.Context(), &corev1.SecretList{}) }
	for _, name := range names {
		r.must(get(name))
	}
	r.must(list())

	byName.ResourceNames = names[1:]
	user.SetRules(t, byName)
	deadline, before := time.Now().Add(time.Minute), len(proxy.Requests(""))
	for tick := time.Tick(500 * time.Millisecond); ; <-tick {
		getErr, listErr := get(names[0]), list()
		for _, name := range names[1:] {
			r.must(get(name))
		}
		if apierrors.IsForbidden(getErr) && apierrors.IsForbidden(listErr) {
			break
		}
		if time.Now().After(deadline) {
			t.Fatalf("a minute after the rights were revoked, Get gives %v and List gives %v", getErr, listErr)
		}
	}
	requests := proxy.Requests("")[before:]
	for _, request := range requests {
		if name, ok := strings.CutPrefix(request.Path, "/api/v1/namespaces/"+r.namespace+"/secrets/"); ok && name != names[0] {
			t.Errorf("%s was requested again, though it is unchanged and still allowed", name)
		}
	}
	r.must(same(true, len(proxy.Requests("reviews")) <= 10))
}
