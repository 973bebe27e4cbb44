package observe_test

import (
	"context"
	"errors"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/standalone"
)

func newOperator(t *testing.T, cluster *testbed.Cluster, namespace, name string) *standalone.Operator {
	t.Helper()
	operator, err := standalone.New(standalone.Options{
		Name: name, Namespace: namespace,
		Worker: workers.Options{Config: cluster.Config, Logger: new(testbed.Log).Logger(), DrainTimeout: testbed.Patience},
	})
	testbed.Must(t, err)
	return operator
}

// startOperator runs a replica that passes on each key that it reconciles.
func startOperator(t *testing.T, cluster *testbed.Cluster, namespace, name string, kind testbed.CRD) (*testbed.Role, chan reconcile.Request) {
	t.Helper()
	operator, keys := newOperator(t, cluster, namespace, name), make(chan reconcile.Request, 100)
	testbed.Must(t, operator.Controller("widgets").For(kind.Empty()).Complete(
		reconcile.Func(func(_ context.Context, request reconcile.Request) (reconcile.Result, error) {
			keys <- request
			return reconcile.Result{}, nil
		})))
	role := testbed.StartRole(t, operator)
	testbed.Eventually(t, func() error { return role.Ready(t.Context()) })
	return role, keys
}

func TestStandaloneReplicasFailOverAndOperatorsDoNotBlockEachOther(t *testing.T) {
	t.Parallel()
	cluster := installed(t)
	namespace, widgets := cluster.Namespace(t), testbed.NewCRD("Widget")
	leader, leaderKeys := startOperator(t, cluster, namespace, "one", widgets)
	_, standbyKeys := startOperator(t, cluster, namespace, "one", widgets)
	_, otherKeys := startOperator(t, cluster, namespace, "other", widgets)

	cluster.Install(t, widgets)
	cluster.Apply(t, widgets.Object(namespace, "a", nil))
	receive(t, leaderKeys)
	receive(t, otherKeys)
	testbed.AwaitStatus(t, cluster.Access, namespace, func(report testbed.StatusReport) bool {
		all := report.Controllers
		return len(report.Buses) == 2 && len(all) == 2 && all[0].State == "Running" && all[1].State == "Running" && all[0].Lease != all[1].Lease
	})
	if len(standbyKeys) > 0 {
		t.Error("the standby reconciled")
	}
	mustFail(t, kubeconfigOnly(cluster.Access, namespace), []string{"forget", "widgets"}, "--lease", namespace+"/one or "+namespace+"/other")

	leader.Stop()
	receive(t, standbyKeys)
}

func TestAStandaloneWorkerCanStillWriteWhileItDrains(t *testing.T) {
	t.Parallel()
	cluster := installed(t)
	namespace, widgets := cluster.Namespace(t), testbed.NewCRD("Widget")
	cluster.Install(t, widgets)
	cluster.Apply(t, widgets.Object(namespace, "a", nil))

	operator, started := newOperator(t, cluster, namespace, "draining"), make(chan struct{}, 1)
	record := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "last-words"}}
	running, stop := context.WithCancel(t.Context())
	defer stop()
	testbed.Must(t, operator.Controller("slow").For(widgets.Empty()).Complete(
		reconcile.Func(func(ctx context.Context, _ reconcile.Request) (reconcile.Result, error) {
			started <- struct{}{}
			<-running.Done()
			time.Sleep(3 * time.Second) // longer than a key's lease lasts with no dispatcher
			return reconcile.Result{}, operator.Client().Create(ctx, record.DeepCopy())
		})))
	ended := make(chan error, 1)
	go func() { ended <- operator.Run(running) }()
	receive(t, started)
	stop()
	testbed.Must(t, errors.Join(receive(t, ended), cluster.Client.Get(t.Context(), client.ObjectKeyFromObject(record), record)))
}
