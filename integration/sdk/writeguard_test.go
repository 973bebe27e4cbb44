package sdk

import (
	"context"
	"errors"
	"net/http"
	"path"
	"slices"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/workers"
)

// inReconcile runs a worker whose one controller reads some kinds, and calls f in its first reconcile.
func (r *rig) inReconcile(w *workers.Worker, reads []client.Object, f func(context.Context) error) error {
	r.t.Helper()
	var once sync.Once
	outcome := make(chan error, 1)
	r.must(w.Controller("widgets").For(r.widgets.Empty()).Reads(reads...).Lease(steadyLease).
		Complete(act(func(ctx context.Context, _ client.ObjectKey) error {
			once.Do(func() { outcome <- f(ctx) })
			return nil
		})))
	r.run(w, "widgets")
	r.put(r.widgets, "one")
	r.eventually(func() error { return same(1, len(outcome)) })
	return <-outcome
}

func TestWritesAreSeenByTheNextReadUnderAnyPathPrefix(t *testing.T) {
	t.Parallel()
	for name, prefix := range map[string]string{
		"api":  "/api/endpoints/1/kubernetes",
		"apis": "/apis/gateway.example.com/v1/clusters/a/proxy/",
	} {
		t.Run(name, func(t *testing.T) {
			r := newIdleRig(t)
			r.cluster.Install(t, r.widgets, r.gadgets)
			proxy := testbed.NewAPIProxy(t, r.cluster.Access)
			proxy.Intercept(func(w http.ResponseWriter, request *http.Request, next http.Handler) {
				http.StripPrefix(path.Clean(prefix), next).ServeHTTP(w, request)
			})
			config := rest.CopyConfig(proxy.Config)
			config.Host += prefix
			prefixed := r.As(testbed.NewAccess(t, config))
			prefixed.Start(t)

			w := prefixed.NewWorker(t)
			c, objects := w.Client(), []client.Object{r.gadgets.Object(r.namespace, "made", nil), &corev1.LimitRange{ObjectMeta: r.meta("made")}}
			r.must(r.inReconcile(w, objects, func(ctx context.Context) (err error) {
				proxy.DelayWatches("", 100*time.Millisecond)
				for _, object := range objects {
					err = errors.Join(err, c.Create(ctx, object), c.Get(ctx, r.key("made"), object),
						c.Delete(ctx, object), same(true, apierrors.IsNotFound(c.Get(ctx, r.key("made"), object))))
				}
				return err
			}))
		})
	}
}

func TestDryRunsCountAsNoWrite(t *testing.T) {
	r := newIdleRig(t)
	r.cluster.Install(t, r.widgets, r.gadgets)
	watcherProxy := r.behindProxy()
	r.StartDispatcher(t)
	gadget, settings := r.put(r.gadgets, "kept"), &corev1.ConfigMap{ObjectMeta: r.meta("kept")}
	pod := &corev1.Pod{ObjectMeta: r.meta("kept"), Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "c", Image: "none"}}}}
	r.must(errors.Join(r.cluster.Client.Create(t.Context(), settings), r.cluster.Client.Create(t.Context(), pod)))

	proxy := testbed.NewAPIProxy(t, r.cluster.Access)
	w := r.As(proxy.Access).NewWorker(t)
	c, dryRun := w.Client(), []string{metav1.DryRunAll}
	dryRunsThenReads := func(ctx context.Context) (err error) {
		err = c.SubResource("eviction").Create(ctx, pod, &policyv1.Eviction{DeleteOptions: &metav1.DeleteOptions{DryRun: dryRun}})
		for _, object := range []client.Object{gadget, settings, pod} {
			err = errors.Join(err, c.Delete(ctx, object, client.DryRunAll), c.Update(ctx, object, client.DryRunAll),
				c.DeleteAllOf(ctx, object, client.InNamespace(r.namespace), client.DryRunAll), c.Get(ctx, r.key("kept"), object))
		}
		// A write that the watcher never sees would send these reads to the API server.
		gets := slices.DeleteFunc(proxy.Requests("/kept"), func(request testbed.Request) bool { return request.Method != http.MethodGet })
		return errors.Join(err, same(nil, gets))
	}
	r.must(r.inReconcile(w, []client.Object{gadget, settings, pod}, dryRunsThenReads))
	r.must(dryRunsThenReads(t.Context()))

	// The API server ignores the query of a deletion that has a body, so this one is real.
	watcherProxy.DelayWatches("/configmaps", 100*time.Millisecond)
	core := kubernetes.NewForConfigOrDie(w.Config()).CoreV1().RESTClient()
	r.must(core.Delete().Namespace(r.namespace).Resource("configmaps").Name("kept").Param("dryRun", "All").Body(&metav1.DeleteOptions{}).Do(t.Context()).Error())
	r.must(same(true, apierrors.IsNotFound(c.Get(t.Context(), r.key("kept"), settings))))
}
