package observe_test

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/streaming/pkg/httpstream"
	"k8s.io/streaming/pkg/httpstream/spdy"

	"github.com/crdbus/crdbus/dispatcher"
	"github.com/crdbus/crdbus/integration/testbed"
)

// loopbackIdentity is one self-signed certificate that serves as authority, server and client.
func loopbackIdentity(t *testing.T) (secretData map[string][]byte, config *tls.Config) {
	t.Helper()
	public, private, err := ed25519.GenerateKey(rand.Reader)
	testbed.Must(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	testbed.Must(t, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	testbed.Must(t, err)
	certificate, pool := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), x509.NewCertPool()
	pool.AppendCertsFromPEM(certificate)
	return map[string][]byte{"ca.crt": certificate, "tls.crt": certificate, "tls.key": pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})},
		&tls.Config{
			Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}},
			RootCAs:      pool, ClientCAs: pool, ClientAuth: tls.RequireAndVerifyClientCert, MinVersion: tls.VersionTLS12,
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

func TestWhyFindsTheChartsBusWithOnlyAKubeconfig(t *testing.T) {
	t.Parallel()
	cluster := installed(t)
	secretData, identity := loopbackIdentity(t)
	bus := testbed.NewNATS(t, func(o *server.Options) { o.TLSConfig, o.TLSVerify, o.TLSTimeout = identity, true, 30 })
	namespace := cluster.Namespace(t)
	d, err := dispatcher.New(dispatcher.Options{
		Config: cluster.Config, Namespace: namespace, NATSURL: bus.URL, NATSOptions: []nats.Option{nats.Secure(identity.Clone())},
		Logger: new(testbed.Log).Logger(),
	})
	testbed.Must(t, err)
	testbed.StartRole(t, d)

	labels := map[string]string{"app.kubernetes.io/component": "nats"}
	named := func(name string) metav1.ObjectMeta {
		return metav1.ObjectMeta{Namespace: namespace, Name: name, Labels: labels}
	}
	pod := &corev1.Pod{ObjectMeta: named("crdbus-nats-0"), Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "nats", Image: "nats"}}}}
	testbed.Eventually(t, func() error { return cluster.Client.Create(t.Context(), pod) })
	cluster.Apply(t,
		&corev1.Service{ObjectMeta: named("crdbus-nats"), Spec: corev1.ServiceSpec{Selector: labels, Ports: []corev1.ServicePort{{Port: 4222}}}},
		&corev1.Secret{ObjectMeta: named("crdbus-bus-reader"), Data: secretData})
	proxy := testbed.NewAPIProxy(t, cluster.Access)
	env, why := kubeconfigOnly(proxy.Access, namespace), []string{"why", "ns/default"}
	mustFail(t, env, why, "has no ready pod", "--nats-url")

	pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}
	testbed.Must(t, cluster.Client.Status().Update(t.Context(), pod))
	mustFail(t, env, why, "port-forward", "--nats-url")
	proxy.Intercept(kubelet(pod.Name, bus.Address))
	mustPrint(t, env, why, "no controller reconciles it")
}
