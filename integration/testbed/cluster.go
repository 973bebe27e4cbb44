package testbed

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/dynamic"
	clientgoscheme "k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/client"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/crdbus/crdbus/integration/devcluster"
)

const clusterStartLimit = 3 * time.Minute

// Scheme is the scheme of Cluster.Client. Add further Go types before any test runs.
var Scheme = NewScheme()

// NewScheme returns a scheme with the built-in kinds and CustomResourceDefinition.
func NewScheme() *runtime.Scheme {
	scheme := runtime.NewScheme()
	utilruntime.Must(clientgoscheme.AddToScheme(scheme))
	utilruntime.Must(apiextensionsv1.AddToScheme(scheme))
	return scheme
}

// Cluster is a running control plane, with an administrator's access to it.
type Cluster struct {
	Access
	// Client is uncached. It remembers a kind's scope: use Objects for a kind that changes scope.
	Client  client.WithWatch
	Dynamic dynamic.Interface
	// Server can be killed, paused and restarted, unless the cluster is the shared one.
	Server *devcluster.Cluster
}

var shared struct {
	once    sync.Once
	cluster *Cluster
	err     error
}

// Main is the TestMain of a package that uses Shared.
func Main(m interface{ Run() int }) {
	code := m.Run()
	if shared.cluster != nil {
		if err := shared.cluster.Server.Close(); err != nil {
			fmt.Fprintln(os.Stderr, "remove the shared cluster:", err)
			code = 1
		}
	}
	os.Exit(code)
}

// Shared returns the package's cluster, which starts at its first use.
func Shared(t T) *Cluster {
	t.Helper()
	shared.once.Do(func() { shared.cluster, shared.err = startCluster(context.Background(), devcluster.Options{}) })
	Must(t, shared.err)
	return shared.cluster
}

// NewCluster starts a cluster for t alone.
func NewCluster(t T, options devcluster.Options) *Cluster {
	t.Helper()
	c, err := startCluster(t.Context(), options)
	Must(t, err)
	t.Cleanup(func() { Must(t, c.Server.Close()) })
	return c
}

// Left unset, controller-runtime prints a stack trace after 30 s. Only the first call counts.
var setLogger = sync.OnceFunc(func() { ctrllog.SetLogger(logr.Discard()) })

func startCluster(ctx context.Context, options devcluster.Options) (*Cluster, error) {
	setLogger()

	if _, err := devcluster.Binary(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, clusterStartLimit)
	defer cancel()
	server, err := devcluster.Start(ctx, options)
	if err != nil {
		return nil, err
	}
	c := &Cluster{Server: server, Access: Access{Kubeconfig: server.Kubeconfig}}
	if err := c.connect(); err != nil {
		_ = server.Close() // the first error says more
		return nil, err
	}
	return c, nil
}

func (c *Cluster) connect() (err error) {
	if c.Config, err = clientcmd.BuildConfigFromFlags("", c.Kubeconfig); err != nil {
		return err
	}
	c.Config.QPS = -1
	if c.Dynamic, err = dynamic.NewForConfig(c.Config); err != nil {
		return err
	}
	c.Client, err = client.NewWithWatch(c.Config, client.Options{Scheme: Scheme})
	return err
}

// Namespace creates a namespace with a unique name. It is not removed, because emptying a namespace
// costs a request for each kind in the cluster.
func (c *Cluster) Namespace(t T) string {
	t.Helper()
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: Unique("test")}}
	Must(t, c.Client.Create(t.Context(), namespace))
	return namespace.Name
}

// Apply creates or updates objects by server-side apply, and fills them in from the response.
// Unlike Create, it does not stall for two seconds on a kind that has just been established.
func (c *Cluster) Apply(t T, objects ...client.Object) {
	t.Helper()
	for _, object := range objects {
		kind, err := c.Client.GroupVersionKindFor(object)
		Must(t, err)
		object.GetObjectKind().SetGroupVersionKind(kind)
		object.SetManagedFields(nil)
		object.SetResourceVersion("")
		body, err := json.Marshal(object)
		Must(t, err)
		Must(t, c.Client.Patch(t.Context(), object, client.RawPatch(types.ApplyPatchType, body),
			client.FieldOwner("testbed"), client.ForceOwnership))
	}
}

// Patch applies a JSON merge patch to object.
func (c *Cluster) Patch(t T, object client.Object, patch string) {
	t.Helper()
	Must(t, c.Client.Patch(t.Context(), object, client.RawPatch(types.MergePatchType, []byte(patch))))
}

// WaitGone waits until object no longer exists.
func (c *Cluster) WaitGone(t T, object client.Object) {
	t.Helper()
	Eventually(t, func() error {
		current := object.DeepCopyObject().(client.Object)
		switch err := c.Client.Get(t.Context(), client.ObjectKeyFromObject(object), current); {
		case apierrors.IsNotFound(err):
			return nil
		case err != nil:
			return err
		}
		return fmt.Errorf("%s still exists, with finalizers %v", object.GetName(), current.GetFinalizers())
	})
}
