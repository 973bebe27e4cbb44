package testbed_test

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func configMap(namespace, name string) *corev1.ConfigMap {
	return &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}}
}

func TestClusterRunsItsControllers(t *testing.T) {
	t.Parallel()
	c := testbed.Shared(t)
	namespace := c.Namespace(t)

	owner, child := configMap(namespace, "owner"), configMap(namespace, "child")
	c.Apply(t, owner)
	child.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "ConfigMap", Name: owner.Name, UID: owner.UID}}
	c.Apply(t, child)
	testbed.Must(t, c.Client.Delete(t.Context(), owner))
	c.WaitGone(t, child)

	testbed.Eventually(t, func() error {
		view := &rbacv1.ClusterRole{}
		if err := c.Client.Get(t.Context(), client.ObjectKey{Name: "view"}, view); err != nil || len(view.Rules) > 0 {
			return err
		}
		return errors.New("the view role has no aggregated rules")
	})

	doomed := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: namespace}}
	testbed.Must(t, c.Client.Delete(t.Context(), doomed))
	c.WaitGone(t, doomed)
}

func TestUserMayDoOnlyWhatWasGranted(t *testing.T) {
	t.Parallel()
	c := testbed.Shared(t)
	user := c.User(t)
	maps := kubernetes.NewForConfigOrDie(testbed.NewAPIProxy(t, user.Access).Config).CoreV1().ConfigMaps("default")

	if _, err := maps.List(t.Context(), metav1.ListOptions{}); !apierrors.IsForbidden(err) {
		t.Fatalf("before the grant: %v", err)
	}
	user.Grant(t, testbed.Rule("", "configmaps", "list"))
	_, err := maps.List(t.Context(), metav1.ListOptions{})
	testbed.Must(t, err)
}

func TestAPIProxyHoldsWatchesAndCanBeCut(t *testing.T) {
	t.Parallel()
	c := testbed.Shared(t)
	namespace := c.Namespace(t)
	proxy := testbed.NewAPIProxy(t, c.Access)
	maps := kubernetes.NewForConfigOrDie(proxy.Config).CoreV1().ConfigMaps(namespace)
	watch, err := maps.Watch(t.Context(), metav1.ListOptions{ResourceVersion: "0"})
	testbed.Must(t, err)
	defer watch.Stop()
	if open := proxy.OpenWatches("configmaps"); len(open) != 1 {
		t.Fatalf("open watches: %v", open)
	}

	release := proxy.HoldWatches("configmaps")
	c.Apply(t, configMap(namespace, "one"))
	select {
	case event := <-watch.ResultChan():
		t.Fatalf("a held watch delivered %v", event)
	case <-time.After(300 * time.Millisecond):
	}
	release()
	if event := <-watch.ResultChan(); event.Type != "ADDED" {
		t.Fatalf("after the release: %v", event)
	}

	proxy.Cut()
	if err := maps.Delete(t.Context(), "one", metav1.DeleteOptions{}); err == nil {
		t.Fatal("a request passed a cut proxy")
	}
	proxy.Restore(t)
	testbed.Must(t, maps.Delete(t.Context(), "one", metav1.DeleteOptions{}))
	if requests := proxy.Requests("configmaps/one"); len(requests) != 1 || requests[0].Method != http.MethodDelete {
		t.Fatalf("recorded requests: %v", requests)
	}
}

func TestClusterRestartsWithItsDataAndFlags(t *testing.T) {
	t.Parallel()
	c := testbed.NewCluster(t, devcluster.Options{APIServerFlags: []string{"--emulated-version=1.35"}})
	widgets := testbed.NewCRD("Widget")
	c.Install(t, widgets)
	widget := widgets.Object("default", "one", nil)
	c.Apply(t, widget)

	testbed.Must(t, c.Server.Restart(t.Context()))

	testbed.Must(t, c.Client.Get(t.Context(), client.ObjectKeyFromObject(widget), widget))
	version, err := kubernetes.NewForConfigOrDie(c.Config).ServerVersion()
	testbed.Must(t, err)
	if version.EmulationMinor != "35" || !strings.HasPrefix(version.GitVersion, "v1.") {
		t.Fatalf("version: %#v", version)
	}
}

func TestNATSKeepsStreamsUntilWiped(t *testing.T) {
	t.Parallel()
	bus := testbed.NewNATS(t)
	connect := func() jetstream.JetStream {
		js, err := jetstream.New(bus.Connect(t))
		testbed.Must(t, err)
		return js
	}
	_, err := connect().CreateStream(t.Context(), jetstream.StreamConfig{Name: "KEPT"})
	testbed.Must(t, err)

	bus.Restart(t)
	_, err = connect().Stream(t.Context(), "KEPT")
	testbed.Must(t, err)

	bus.Wipe(t)
	if _, err = connect().Stream(t.Context(), "KEPT"); !errors.Is(err, jetstream.ErrStreamNotFound) {
		t.Fatalf("after a wipe: %v", err)
	}
}

func TestRunCleansUpAfterAFailure(t *testing.T) {
	t.Parallel()
	var steps []string
	err := testbed.Run(t.Context(), func(t testbed.T) {
		t.Cleanup(func() { steps = append(steps, "outer") })
		t.Cleanup(func() { steps = append(steps, "inner") })
		testbed.EventuallyWithin(t, 0, func() error { return fmt.Errorf("still %d short", 2) })
		steps = append(steps, "after the failure")
	})
	if err == nil || !strings.Contains(err.Error(), "still 2 short") || !slices.Equal(steps, []string{"inner", "outer"}) {
		t.Fatalf("error %v, steps %v", err, steps)
	}
}
