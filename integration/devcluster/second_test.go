package devcluster_test

import (
	"errors"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/devcluster"
	"github.com/crdbus/crdbus/integration/testbed"
)

func TestALaggingServerWritesWhileItsCacheFallsBehind(t *testing.T) {
	cluster := testbed.NewCluster(t, devcluster.Options{})
	second, err := cluster.Server.StartSecond(t.Context())
	testbed.Must(t, err)
	t.Cleanup(second.Kill)
	config := rest.CopyConfig(cluster.Config)
	config.Host = second.URL
	configMaps := kubernetes.NewForConfigOrDie(config).CoreV1().ConfigMaps(metav1.NamespaceDefault)
	cached := func(name string) error {
		_, err := configMaps.Get(t.Context(), name, metav1.GetOptions{ResourceVersion: "0"})
		return err
	}

	catchUp := second.Lag()
	// The lag starts when a signal arrives, so the first objects may still get through.
	var name string
	testbed.Eventually(t, func() error {
		name = testbed.Unique("late")
		_, err := configMaps.Create(t.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
		testbed.Must(t, err)
		time.Sleep(time.Second) // This is the length of the lag.
		if !apierrors.IsNotFound(cached(name)) {
			return errors.New("the second server's cache keeps up")
		}
		return nil
	})
	testbed.Must(t, cluster.Client.Get(t.Context(), client.ObjectKey{Namespace: metav1.NamespaceDefault, Name: name}, &corev1.ConfigMap{}))

	catchUp()
	testbed.Eventually(t, func() error { return cached(name) })
}
