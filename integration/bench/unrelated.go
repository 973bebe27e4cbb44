package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/integration/testbed/bulk"
	"github.com/crdbus/crdbus/internal/protocol"
)

func init() {
	register(row{name: "unrelated", about: "an indexed List and a map function, among few and many unrelated objects", run: unrelated})
}

var (
	indexedListTime = measure{"indexed List of 10 objects", "ms"}
	mapFunctionTime = measure{"edit to the reconciles of the 10 keys that it maps to", "ms"}
)

const (
	relatedSites = 10
	themeField   = "spec.theme"
)

// crowd is a controller of sites, of which few use the one theme that changes.
type crowd struct {
	name          string
	sites, themes testbed.CRD
	client        client.Client
	reconciled    chan struct{}
}

func unrelated(b *bench) {
	cluster := b.cluster()
	pipeline := testbed.NewPipeline(b, cluster)
	pipeline.SpawnWatcher(b)
	pipeline.SpawnDispatcher(b)
	few, many := newCrowd(b, pipeline, b.size(1000, 100)), newCrowd(b, pipeline, b.size(50_000, 5000))

	rounds, edits := b.size(100, 20), 0
	b.trials(func(t testbed.T) {
		// The sides take turns within a trial, so that both meet the same noise.
		lists, maps := map[*crowd][]float64{}, map[*crowd][]float64{}
		for range rounds {
			for _, c := range []*crowd{few, many} {
				began := time.Now()
				if found := len(c.sitesUsing(t.Context(), c.themes.Object(metav1.NamespaceDefault, "busy", nil))); found != relatedSites {
					t.Fatalf("the List gave %d objects, not %d", found, relatedSites)
				}
				edits++
				lists[c], maps[c] = append(lists[c], milliseconds(time.Since(began))), append(maps[c], milliseconds(c.editTheme(t, cluster, edits)))
			}
		}
		for _, c := range []*crowd{few, many} {
			b.record(indexedListTime, c.name, slices.Sorted(slices.Values(lists[c]))[rounds/2])
			b.record(mapFunctionTime, c.name, slices.Sorted(slices.Values(maps[c]))[rounds/2])
		}
	})
	for _, m := range []measure{indexedListTime, mapFunctionTime} {
		ratio := b.summary(m, many.name).Median / b.summary(m, few.name).Median
		b.target(ratio <= 1.5, "%s: %s takes %sx as long as %s, at most 1.5x", m.Name, many.name, figure(ratio), few.name)
	}
}

// newCrowd returns once the first resync is over and the index is built.
func newCrowd(b *bench, pipeline *testbed.Pipeline, others int) *crowd {
	c := &crowd{
		name: fmt.Sprint("among ", others), sites: testbed.NewCRD("Site"), themes: testbed.NewCRD("Theme"),
		reconciled: make(chan struct{}, relatedSites+others),
	}
	bulk.Load(b, b.cluster(), c.sites, relatedSites+others, func(i int) *unstructured.Unstructured {
		theme := fmt.Sprint("theme-", i%100)
		if i < relatedSites {
			theme = "busy"
		}
		return c.sites.Object(metav1.NamespaceDefault, fmt.Sprint("site-", i), map[string]any{"theme": theme})
	})
	b.cluster().Install(b, c.sites, c.themes)

	w := pipeline.NewWorker(b)
	c.client = w.Client()
	testbed.Must(b, w.IndexField(c.sites.Empty(), themeField, func(site client.Object) []string {
		theme, _, _ := unstructured.NestedString(site.(*unstructured.Unstructured).Object, "spec", "theme")
		return []string{theme}
	}))
	testbed.Must(b, w.Controller(c.sites.Name).For(c.sites.Empty()).Watches(c.themes.Empty(), handler.EnqueueRequestsFromMapFunc(c.sitesUsing)).
		Concurrency(relatedSites).Lease(time.Minute).
		Complete(reconcile.Func(func(context.Context, reconcile.Request) (reconcile.Result, error) {
			select {
			case c.reconciled <- struct{}{}:
			default:
			}
			return reconcile.Result{}, nil
		})))
	pipeline.RunWorker(b, w)
	c.awaitReconciles(b, relatedSites+others)
	pipeline.WaitController(b, c.sites.Name, func(s protocol.ControllerStatus) bool { return s.Keys == protocol.KeyCounts{} })
	c.editTheme(b, b.cluster(), 0)
	return c
}

func (c *crowd) sitesUsing(ctx context.Context, theme client.Object) (requests []reconcile.Request) {
	sites := c.sites.EmptyList()
	if c.client.List(ctx, sites, client.InNamespace(theme.GetNamespace()), client.MatchingFields{themeField: theme.GetName()}) != nil {
		return nil
	}
	for i := range sites.Items {
		requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(&sites.Items[i])})
	}
	return requests
}

func (c *crowd) editTheme(t testbed.T, cluster *testbed.Cluster, edit int) time.Duration {
	for len(c.reconciled) > 0 {
		<-c.reconciled
	}
	began := time.Now()
	cluster.Apply(t, c.themes.Object(metav1.NamespaceDefault, "busy", map[string]any{"edit": fmt.Sprint(edit)}))
	c.awaitReconciles(t, relatedSites)
	return time.Since(began)
}

func (c *crowd) awaitReconciles(t testbed.T, count int) {
	for range count {
		select {
		case <-c.reconciled:
		case <-time.After(testbed.Patience):
			t.Fatalf("%s: a reconcile never came", c.name)
		case <-t.Context().Done():
			t.Fatalf("interrupted")
		}
	}
}
