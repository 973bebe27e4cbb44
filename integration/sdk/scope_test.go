package sdk

import (
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"

	"github.com/crdbus/crdbus/workers"
)

// install runs one install of an operator whose controller has the same name in all.
func (r *rig) install(configure func(*workers.Options)) (*workers.Worker, *journal) {
	r.t.Helper()
	w, keys := r.worker(configure), &journal{}
	r.must(w.Controller("widgets").For(r.widgets.Empty()).Watches(r.gadgets.Empty(), handler.EnqueueRequestsFromMapFunc(toTarget)).Complete(keys))
	r.run(w)
	return w, keys
}

func TestInstancesNeverShareAQueue(t *testing.T) {
	r := newRig(t)
	blue, blueKeys := r.install(func(o *workers.Options) { o.Instance = "blue" })
	_, greenKeys := r.install(func(o *workers.Options) { o.Instance = "green" })
	r.put(r.widgets, "one")
	r.put(r.widgets, "two")
	r.must(blue.Wake(t.Context(), "widgets", r.key("woken")))
	r.awaitOnly(blueKeys, "one", "two", "woken")
	r.awaitOnly(greenKeys, "one", "two")
}

func TestNamespacesConfineKeysAndReads(t *testing.T) {
	r := newRig(t)
	second, other := r.cluster.Namespace(t), r.cluster.Namespace(t)
	w, ours := r.install(func(o *workers.Options) { o.Namespaces = []string{r.namespace, second} })
	_, theirs := r.install(func(o *workers.Options) { o.Namespaces = []string{other} })
	for name, namespace := range map[string]string{"first": r.namespace, "second": second, "other": other} {
		r.cluster.Apply(t, r.widgets.Object(namespace, name, nil), r.gadgets.Object(namespace, name, specOf("target", name+"-target")))
	}
	r.awaitOnly(ours, "first", "second", "first-target", "second-target")
	r.awaitOnly(theirs, "other", "other-target")

	list, outside := r.widgets.EmptyList(), client.ObjectKey{Namespace: other, Name: "other"}
	r.must(w.Client().List(t.Context(), list))
	r.must(same(2, len(list.Items)))
	r.mustMention(w.Client().Get(t.Context(), outside, r.widgets.Empty()), other, "Options.Namespaces")
	r.mustMention(w.Client().List(t.Context(), list, client.InNamespace(other)), other, "Options.Namespaces")
	r.must(w.APIReader().Get(t.Context(), outside, r.widgets.Empty()))
}

func TestSelectorsConfineKeysAndReads(t *testing.T) {
	r := newRig(t)
	shard := func(name string) func(*workers.Options) {
		return func(o *workers.Options) {
			o.Selectors = []workers.Selector{
				{Object: r.widgets.Empty(), Labels: labels.SelectorFromSet(labels.Set{"shard": name})},
				{Object: r.gadgets.Empty(), Fields: fields.OneTermNotEqualSelector("metadata.name", "hidden")},
			}
		}
	}
	w, a := r.install(shard("a"))
	_, b := r.install(shard("b"))
	put := func(name, shard string) {
		r.cluster.Apply(t, labelled(r.widgets.Object(r.namespace, name, nil), "shard", shard))
	}
	put("in-b", "b")
	put("in-a", "a")
	r.await(a, "in-a")
	r.await(b, "in-b")
	r.put(r.gadgets, "hidden", "target", "never")
	r.put(r.gadgets, "to-b", "target", "in-b")
	r.put(r.gadgets, "to-none", "target", "no-such-object")
	r.awaitOnly(a, "in-a", "no-such-object")
	r.awaitOnly(b, "in-b", "no-such-object")

	list := r.widgets.EmptyList()
	r.must(w.Client().List(t.Context(), list))
	r.must(same([]string{"in-a"}, namesIn(list)))
	r.must(same(true, apierrors.IsNotFound(w.Client().Get(t.Context(), r.key("in-b"), r.widgets.Empty()))))

	// To the install that it leaves, the object is deleted.
	before := a.count("in-a")
	put("in-a", "b")
	r.await(b, "in-a")
	r.awaitCount(a, "in-a", before+1)
	r.must(same(true, apierrors.IsNotFound(w.Client().Get(t.Context(), r.key("in-a"), r.widgets.Empty()))))
}

func TestBadScopesAreRefused(t *testing.T) {
	r := newIdleRig(t)
	for mention, configure := range map[string]func(*workers.Options){
		"Options.Namespaces": func(o *workers.Options) { o.Namespaces = []string{""} },
		"selects nothing": func(o *workers.Options) {
			o.Selectors = []workers.Selector{{Object: r.widgets.Empty(), Labels: labels.Nothing()}}
		},
	} {
		options := r.WorkerOptions(t)
		configure(&options)
		_, err := workers.New(options)
		r.mustMention(err, mention)
	}
}
