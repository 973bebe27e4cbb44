package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/wrapper"
)

func init() {
	register(row{name: "deferred", about: "from Established until 1,000 deferred objects exist, against applying them directly", run: deferredRelease})
	register(row{name: "apply", about: "`crdbus apply` of 100 and of 1,000 objects, applied and deferred", run: applyCommand})
}

var releaseTime = measure{"Established to last object created", "ms"}

func deferredRelease(b *bench) {
	const (
		ours     = "crdbus, deferred"
		inTurn   = "direct applies, one at a time as kubectl does"
		together = "direct applies, 32 at a time"
	)
	count := b.size(1000, 200)
	cluster := b.cluster()
	crdbus := testbed.CrdbusCLI(b, cluster.Access)
	crdbus.Succeeds(b, "install")
	pipeline := testbed.NewPipeline(b, cluster)
	pipeline.SpawnWatcher(b)
	pipeline.SpawnDispatcher(b)
	pipeline.Spawn(b, crdbus.Executable, "worker", "--hooks=false")

	direct := func(name string, atOnce int) func(testbed.T) {
		return func(t testbed.T) {
			crd, namespace := testbed.NewCRD("Widget"), cluster.Namespace(t)
			var applies errgroup.Group
			applies.SetLimit(atOnce)
			b.record(releaseTime, name, timeCreation(t, cluster, crd, count, func() error {
				for i := range count {
					applies.Go(func() error {
						object := crd.Object(namespace, fmt.Sprint("w", i), map[string]any{"size": int64(i)})
						_, err := cluster.Objects(crd).Namespace(namespace).Apply(t.Context(), object.GetName(), object, metav1.ApplyOptions{FieldManager: "bench"})
						return err
					})
				}
				return applies.Wait()
			}))
		}
	}
	b.trials(
		func(t testbed.T) {
			crd, namespace := testbed.NewCRD("Widget"), cluster.Namespace(t)
			crdbus.With(widgetManifests(crd, count)).Succeeds(t, "apply", "-n", namespace, "-f", "-")
			awaitWrappers(t, cluster, namespace, count)
			b.record(releaseTime, ours, timeCreation(t, cluster, crd, count, func() error { return nil }))
			awaitWrappers(t, cluster, namespace, 0)
		},
		direct(inTurn, 1),
		direct(together, 32),
	)
	got, baseline := b.summary(releaseTime, ours).Median, b.summary(releaseTime, inTurn).Median
	b.target(got <= 2*baseline, "%d deferred objects take %s ms, at most twice the %s ms of applying them one at a time", count, figure(got), figure(baseline))
}

// timeCreation installs the CRD, calls create, and returns the milliseconds from Established until a
// watch has seen count objects.
func timeCreation(t testbed.T, cluster *testbed.Cluster, crd testbed.CRD, count int, create func() error) float64 {
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer cancel()
	began := establish(t, cluster, crd)

	var err error
	var existing *unstructured.UnstructuredList
	testbed.Must(t, wait.PollUntilContextCancel(ctx, 2*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		existing, err = cluster.Objects(crd).List(ctx, metav1.ListOptions{})
		return err == nil, nil
	}))
	if count -= len(existing.Items); count == 0 {
		return milliseconds(time.Since(began))
	}
	objects, err := watchtools.NewRetryWatcherWithContext(ctx, existing.GetResourceVersion(), &cache.ListWatch{WatchFuncWithContext: cluster.Objects(crd).Watch})
	testbed.Must(t, err)
	defer objects.Stop()
	var creation errgroup.Group
	creation.Go(create)
	go func() {
		if creation.Wait() != nil {
			cancel()
		}
	}()
	for event := range objects.ResultChan() {
		if event.Type != watch.Added {
			continue
		}
		if count--; count == 0 {
			took := time.Since(began)
			testbed.Must(t, creation.Wait())
			return milliseconds(took)
		}
	}
	t.Fatalf("the watch ended with %d objects to come: %v", count, creation.Wait())
	return 0
}

// awaitWrappers waits until a namespace has count wrappers, all of which a worker has seen.
func awaitWrappers(t testbed.T, cluster *testbed.Cluster, namespace string, count int) {
	testbed.Must(t, wait.PollUntilContextTimeout(t.Context(), time.Second, 5*time.Minute, false, func(ctx context.Context) (bool, error) {
		list, err := cluster.Dynamic.Resource(wrapper.Resource).Namespace(namespace).List(ctx, metav1.ListOptions{})
		if err != nil {
			return false, err
		}
		for _, item := range list.Items {
			if item.Object["status"] == nil {
				return false, nil
			}
		}
		return len(list.Items) == count, nil
	}))
}

func widgetManifests(crd testbed.CRD, count int) string {
	var text strings.Builder
	for i := range count {
		fmt.Fprintf(&text, "---\napiVersion: %s\nkind: Widget\nmetadata:\n  name: w%d\nspec:\n  size: %[2]d\n", crd.GVK().GroupVersion(), i)
	}
	return text.String()
}

func applyCommand(b *bench) {
	cluster := b.cluster()
	crdbus := testbed.CrdbusCLI(b, cluster.Access)
	crdbus.Succeeds(b, "install")
	present := testbed.NewCRD("Widget")
	cluster.Install(b, present)

	few := b.size(100, 20)
	for _, way := range []struct {
		name string
		crd  testbed.CRD
	}{{"applied", present}, {"deferred", testbed.NewCRD("Widget")}} {
		cost := measure{"time for each object " + way.name, "ms"}
		side := func(count int) func(testbed.T) {
			return func(t testbed.T) {
				namespace, began := cluster.Namespace(t), time.Now()
				crdbus.With(widgetManifests(way.crd, count)).Succeeds(t, "apply", "-n", namespace, "-f", "-")
				b.record(cost, fmt.Sprint(count, " objects"), milliseconds(time.Since(began))/float64(count))
			}
		}
		b.trials(side(few), side(10*few))
		small, large := b.summary(cost, fmt.Sprint(few, " objects")).Median, b.summary(cost, fmt.Sprint(10*few, " objects")).Median
		b.target(large <= 1.5*small, "an object %s among %d costs %s ms, at most 1.5 times the %s ms among %d", way.name, 10*few, figure(large), figure(small), few)
	}
}
