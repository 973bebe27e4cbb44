package pipeline_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/process"
	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
)

var roleCommands = []string{"watcher", "dispatcher", "worker"}

func TestBadSettingsEndEveryRoleWithTheRemedy(t *testing.T) {
	f := newFixture(t)
	wrongToken := rest.CopyConfig(f.Config)
	wrongToken.BearerToken = "wrong"
	wrongAuthority := rest.CopyConfig(f.Config)
	wrongAuthority.CAData = testbed.NewAPIProxy(t, f.Access).Config.CAData
	noJetStream := testbed.NewNATS(t, func(o *server.Options) { o.JetStream = false })

	for name, c := range map[string]struct {
		pipeline *testbed.Pipeline
		remedy   string
		roles    []string
	}{
		"missing kubeconfig": {f.As(testbed.Access{Kubeconfig: filepath.Join(t.TempDir(), "missing")}), "point --kubeconfig or KUBECONFIG at", roleCommands},
		"wrong token":        {f.As(testbed.NewAccess(t, wrongToken)), "log in again", roleCommands},
		"wrong authority":    {f.As(testbed.NewAccess(t, wrongAuthority)), "certificate-authority", roleCommands},
		// A worker stores nothing, and cannot tell such a server from a leaf node.
		"no JetStream": {testbed.NewPipelineOn(t, f.cluster, noJetStream), "--jetstream", []string{"watcher", "dispatcher"}},
	} {
		for _, role := range c.roles {
			t.Run(name+"/"+role, func(t *testing.T) {
				child := c.pipeline.Spawn(t, testbed.Crdbus(t), role)
				ctx, cancel := context.WithTimeout(t.Context(), testbed.Patience)
				defer cancel()
				if err := child.Wait(ctx); err == nil || !child.Exited() {
					t.Errorf("it did not fail: %v", err)
				}
				wantMention(t, child.Log(), c.remedy)
			})
		}
	}
}

func TestTypeMissingFromTheSchemeIsRefusedWithTheRemedy(t *testing.T) {
	f := newFixture(t)
	w := f.NewWorker(t)
	f.RunWorker(t, w)
	err := w.Controller("widgets").For(&sizedWidget{}).Complete(&recorder{})
	if err == nil {
		t.Fatal("the controller was accepted")
	}
	wantMention(t, err.Error(), "sizedWidget", "AddToScheme")
}

func TestRolesRetryQuietlyAndAreNotReadyWhileAServerIsAway(t *testing.T) {
	f := newFixture(t)
	api := f.throughProxy()
	api.Cut()
	f.NATS.Stop()
	children := map[string]*process.Process{}
	for _, role := range roleCommands {
		address := testbed.FreeAddress(t)
		children[address] = f.Spawn(t, testbed.Crdbus(t), role, "--http-listen", address)
	}
	allAnswer := func(path string, want int) func() error {
		return func() error {
			for address := range children {
				response, err := http.Get("http://" + address + path)
				if err != nil {
					return err
				}
				if _ = response.Body.Close(); response.StatusCode != want {
					return fmt.Errorf("%s%s answers %s", address, path, response.Status)
				}
			}
			return nil
		}
	}
	lines := func(child *process.Process) int { return strings.Count(child.Log(), "\n") }
	awayQuietly := func() {
		t.Helper()
		testbed.Eventually(t, allAnswer("/healthz", http.StatusOK))
		testbed.Eventually(t, allAnswer("/readyz", http.StatusServiceUnavailable))
		before := map[*process.Process]int{}
		for _, child := range children {
			before[child] = lines(child)
		}
		testbed.Consistently(t, 2*quietPeriod, allAnswer("/readyz", http.StatusServiceUnavailable))
		for _, child := range children {
			if added := lines(child) - before[child]; added > 15 {
				t.Errorf("a role logged %d lines in %s", added, 2*quietPeriod)
			}
		}
	}

	awayQuietly()
	f.NATS.Start(t)
	awayQuietly()
	api.Restore(t)
	testbed.Eventually(t, allAnswer("/readyz", http.StatusOK))
	f.NATS.Stop()
	awayQuietly()
	f.NATS.Start(t)
	testbed.Eventually(t, allAnswer("/readyz", http.StatusOK))
	for _, child := range children {
		testbed.Must(t, child.Terminate(t.Context()))
	}
}

// A Role's name may be anything that fits in a URL's path.
func TestAnyLegalNameIsReconciledAndHeldApart(t *testing.T) {
	f := newFixture(t)
	names := []string{
		"a.b", "a_b", "a..b", "a.", ".a", "system:a:b", "*", "a.*", ">", "a.>", "with space", "tab\tand\nnewline", `"quoted\`, "?a=b#c",
		"üñí-名前", strings.Repeat("x", 253), strings.Repeat(":", 253), strings.Repeat(":", 252) + "*",
	}
	roles := map[string]*rbacv1.Role{}
	for _, name := range names {
		roles[name] = &rbacv1.Role{ObjectMeta: metav1.ObjectMeta{Namespace: f.namespace, Name: name}}
		testbed.Must(t, f.cluster.Client.Create(t.Context(), roles[name]))
	}
	f.Start(t)
	w := f.NewWorker(t, func(o *workers.Options) { o.Namespaces, o.Instance = []string{f.namespace}, "a.b *" })
	kind := &unstructured.Unstructured{}
	kind.SetGroupVersionKind(rbacv1.SchemeGroupVersion.WithKind("Role"))
	r := &recorder{t: t, worker: w, controller: controller{
		kind: kind,
		step: func(ctx context.Context, c client.Client, role *unstructured.Unstructured) (reconcile.Result, error) {
			role.SetLabels(map[string]string{"seen": "yes"})
			return reconcile.Result{RequeueAfter: time.Hour}, c.Update(ctx, role)
		},
	}}
	testbed.Must(t, w.Controller("roles.>").For(kind).Complete(r))
	f.RunWorker(t, w)
	waitHeld := func(want []string) {
		t.Helper()
		testbed.Eventually(t, func() error {
			stored, err := f.Bus.LoadHeld(t.Context())
			var held []string
			for _, record := range stored.Keys {
				held = append(held, record.Key.Name)
			}
			if slices.Sort(held); !slices.Equal(held, slices.Sorted(slices.Values(want))) {
				return errors.Join(err, fmt.Errorf("the held keys are %q", held))
			}
			return nil
		})
	}
	r.waitNames(names...)
	waitHeld(names)

	// As a subject, each of these would match its siblings.
	wildcards := []string{"*", "a.*", ">", "a.>"}
	for _, name := range wildcards {
		testbed.Must(t, f.cluster.Client.Delete(t.Context(), roles[name]))
		r.waitGone(name)
	}
	waitHeld(slices.DeleteFunc(names, func(name string) bool { return slices.Contains(wildcards, name) }))
}

func TestLargestObjectsCrossAStockNATSServer(t *testing.T) {
	const size = 1_500_000
	f := newFixture(t)
	f.cluster.Install(t, f.widgets)
	f.Start(t)
	proxy := f.throughProxy()
	dataOf := func(object client.Object) string {
		data, _, _ := unstructured.NestedString(object.(*unstructured.Unstructured).Object, "spec", "data")
		return data
	}
	r := f.run(controller{
		declare: func(b *workers.Builder) {
			b.Lease(10*time.Second).Watches(f.widgets.Empty(), handler.EnqueueRequestsFromMapFunc(func(_ context.Context, object client.Object) []reconcile.Request {
				data := dataOf(object)
				return []reconcile.Request{{NamespacedName: client.ObjectKey{Namespace: f.namespace, Name: fmt.Sprint("mapped-", data[:1], len(data))}}}
			}))
		},
	})
	f.waitKind("widgets", "widgets", protocol.Established, "")

	for _, change := range []struct{ name, letter string }{{"one", "a"}, {"one", "b"}, {"two", "c"}} {
		data := strings.Repeat(change.letter, size)
		widget := f.widgets.Object(f.namespace, change.name, map[string]any{"data": data})
		f.cluster.Apply(t, widget)
		if got := dataOf(r.waitSaw(widget).object); got != data {
			t.Errorf("the reconcile read %d bytes that are not the object's", len(got))
		}
		r.waitGone(fmt.Sprint("mapped-", change.letter, size))
	}

	list := f.widgets.EmptyList()
	testbed.Must(t, r.worker.Client().List(t.Context(), list))
	if len(list.Items) != 2 || len(dataOf(&list.Items[0]))+len(dataOf(&list.Items[1])) != 2*size {
		t.Errorf("a List gave %d objects, or cut them short", len(list.Items))
	}
	if requests := proxy.Requests("/widgets"); len(requests) > 0 {
		t.Errorf("the worker read past the bus: %+v", requests)
	}
}
