package sdk

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/integration/testbed/bulk"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

type queue = workqueue.TypedRateLimitingInterface[reconcile.Request]

var (
	noCreates   = predicate.Funcs{CreateFunc: func(event.CreateEvent) bool { return false }}
	onlyCreates = predicate.Not(noCreates)
)

func TestPredicatesFilterEverySource(t *testing.T) {
	r := newRig(t)
	wanted := predicate.NewPredicateFuncs(func(object client.Object) bool { return field(object, "spec.wanted") == "yes" })
	var byFor, byOwns, byWatches, byGeneration journal
	never := predicate.NewPredicateFuncs(func(client.Object) bool { return false })
	w := r.worker()
	r.must(w.Controller("for").For(r.widgets.Empty(), wanted).Complete(&byFor))
	r.must(w.Controller("owns").For(r.widgets.Empty(), never).Owns(r.gadgets.Empty(), wanted).Complete(&byOwns))
	r.must(w.Controller("watches").For(r.widgets.Empty(), never).
		Watches(r.gadgets.Empty(), handler.EnqueueRequestsFromMapFunc(toTarget), wanted).Complete(&byWatches))
	r.must(w.Controller("generation").For(r.widgets.Empty(), noCreates, predicate.GenerationChangedPredicate{}).Complete(&byGeneration))
	pair := func(name, answer string) {
		widget := r.put(r.widgets, name, "wanted", answer)
		r.cluster.Apply(t, ownedBy(widget, r.gadgets.Object(r.namespace, name, specOf("wanted", answer, "target", name))))
	}
	pair("old-no", "no")
	pair("old-yes", "yes")
	r.run(w, "for", "owns", "watches", "generation")
	pair("new-no", "no")
	pair("new-yes", "yes")
	for _, j := range []*journal{&byFor, &byOwns, &byWatches} {
		r.awaitOnly(j, "old-yes", "new-yes")
	}

	r.cluster.Patch(t, r.widgets.Object(r.namespace, "old-no", nil), `{"metadata":{"labels":{"a":"b"}}}`)
	r.cluster.Patch(t, r.widgets.Object(r.namespace, "new-no", nil), `{"spec":{"size":2}}`)
	r.awaitOnly(&byGeneration, "new-no")
}

func TestHandlersSeeEveryStateInOrder(t *testing.T) {
	r := newRig(t)
	var events, keys journal
	state := func(object client.Object) string { return field(object, "spec.state") }
	w := r.worker()
	r.must(w.Controller("widgets").For(r.widgets.Empty()).Lease(steadyLease).Watches(r.gadgets.Empty(), handler.Funcs{
		CreateFunc: func(_ context.Context, e event.CreateEvent, q queue) {
			if e.IsInInitialList {
				q.Add(requestFor(r.namespace, "listed-"+e.Object.GetName())[0])
				return
			}
			events.note("create %s", state(e.Object))
		},
		UpdateFunc: func(_ context.Context, e event.UpdateEvent, q queue) {
			events.note("%s to %s", state(e.ObjectOld), state(e.ObjectNew))
			q.AddRateLimited(requestFor(r.namespace, "limited")[0])
		},
		DeleteFunc: func(_ context.Context, e event.DeleteEvent, q queue) {
			events.note("delete %s", state(e.Object))
			q.AddAfter(requestFor(r.namespace, "delayed")[0], time.Second)
		},
	}).Complete(&keys))
	r.put(r.gadgets, "early")
	r.run(w, "widgets")
	r.await(&keys, "listed-early")

	for _, state := range []string{"a", "b", "a"} {
		r.put(r.gadgets, "one", "state", state)
	}
	deletedAt := time.Now()
	r.delete(r.gadgets.Object(r.namespace, "one", nil))
	r.await(&keys, "limited", "delayed")
	if waited := time.Since(deletedAt); waited < time.Second {
		t.Errorf("a key added with a delay of 1s ran after %s", waited)
	}
	r.must(same([]string{"create a", "a to b", "b to a", "delete a"}, events.all()))
}

func TestStockHandlersAndWideFanOut(t *testing.T) {
	r := newRig(t)
	const fanOut = 1000
	var owners, selves, many journal
	w := r.worker()
	anyOwner := handler.EnqueueRequestForOwner(w.Client().Scheme(), w.Client().RESTMapper(), r.widgets.Empty())
	r.must(w.Controller("owners").For(r.widgets.Empty(), noCreates).Watches(r.gadgets.Empty(), anyOwner).Complete(&owners))
	r.must(w.Controller("selves").For(r.widgets.Empty(), noCreates).Watches(r.gadgets.Empty(), &handler.EnqueueRequestForObject{}).Complete(&selves))
	r.must(w.Controller("many").For(r.widgets.Empty(), noCreates).Watches(r.gadgets.Empty(),
		handler.EnqueueRequestsFromMapFunc(func(context.Context, client.Object) (requests []reconcile.Request) {
			for i := range fanOut {
				requests = append(requests, requestFor(r.namespace, fmt.Sprint("key-", i))...)
			}
			return requests
		})).Complete(&many))
	r.run(w, "owners", "selves", "many")

	gadget := ownedBy(r.put(r.widgets, "parent"), r.gadgets.Object(r.namespace, "child", nil))
	references := gadget.GetOwnerReferences()
	references[0].Controller = nil
	gadget.SetOwnerReferences(references)
	r.cluster.Apply(t, gadget)
	r.awaitOnly(&owners, "parent")
	r.awaitOnly(&selves, "child")
	r.eventually(func() error { return same(fanOut, len(many.distinct())) })
}

// lookUp runs a controller whose map function reads a ConfigMap for the gadget "indirect". It is
// forbidden to, until grant is called.
func (r *rig) lookUp(keys *journal, contextOf func(context.Context) context.Context) (grant func()) {
	user := r.cluster.User(r.t, testbed.Rule(r.group, "*"))
	r.cluster.Apply(r.t, &corev1.ConfigMap{ObjectMeta: r.meta("table"), Data: map[string]string{"prefix": "found-"}})
	w := r.As(user.Access).NewWorker(r.t)
	r.must(w.Controller("widgets").For(r.widgets.Empty()).Watches(r.gadgets.Empty(),
		handler.EnqueueRequestsFromMapFunc(func(ctx context.Context, gadget client.Object) []reconcile.Request {
			var table corev1.ConfigMap
			if gadget.GetName() == "indirect" && w.Client().Get(contextOf(ctx), r.key("table"), &table) != nil {
				return nil
			}
			return requestFor(r.namespace, table.Data["prefix"]+gadget.GetName())
		})).Complete(keys))
	r.run(w, "widgets")
	return func() { user.Grant(r.t, testbed.Rule("", "configmaps", "get")) }
}

func TestMapFunctionWhoseReadFailsIsRunAgain(t *testing.T) {
	for name, contextOf := range map[string]func(context.Context) context.Context{
		"with its context":    func(ctx context.Context) context.Context { return ctx },
		"without its context": func(context.Context) context.Context { return context.Background() },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			var keys journal
			grant := r.lookUp(&keys, contextOf)
			r.put(r.gadgets, "indirect")
			r.awaitStatus("widgets", "reporting the failure", func(s protocol.ControllerStatus) bool { return s.Message != "" })
			grant()
			r.await(&keys, "found-indirect")
			r.awaitStatus("widgets", "well again", func(s protocol.ControllerStatus) bool { return s.Message == "" })
		})
	}
}

func TestMapFunctionThatKeepsFailingOnOneObjectStallsNoOther(t *testing.T) {
	r := newIdleRig(t)
	const others = 600 // three routing tasks' worth
	bulk.Load(t, r.cluster, r.gadgets, others, func(i int) *unstructured.Unstructured {
		return r.gadgets.Object(r.namespace, fmt.Sprint("later-", i), nil)
	})
	r.cluster.Install(t, r.widgets, r.gadgets)
	r.put(r.gadgets, "indirect")
	r.Start(t)
	var keys journal
	grant := r.lookUp(&keys, func(ctx context.Context) context.Context { return ctx })
	r.eventually(func() error { return same(others, len(keys.distinct())) })
	r.put(r.gadgets, "new")
	r.await(&keys, "new")
	r.awaitStatus("widgets", "reporting the failure", func(s protocol.ControllerStatus) bool { return s.Message != "" })
	grant()
	r.await(&keys, "found-indirect")
}

func TestPanicsInUserCodeStayLocal(t *testing.T) {
	r := newRig(t)
	var keys journal
	w := r.worker()
	r.must(w.Controller("widgets").For(r.widgets.Empty()).Watches(r.gadgets.Empty(),
		handler.EnqueueRequestsFromMapFunc(func(ctx context.Context, gadget client.Object) []reconcile.Request {
			if gadget.GetName() == "bad" {
				panic("bad gadget")
			}
			return toTarget(ctx, gadget)
		})).Complete(act(func(_ context.Context, key client.ObjectKey) error {
		if keys.note("%s", key.Name); keys.count(key.Name) == 1 {
			panic("first try")
		}
		return nil
	})))
	r.run(w, "widgets")
	r.put(r.gadgets, "bad")
	r.put(r.gadgets, "good", "target", "one")
	r.awaitCount(&keys, "one", 2)
}

func TestSourcesGiveObjectsInTheDeclaredForm(t *testing.T) {
	r := newRig(t)
	var forms journal
	describe := predicate.NewPredicateFuncs(func(object client.Object) bool {
		forms.note("%T %s %s", object, object.GetObjectKind().GroupVersionKind().Kind, object.GetName())
		return true
	})
	metadata := func() *metav1.PartialObjectMetadata {
		return &metav1.PartialObjectMetadata{TypeMeta: metav1.TypeMeta{APIVersion: r.group + "/v1", Kind: "Widget"}}
	}
	w := r.worker(func(o *workers.Options) { o.Instance, o.Namespaces = "i", []string{r.namespace} })
	r.must(w.Controller("widgets").For(metadata(), describe).Owns(r.gadgets.Empty(), describe).Owns(&corev1.ConfigMap{}, describe).
		Complete(act(func(ctx context.Context, key client.ObjectKey) error {
			widget := metadata()
			if err := w.Client().Get(ctx, key, widget); err != nil || widget.Labels["seen"] != "" {
				return err
			}
			before := widget.DeepCopy()
			return w.Client().Patch(ctx, labelled(widget, "seen", "yes"), client.MergeFrom(before))
		})))
	widget := r.put(r.widgets, "w", "size", "large")
	r.put(r.gadgets, "g")
	r.cluster.Apply(t, &corev1.ConfigMap{ObjectMeta: r.meta("c")})
	r.run(w, "i/widgets")
	r.awaitOnly(&forms, "*v1.PartialObjectMetadata Widget w", "*unstructured.Unstructured Gadget g", "*v1.ConfigMap ConfigMap c")
	r.awaitField(widget, "metadata.labels.seen", "yes")
	r.awaitField(widget, "spec.size", "large")
}

func TestKindsCanBeNamedByPluralBeforeTheyExist(t *testing.T) {
	r := newIdleRig(t)
	r.Start(t)
	widgets, gadgets := workers.Resource(r.group+"/v1", "widgets"), workers.Resource(r.group+"/v1", "gadgets")
	var owned, mapped journal
	w := r.worker()
	r.must(w.Controller("owns").For(widgets, noCreates).Owns(gadgets).Complete(&owned))
	r.must(w.Controller("watches").For(widgets).Watches(gadgets, handler.EnqueueRequestsFromMapFunc(toTarget)).Complete(&mapped))
	r.run(w)
	awaitKind := func(state workers.KindState, name string) {
		r.eventually(func() error {
			kind, err := w.Kind(t.Context(), widgets)
			r.must(err)
			return same([]string{string(state), name}, []string{string(kind.State), kind.Kind})
		})
	}
	awaitKind(workers.KindAbsent, "")
	r.cluster.Install(t, r.widgets, r.gadgets)
	awaitKind(workers.KindEstablished, "Widget")

	r.cluster.Apply(t, ownedBy(r.put(r.widgets, "parent"), r.gadgets.Object(r.namespace, "child", specOf("target", "other"))))
	r.awaitOnly(&owned, "parent")
	r.awaitOnly(&mapped, "parent", "other")
}

func TestGoSourcesSeeSecretBodiesThatTheBusNeverCarries(t *testing.T) {
	r := newRig(t)
	const password = "correct-horse-battery"
	var traffic, keys journal
	r.tap(&traffic)
	w := r.worker(func(o *workers.Options) { o.Instance, o.Namespaces = "i", []string{r.namespace} })
	r.must(w.IndexField(&corev1.Secret{}, "target", func(secret client.Object) []string {
		return []string{string(secret.(*corev1.Secret).Data["target"])}
	}))
	r.must(w.Controller("widgets").For(r.widgets.Empty()).
		Watches(&corev1.Secret{}, handler.EnqueueRequestsFromMapFunc(func(_ context.Context, object client.Object) []reconcile.Request {
			secret := object.(*corev1.Secret)
			return slices.Concat(requestFor(r.namespace, string(secret.Data["target"])), requestFor(r.namespace, secret.Labels["target"]))
		})).
		Complete(act(func(ctx context.Context, key client.ObjectKey) error {
			var secrets corev1.SecretList
			if err := w.Client().List(ctx, &secrets, client.MatchingFields{"target": key.Name}); err != nil {
				return err
			}
			if keys.note("%s %d", key.Name, len(secrets.Items)); len(secrets.Items) > 0 {
				return reconcile.TerminalError(fmt.Errorf("cannot log in with %s", secrets.Items[0].Data["password"]))
			}
			return nil
		})))
	r.run(w, "i/widgets")

	secret := labelled(&corev1.Secret{ObjectMeta: r.meta("login"), StringData: map[string]string{"target": "first", "password": password}}, "target", "label")
	secret.Annotations = map[string]string{corev1.LastAppliedConfigAnnotation: password}
	r.cluster.Apply(t, secret)
	r.await(&keys, "first 1", "label 0")
	r.cluster.Patch(t, secret, `{"stringData":{"target":"second"}}`)
	r.await(&keys, "second 1", "first 0")
	r.awaitStatus("i/widgets", "idle", func(s protocol.ControllerStatus) bool { return s.Keys.Queued+s.Keys.Running == 0 })
	before := keys.count("label 0")
	r.delete(secret)
	r.awaitCount(&keys, "label 0", before+1)
	r.mustNotCarry(&traffic, "login", password)
}

func TestPredicatesOnSecretsKeepOutOthersAndLoseNoDeletion(t *testing.T) {
	r := newRig(t)
	const ours = "example.com/ours"
	byType := predicate.NewPredicateFuncs(func(secret client.Object) bool { return secret.(*corev1.Secret).Type == ours })
	var reconciled, watched journal
	w := r.worker(func(o *workers.Options) { o.Instance, o.Namespaces = "i", []string{r.namespace} })
	r.must(w.Controller("secrets").For(&corev1.Secret{}, byType).Complete(&reconciled))
	r.must(w.Controller("widgets").For(r.widgets.Empty()).Watches(&corev1.Secret{}, handler.Funcs{
		DeleteFunc: func(_ context.Context, e event.DeleteEvent, q queue) {
			q.Add(requestFor(r.namespace, e.Object.GetName())[0])
		},
	}, byType).Complete(&watched))
	r.run(w, "i/secrets", "i/widgets")

	theirs, mine := &corev1.Secret{ObjectMeta: r.meta("theirs")}, &corev1.Secret{ObjectMeta: r.meta("mine"), Type: ours}
	r.cluster.Apply(t, theirs, mine)
	r.await(&reconciled, "mine")
	before := reconciled.count("mine")
	for _, secret := range []*corev1.Secret{theirs, mine} {
		r.cluster.Patch(t, secret, `{"stringData":{"k":"v"}}`)
	}
	r.awaitCount(&reconciled, "mine", before+1)
	r.awaitOnly(&reconciled, "mine")
	r.delete(mine)
	r.awaitOnly(&watched, "mine")
}
