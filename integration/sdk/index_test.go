package sdk

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/integration/testbed/bulk"
	"github.com/crdbus/crdbus/workers"
)

func tagsOf(object client.Object) []string { return strings.Split(field(object, "spec.tags"), "|") }

// Two replicas share one index at the watcher. The third does not declare the kind, and reads live.
func TestIndexedListsFollowEveryChange(t *testing.T) {
	r := newRig(t)
	var replicas []*workers.Worker
	for _, declares := range []bool{true, true, false} {
		w := r.worker()
		r.must(w.IndexField(r.gadgets.Empty(), "tags", tagsOf))
		r.must(w.IndexField(r.gadgets.Empty(), "colour", func(o client.Object) []string { return []string{field(o, "spec.colour")} }))
		if declares {
			r.must(w.Controller("widgets").For(r.widgets.Empty()).Reads(r.gadgets.Empty()).Complete(&journal{}))
		}
		r.run(w, "widgets")
		replicas = append(replicas, w)
	}

	random := rand.New(rand.NewPCG(3, 4))
	tags, colours := []string{"", "a", "a,b=c", `"ü"\`, strings.Repeat("long", 100)}, []string{"red", "blue"}
	namespaces := []string{r.namespace, r.cluster.Namespace(t)}
	for range 60 {
		w := pick(random, replicas)
		gadget := r.gadgets.Object(pick(random, namespaces), fmt.Sprint("g", random.IntN(8)),
			specOf("tags", pick(random, tags)+"|"+pick(random, tags), "colour", pick(random, colours)))
		if random.IntN(5) == 0 {
			r.must(client.IgnoreNotFound(w.Client().Delete(t.Context(), gadget)))
		} else {
			r.must(w.Client().Apply(t.Context(), client.ApplyConfigurationFromUnstructured(labelled(gadget, "size", pick(random, colours))), client.FieldOwner("test")))
		}

		tag, colour, namespace := pick(random, tags), pick(random, colours), pick(random, append(namespaces, ""))
		byTag, notColour, byLabel := fields.OneTermEqualSelector("tags", tag), random.IntN(2) == 0, client.MatchingLabels{}
		if notColour {
			byTag = fields.AndSelectors(byTag, fields.OneTermNotEqualSelector("colour", colour))
		} else if random.IntN(2) == 0 {
			byLabel["size"] = colour
		}
		want := r.gadgets.EmptyList()
		r.must(r.cluster.Client.List(t.Context(), want, client.InNamespace(namespace), byLabel))
		want.Items = slices.DeleteFunc(want.Items, func(g unstructured.Unstructured) bool {
			return !slices.Contains(tagsOf(&g), tag) || (notColour && field(&g, "spec.colour") == colour)
		})
		r.eventually(func() error {
			var got []unstructured.Unstructured
			for page, first := r.gadgets.EmptyList(), true; first || page.GetContinue() != ""; first = false {
				r.must(w.Client().List(t.Context(), page, client.InNamespace(namespace), byLabel,
					client.MatchingFieldsSelector{Selector: byTag}, client.Limit(2), client.Continue(page.GetContinue())))
				got = append(got, page.Items...)
			}
			return same(want.Items, got)
		})
	}
}

func TestIndexFunctionRunsOnlyForChangedObjects(t *testing.T) {
	r := newRig(t)
	var calls atomic.Int64
	var found journal
	w := r.worker()
	r.must(w.IndexField(r.gadgets.Empty(), "tags", func(gadget client.Object) []string {
		if calls.Add(1); gadget.GetName() == "bad" {
			panic("bad gadget")
		}
		return tagsOf(gadget)
	}))
	r.mustMention(w.IndexField(r.gadgets.Empty(), "tags", tagsOf), `"tags"`, "has one of that name")
	r.must(w.Controller("widgets").For(r.widgets.Empty()).Reads(r.gadgets.Empty()).Lease(steadyLease).
		Complete(onObject(w.Client(), r.widgets, func(ctx context.Context, widget *unstructured.Unstructured) error {
			gadget := ownedBy(widget, r.gadgets.Object(r.namespace, widget.GetName(), specOf("tags", widget.GetName())))
			if err := w.Client().Apply(ctx, client.ApplyConfigurationFromUnstructured(gadget), client.FieldOwner("test")); err != nil {
				return err
			}
			tagged, owned, before := r.gadgets.EmptyList(), r.gadgets.EmptyList(), calls.Load()
			if err := w.Client().List(ctx, tagged, client.MatchingFields{"tags": widget.GetName()}); err != nil {
				return err
			}
			err := w.Client().List(ctx, owned, workers.ControlledBy(widget.GetUID()))
			found.note("%v %v after %d calls", namesIn(tagged), namesIn(owned), calls.Load()-before)
			return err
		})))
	r.put(r.gadgets, "bad")
	for i := range 19 {
		r.put(r.gadgets, fmt.Sprint("unrelated-", i))
	}
	r.run(w, "widgets")
	r.put(r.widgets, "first")
	r.await(&found, "[first] [first] after 21 calls")
	r.put(r.widgets, "second")
	r.await(&found, "[second] [second] after 1 calls")
}

func TestListsThatRunAtOnceShareTheBuildingOfAnIndex(t *testing.T) {
	r := newIdleRig(t)
	const count, lists = 400, 6
	padding := strings.Repeat("x", 50<<10)
	bulk.Load(t, r.cluster, r.gadgets, count, func(i int) *unstructured.Unstructured {
		return r.gadgets.Object(r.namespace, fmt.Sprintf("g%03d", i), specOf("tags", fmt.Sprint(i%200), "padding", padding))
	})
	r.cluster.Install(t, r.widgets, r.gadgets)
	r.Start(t)
	var calls atomic.Int64
	proxy := testbed.NewAPIProxy(t, r.cluster.Access)
	w := r.As(proxy.Access).NewWorker(t)
	r.must(w.IndexField(r.gadgets.Empty(), "tags", func(gadget client.Object) []string {
		calls.Add(1)
		return tagsOf(gadget)
	}))
	r.must(w.Controller("widgets").For(r.widgets.Empty()).Reads(r.gadgets.Empty()).Complete(&journal{}))
	r.run(w, "widgets")
	r.awaitWatcher(proxy, "/gadgets", func() error { return w.Client().Get(t.Context(), r.key("g000"), r.gadgets.Empty()) })

	var running sync.WaitGroup
	for i := range lists {
		running.Go(func() {
			list := r.gadgets.EmptyList()
			err := w.Client().List(t.Context(), list, client.MatchingFields{"tags": fmt.Sprint(i)})
			if err = errors.Join(err, same([]string{fmt.Sprint("g00", i), fmt.Sprint("g20", i)}, namesIn(list))); err != nil {
				t.Error(err)
			}
		})
	}
	running.Wait()
	if calls.Load() > count*lists*2/3 {
		t.Errorf("the index function ran %d times for %d objects", calls.Load(), count)
	}
}

func pick[T any](random *rand.Rand, from []T) T { return from[random.IntN(len(from))] }
