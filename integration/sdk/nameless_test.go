package sdk

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/workers"
)

// A controller that reconciles everything at once has its handlers add the empty request, or one
// with only a namespace.
func TestRequestWithoutANameIsReconciled(t *testing.T) {
	r := newRig(t)
	toNamelessKeys := handler.EnqueueRequestsFromMapFunc(func(_ context.Context, gadget client.Object) []reconcile.Request {
		return append(requestFor("", ""), requestFor(gadget.GetNamespace(), "")...)
	})
	installs := map[string]func(*workers.Options){
		"plain":      func(*workers.Options) {},
		"claims":     func(*workers.Options) {},
		"singleton":  func(o *workers.Options) { o.Singleton = "all" },
		"namespaces": func(o *workers.Options) { o.Namespaces = []string{r.namespace} },
		"selectors": func(o *workers.Options) {
			o.Selectors = []workers.Selector{{Object: r.widgets.Empty(), Labels: labels.SelectorFromSet(labels.Set{"shard": "a"})}}
		},
	}
	var seen journal
	var want []string
	running := map[string]*workers.Worker{}
	for name, configure := range installs {
		w := r.worker(configure, func(o *workers.Options) { o.Instance = name })
		builder := w.Controller("widgets").For(r.widgets.Empty()).Watches(r.gadgets.Empty(), toNamelessKeys).Lease(steadyLease)
		if name == "claims" {
			builder.Claims("spec.class", "a")
		}
		r.must(builder.Complete(act(func(_ context.Context, key client.ObjectKey) error {
			note := fmt.Sprint(name, " ", key)
			seen.note("%s", note)
			if seen.count(note) == 1 {
				return errors.New("the first try fails, so that the key must also be retried")
			}
			return nil
		})))
		r.run(w, name+"/widgets")
		running[name], want = w, append(want, name+" /", name+" "+r.namespace+"/")
	}
	r.put(r.gadgets, "any")
	for _, note := range want {
		r.awaitCount(&seen, note, 2)
	}
	r.awaitOnly(&seen, want...)

	for name, w := range running {
		for _, key := range []client.ObjectKey{{}, {Namespace: r.namespace}} {
			note := fmt.Sprint(name, " ", key)
			before := seen.count(note)
			r.must(w.Wake(t.Context(), "widgets", key))
			r.awaitCount(&seen, note, before+1)
		}
	}
}

func TestRequestThatIsTooLongIsNotDroppedSilently(t *testing.T) {
	r := newRig(t)
	var keys journal
	w := r.worker()
	r.must(w.Controller("widgets").For(r.widgets.Empty()).Watches(r.gadgets.Empty(), handler.EnqueueRequestsFromMapFunc(toTarget)).Complete(&keys))
	r.run(w, "widgets")
	r.put(r.gadgets, "long", "target", strings.Repeat("x", 2000))
	r.put(r.gadgets, "short", "target", "fits")
	r.awaitOnly(&keys, "fits")
	r.mustMention(errors.New(r.Log.String()), "a handler's requests were dropped", "at most 1024 bytes")
}
