package crds_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/crdchange"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/examples/framework"
	"github.com/crdbus/crdbus/workers/tracked"
)

const frameworkExample = "../../workers/examples/framework"

func waitExists(t *testing.T, cluster *testbed.Cluster, crd testbed.CRD, namespace, name string) (uid types.UID) {
	t.Helper()
	testbed.Eventually(t, func() error {
		object, err := cluster.Objects(crd).Namespace(namespace).Get(t.Context(), name, metav1.GetOptions{})
		if err == nil {
			uid = object.GetUID()
		}
		return err
	})
	return uid
}

func waitReady(t *testing.T, cluster *testbed.Cluster, parent *unstructured.Unstructured, reason string, mentions ...string) {
	t.Helper()
	testbed.Eventually(t, func() error {
		if err := cluster.Client.Get(t.Context(), client.ObjectKeyFromObject(parent), parent); err != nil {
			return err
		}
		conditions, _, _ := unstructured.NestedSlice(parent.Object, "status", "conditions")
		if len(conditions) != 1 || conditions[0].(map[string]any)["reason"] != reason {
			return fmt.Errorf("want reason %s, got %v", reason, conditions)
		}
		message, _ := conditions[0].(map[string]any)["message"].(string)
		for _, text := range mentions {
			if !strings.Contains(message, text) {
				return fmt.Errorf("want %q in %q", text, message)
			}
		}
		return nil
	})
}

func TestFrameworkOwnsCRDsAndKeepsThoseInUse(t *testing.T) {
	t.Parallel()
	cluster := testbed.Shared(t)
	proxy := testbed.NewAPIProxy(t, cluster.Access)
	p := testbed.NewPipeline(t, cluster)
	p.Start(t)
	w := p.As(proxy.Access).NewWorker(t)
	testbed.Must(t, framework.Add(w))
	p.RunWorker(t, w)

	namespace := cluster.Namespace(t)
	sample, err := os.ReadFile(frameworkExample + "/sample.yaml")
	testbed.Must(t, err)
	testbed.CrdbusCLI(t, cluster.Access).With(string(sample)).Succeeds(t, "apply", "-n", namespace, "-f", "-", "-f", frameworkExample+"/crd.yaml")
	parent := testbed.NewCRDIn("examples.crdbus.dev", "Framework").Object(namespace, "training", nil)
	group := "training." + namespace + ".examples.crdbus.dev"
	models, datasets, jobs := testbed.NewCRDIn(group, "Model"), testbed.NewCRDIn(group, "Dataset"), testbed.NewCRDIn(group, "Job")

	t.Log("one child is the CRD of another")
	waitReady(t, cluster, parent, "KindsServed")
	waitExists(t, cluster, datasets, namespace, "default")
	first := waitExists(t, cluster, models, namespace, "default")

	t.Log("it falls quiet")
	testbed.Eventually(t, func() error {
		before := len(proxy.Requests("/apis"))
		time.Sleep(time.Second)
		if more := len(proxy.Requests("/apis")) - before; more > 0 {
			return fmt.Errorf("%d requests in the last second", more)
		}
		return nil
	})

	t.Log("a deleted CRD comes back")
	testbed.Must(t, cluster.Client.Delete(t.Context(), models.DeepCopy()))
	testbed.Eventually(t, func() error {
		if waitExists(t, cluster, models, namespace, "default") == first {
			return fmt.Errorf("the first object is still there")
		}
		return nil
	})

	t.Log("someone else's CRD is neither taken nor removed")
	cluster.Install(t, jobs)
	cluster.Patch(t, parent, `{"spec":{"kinds":["Model","Dataset","Job"]}}`)
	waitReady(t, cluster, parent, "SyncFailed", jobs.Name, "did not create it")

	t.Log("a kind that leaves the list goes")
	cluster.Patch(t, parent, `{"spec":{"kinds":["Model"]}}`)
	cluster.WaitGone(t, datasets.CustomResourceDefinition)

	t.Log("a CRD with a user's object, even a copy of a child, holds the parent, which says why")
	original, err := cluster.Objects(models).Namespace(namespace).Get(t.Context(), "default", metav1.GetOptions{})
	testbed.Must(t, err)
	theirs := models.Object(namespace, "theirs", nil)
	theirs.SetLabels(original.GetLabels())
	theirs.SetAnnotations(original.GetAnnotations())
	cluster.Apply(t, theirs)
	testbed.Must(t, cluster.Client.Delete(t.Context(), parent))
	waitReady(t, cluster, parent, "KindInUse", models.Name, theirs.GetNamespace()+"/theirs")
	cluster.WaitGone(t, models.Object(namespace, "default", nil))
	testbed.Must(t, cluster.Client.Delete(t.Context(), theirs))
	cluster.WaitGone(t, parent)
	cluster.WaitGone(t, models.CustomResourceDefinition)
	testbed.Must(t, cluster.Client.Get(t.Context(), client.ObjectKey{Name: jobs.Name}, &apiextensionsv1.CustomResourceDefinition{}))
}

func TestAuthorCanOptInToDeletingACRDInUse(t *testing.T) {
	t.Parallel()
	cluster := testbed.Shared(t)
	parents, child := testbed.NewCRD("Parent"), testbed.NewCRD("Child").ClusterScoped()
	cluster.Install(t, parents)
	p := testbed.NewPipeline(t, cluster)
	p.Start(t)
	w := p.NewWorker(t)
	children := tracked.Children{Worker: w, Name: "example.com/children", DeleteCRDsInUse: true}
	testbed.Must(t, w.Controller("parents").For(parents.Empty()).
		Complete(reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
			parent := parents.Empty()
			if err := w.Client().Get(ctx, request.NamespacedName, parent); err != nil {
				return reconcile.Result{}, client.IgnoreNotFound(err)
			}
			_, err := children.Sync(ctx, parent, child.Object("", "ours", nil), child.CustomResourceDefinition)
			return reconcile.Result{}, err
		})))
	p.RunWorker(t, w)

	parent := parents.Object(cluster.Namespace(t), "one", nil)
	cluster.Apply(t, parent)
	waitExists(t, cluster, child, "", "ours")
	cluster.Apply(t, child.Object("", "theirs", nil))
	testbed.Must(t, cluster.Client.Delete(t.Context(), parent))
	cluster.WaitGone(t, parent)
	cluster.WaitGone(t, child.DeepCopy())
}

func TestAChildCRDDoesNotLoseOthersFields(t *testing.T) {
	child := newWidgets(t)
	cluster := child.cluster
	parents := testbed.NewCRD("Parent")
	cluster.Install(t, parents)
	releases := map[string]*apiextensionsv1.CustomResourceDefinition{
		"old": child.parse(child.release(sizeAndColour, "v1"))[0],
		"new": child.parse(child.release(size, "v1"))[0],
	}
	specs := map[string]map[string]any{"old": {"colour": "red"}, "new": {"size": int64(1)}}
	var refusal atomic.Pointer[string]
	p := testbed.NewPipeline(t, cluster)
	p.Start(t)
	w := p.NewWorker(t)
	children := tracked.Children{Worker: w, Name: "example.com/children"}
	testbed.Must(t, w.Controller("parents").For(parents.Empty()).
		Complete(reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
			parent := parents.Empty()
			if err := w.Client().Get(ctx, request.NamespacedName, parent); err != nil {
				return reconcile.Result{}, client.IgnoreNotFound(err)
			}
			release, _, _ := unstructured.NestedString(parent.Object, "spec", "release")
			_, err := children.Sync(ctx, parent, releases[release], child.Object(metav1.NamespaceDefault, "ours", specs[release]))
			if _, refused := errors.AsType[*crdchange.LossError](err); refused {
				refusal.Store(new(err.Error()))
			}
			return reconcile.Result{}, err
		})))
	p.RunWorker(t, w)

	parent := parents.Object(cluster.Namespace(t), "one", map[string]any{"release": "old"})
	cluster.Apply(t, parent)
	waitExists(t, cluster, child.CRD, metav1.NamespaceDefault, "ours")
	child.store("theirs", "{colour: blue}")
	cluster.Patch(t, parent, `{"spec":{"release":"new"}}`)
	testbed.Eventually(t, func() error {
		if refusal.Load() == nil {
			return errors.New("nothing was refused")
		}
		return nil
	})
	testbed.Mentions(t, *refusal.Load(), "v1 .spec.colour would be dropped in default/theirs")

	t.Log("the parent's own object is no obstacle")
	testbed.Must(t, child.objects("v1").Delete(t.Context(), "theirs", metav1.DeleteOptions{}))
	testbed.Eventually(t, func() error {
		crd, err := child.installed()
		if err == nil && crd.Generation == 1 {
			return errors.New("the CRD is unchanged")
		}
		return err
	})
}

func TestTwoApplicationsStartWhenAThirdPartyInstallsTheirCRD(t *testing.T) {
	shared := newWidgets(t)
	cluster := shared.cluster
	p := testbed.NewPipeline(t, cluster)
	p.Start(t)
	applications := []string{"billing", "search"}
	for _, name := range applications {
		w := p.NewWorker(t, func(o *workers.Options) { o.Instance = name })
		testbed.Must(t, w.Controller("widgets").For(shared.Empty()).
			Complete(reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
				seen := client.RawPatch(types.MergePatchType, fmt.Appendf(nil, `{"metadata":{"labels":{%q:"seen"}}}`, name))
				return reconcile.Result{}, w.Client().Patch(ctx, shared.Object(request.Namespace, request.Name, nil), seen)
			})))
		role := p.RunWorker(t, w)
		p.WaitController(t, name+"/widgets", func(c protocol.ControllerStatus) bool { return c.Workers == 1 && c.Kinds[0].State == protocol.Absent })
		testbed.Eventually(t, func() error { return role.Ready(t.Context()) })
	}

	_, err := shared.install("platform", shared.release(size, "v1"))
	testbed.Must(t, err)
	widget := shared.Object(cluster.Namespace(t), "one", nil)
	cluster.Apply(t, widget)
	testbed.Eventually(t, func() error {
		if err := cluster.Client.Get(t.Context(), client.ObjectKeyFromObject(widget), widget); err != nil {
			return err
		}
		if len(widget.GetLabels()) != len(applications) {
			return fmt.Errorf("seen only by %v", widget.GetLabels())
		}
		return nil
	})
}
