package testbed_test

import (
	"context"
	"errors"
	"net/http"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"

	"github.com/crdbus/crdbus/integration/testbed"
)

// watchedMaps is the ConfigMaps of a new namespace, with a watch on them through a proxy.
type watchedMaps struct {
	dynamic.ResourceInterface
	proxy  *testbed.APIProxy
	events <-chan watch.Event
	create func(name string)
}

func watchMaps(t *testing.T) watchedMaps {
	c := testbed.Shared(t)
	namespace, proxy := c.Namespace(t), testbed.NewAPIProxy(t, c.Access)
	maps := dynamic.NewForConfigOrDie(proxy.Config).Resource(corev1.SchemeGroupVersion.WithResource("configmaps")).Namespace(namespace)
	w, err := maps.Watch(t.Context(), metav1.ListOptions{ResourceVersion: "0", FieldSelector: "metadata.name=one"})
	testbed.Must(t, err)
	t.Cleanup(w.Stop)
	return watchedMaps{maps, proxy, w.ResultChan(), func(name string) { c.Apply(t, configMap(namespace, name)) }}
}

func TestAPIProxyStallsAndDelays(t *testing.T) {
	t.Parallel()
	maps := watchMaps(t)
	const moment = 300 * time.Millisecond

	release := maps.proxy.Stall()
	maps.create("one")
	ctx, cancel := context.WithTimeout(t.Context(), moment)
	defer cancel()
	if _, err := maps.Get(ctx, "one", metav1.GetOptions{}); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("a stalled request gave %v", err)
	}
	select {
	case event := <-maps.events:
		t.Fatalf("a stalled watch delivered %v", event)
	default:
	}
	release()
	if event := <-maps.events; event.Type != watch.Added {
		t.Fatalf("after the release: %v", event)
	}

	maps.proxy.DelayRequests(moment)
	began := time.Now()
	_, err := maps.Get(t.Context(), "one", metav1.GetOptions{})
	testbed.Must(t, err)
	if took := time.Since(began); took < moment {
		t.Fatalf("a delayed request took %s", took)
	}
}

func TestAPIProxyRefusesChosenRequests(t *testing.T) {
	t.Parallel()
	proxy := testbed.NewAPIProxy(t, testbed.Shared(t).Access)
	api := kubernetes.NewForConfigOrDie(proxy.Config).CoreV1().RESTClient()
	get := func(path string) error { return api.Get().AbsPath(path).MaxRetries(0).Do(t.Context()).Error() }

	stop := proxy.Refuse(testbed.Refusal{
		Code: http.StatusTooManyRequests, RetryAfter: 4 * time.Second, When: func(r testbed.Request) bool { return r.Path == "/version" },
	})
	err := get("/version")
	if seconds, _ := apierrors.SuggestsClientDelay(err); !apierrors.IsTooManyRequests(err) || seconds != 4 {
		t.Fatalf("a refused request gave %v, with a delay of %d s", err, seconds)
	}
	testbed.Must(t, get("/api"))
	stop()
	testbed.Must(t, get("/version"))
}

func TestAPIProxyExpiresWatchesAndDropsWhatItHeld(t *testing.T) {
	t.Parallel()
	maps := watchMaps(t)
	release := maps.proxy.HoldWatches("configmaps")
	maps.create("one")
	if expired := maps.proxy.ExpireWatches("configmaps"); expired != 1 {
		t.Fatalf("%d watches expired", expired)
	}
	release()
	if event := <-maps.events; event.Type != watch.Error || !apierrors.IsResourceExpired(apierrors.FromObject(event.Object)) {
		t.Fatalf("an expired watch delivered %v", event)
	}
	if event, open := <-maps.events; open {
		t.Fatalf("after the error came %v", event)
	}
}

// The API server answers these before it has read their bodies.
func TestAPIProxyEndsAnEarlyAnswer(t *testing.T) {
	t.Parallel()
	proxy := testbed.NewAPIProxy(t, testbed.Shared(t).Access)
	missing := dynamic.NewForConfigOrDie(proxy.Config).Resource(testbed.NewCRD("Missing").GVR())
	ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
	defer cancel()
	var clients sync.WaitGroup
	for range 8 {
		clients.Go(func() {
			for range 150 {
				if _, err := missing.Patch(ctx, "one", types.MergePatchType, []byte("{}"), metav1.PatchOptions{}); !apierrors.IsNotFound(err) {
					t.Errorf("got %v", err)
					return
				}
			}
		})
	}
	clients.Wait()
}
