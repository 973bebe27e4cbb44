package observe_test

import (
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/streaming/pkg/httpstream"
	"k8s.io/streaming/pkg/httpstream/spdy"

	"github.com/crdbus/crdbus/integration/testbed"
)

// closedBus starts the chart's NATS node, and returns its address and the files of each role.
func closedBus(t *testing.T) (address string, files func(role string) map[string][]byte) {
	t.Helper()
	address, certDir := testbed.FreeAddress(t), t.TempDir()
	node := testbed.Spawn(t, testbed.Command(testbed.Crdbus(t), nil, "nats", "--listen", address, "--store-dir", t.TempDir(), "--cert-dir", certDir))
	testbed.Must(t, node.WaitForLog(t.Context(), "serving NATS"))
	return address, func(role string) map[string][]byte {
		files := map[string][]byte{}
		for name, source := range map[string]string{"ca.crt": "ca.crt", "tls.crt": role + ".crt", "tls.key": role + ".key"} {
			content, err := os.ReadFile(filepath.Join(certDir, source))
			testbed.Must(t, err)
			files[name] = content
		}
		return files
	}
}

// kubelet answers a pod's port-forward with connections to target, since the dev cluster has no nodes.
func kubelet(pod, target string) testbed.Interceptor {
	forward := func(stream httpstream.Stream, replied <-chan struct{}) error {
		go func() {
			<-replied
			if stream.Headers().Get(corev1.StreamType) != corev1.StreamTypeData {
				return
			}
			defer stream.Close()
			if conn, err := net.Dial("tcp", target); err == nil { //nolint:noctx // ends with the stream
				defer conn.Close()
				go func() { _, _ = io.Copy(stream, conn) }()
				_, _ = io.Copy(conn, stream)
			}
		}()
		return nil
	}
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if r.Method != http.MethodPost || !strings.HasSuffix(r.URL.Path, "/pods/"+pod+"/portforward") {
			next.ServeHTTP(w, r)
		} else if _, err := httpstream.Handshake(r, w, []string{portforward.PortForwardProtocolV1Name}); err == nil {
			if conn := spdy.NewResponseUpgrader().UpgradeResponse(w, r, forward); conn != nil {
				<-conn.CloseChan()
			}
		}
	}
}

func TestWhyAndEventsFindTheChartsBusWithOnlyAKubeconfig(t *testing.T) {
	t.Parallel()
	cluster := installed(t)
	namespace := cluster.Namespace(t)
	address, files := closedBus(t)
	for _, role := range []string{"watcher", "dispatcher"} {
		dir := t.TempDir()
		for name, content := range files(role) {
			testbed.Must(t, os.WriteFile(filepath.Join(dir, name), content, 0o600))
		}
		env := append(kubeconfigOnly(cluster.Access, namespace), "NATS_CA="+dir+"/ca.crt", "NATS_CERT="+dir+"/tls.crt", "NATS_KEY="+dir+"/tls.key")
		testbed.Spawn(t, testbed.Command(testbed.Crdbus(t), env, role, "--nats-url", "tls://"+address))
	}

	labels := map[string]string{"app.kubernetes.io/component": "nats"}
	named := func(name string) metav1.ObjectMeta {
		return metav1.ObjectMeta{Namespace: namespace, Name: name, Labels: labels}
	}
	pod := &corev1.Pod{ObjectMeta: named("crdbus-nats-0"), Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "nats", Image: "nats"}}}}
	testbed.Eventually(t, func() error { return cluster.Client.Create(t.Context(), pod) })
	cluster.Apply(t,
		&corev1.Service{ObjectMeta: named("crdbus-nats"), Spec: corev1.ServiceSpec{Selector: labels, Ports: []corev1.ServicePort{{Port: 4222}}}},
		&corev1.Secret{ObjectMeta: named("crdbus-bus-reader"), Data: files("reader")})
	proxy := testbed.NewAPIProxy(t, cluster.Access)
	env, why := kubeconfigOnly(proxy.Access, namespace), []string{"why", "ns/default"}
	mustFail(t, env, why, "has no ready pod", "--nats-url")

	pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}
	testbed.Must(t, cluster.Client.Status().Update(t.Context(), pod))
	mustFail(t, env, why, "port-forward", "--nats-url")
	proxy.Intercept(kubelet(pod.Name, address))
	mustPrint(t, env, why, "no controller reconciles it")

	testbed.AwaitStatus(t, cluster.Access, namespace, func(report testbed.StatusReport) bool { return report.Buses[0].State == "Up" })
	widgets := testbed.NewCRD("Widget")
	events := testbed.Spawn(t, testbed.Command(testbed.Crdbus(t), env, "events", widgets.Name, "--since", "1h"))
	cluster.Install(t, widgets)
	testbed.Eventually(t, func() error { return contains(events.Log(), "Established") })
	proxy.Cut()
	if err := events.Wait(t.Context()); err == nil || !strings.Contains(events.Log(), "the port-forward to the bus ended") {
		t.Errorf("without its port-forward, events ends with %v:\n%s", err, events.Log())
	}
}
