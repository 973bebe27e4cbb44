package inspect

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"

	"github.com/nats-io/nats.go"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/portforward"
	"k8s.io/client-go/transport/spdy"
	"k8s.io/streaming/pkg/httpstream"
)

// What the Helm chart creates for readers of its bus.
const (
	busService   = "crdbus-nats"
	readerSecret = "crdbus-bus-reader" // a name
	loopback     = "127.0.0.1"
)

var errForwardEnded = errors.New("the port-forward to the bus ended")

// forwardToBus forwards a loopback port to the chart's bus until ctx ends, and calls lost if it ends sooner.
func (c *Cluster) forwardToBus(ctx context.Context, namespace string, lost func(error)) (string, []nats.Option, error) {
	core, err := coreclient.NewForConfig(c.config)
	if err != nil {
		return "", nil, err
	}
	finding, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	pod, err := readyBusPod(finding, core, namespace)
	if err != nil {
		return "", nil, fmt.Errorf("in namespace %s: %w", namespace, err)
	}
	identity, err := readerIdentity(finding, core.Secrets(namespace))
	if err != nil {
		return "", nil, fmt.Errorf("in namespace %s: %w", namespace, err)
	}
	dialer, err := c.dialer(core.RESTClient().Post().Namespace(namespace).Resource("pods").Name(pod).SubResource("portforward").URL())
	if err != nil {
		return "", nil, err
	}
	ready := make(chan struct{})
	forwarder, err := portforward.NewOnAddressesForStreamingWithContext(ctx, dialer,
		[]string{loopback}, []string{fmt.Sprintf("0:%d", nats.DefaultPort)}, ready, io.Discard, io.Discard)
	if err != nil {
		return "", nil, err
	}
	go func() { lost(errors.Join(errForwardEnded, forwarder.ForwardPorts())) }()
	select {
	case <-ready:
	case <-finding.Done():
		return "", nil, context.Cause(finding)
	}
	ports, err := forwarder.GetPorts()
	if err != nil {
		return "", nil, err
	}
	return fmt.Sprintf("tls://%s:%d", loopback, ports[0].Local), []nats.Option{nats.Secure(identity), nats.IgnoreDiscoveredServers()}, nil
}

// dialer offers the two protocols that kubectl does: proxies tend to pass only one of them.
func (c *Cluster) dialer(address *url.URL) (httpstream.Dialer, error) {
	websocket, err := portforward.NewSPDYOverWebsocketDialerForStreaming(address, c.config)
	if err != nil {
		return nil, err
	}
	transport, upgrader, err := spdy.RoundTripperFor(c.config)
	if err != nil {
		return nil, err
	}
	plain := spdy.NewDialerForStreaming(upgrader, &http.Client{Transport: transport}, http.MethodPost, address)
	return portforward.NewFallbackDialerForStreaming(websocket, plain, func(err error) bool {
		return httpstream.IsUpgradeFailure(err) || httpstream.IsHTTPSProxyError(err)
	}), nil
}

func readyBusPod(ctx context.Context, core coreclient.CoreV1Interface, namespace string) (string, error) {
	service, err := core.Services(namespace).Get(ctx, busService, metav1.GetOptions{})
	if err != nil {
		return "", err
	}
	pods, err := core.Pods(namespace).List(ctx, metav1.ListOptions{LabelSelector: labels.Set(service.Spec.Selector).String()})
	if err != nil {
		return "", err
	}
	for _, pod := range pods.Items {
		ready := slices.ContainsFunc(pod.Status.Conditions, func(condition corev1.PodCondition) bool {
			return condition.Type == corev1.PodReady && condition.Status == corev1.ConditionTrue
		})
		if ready && pod.DeletionTimestamp == nil && len(service.Spec.Selector) > 0 {
			return pod.Name, nil
		}
	}
	return "", fmt.Errorf("the Service %s has no ready pod", busService)
}

func readerIdentity(ctx context.Context, secrets coreclient.SecretInterface) (*tls.Config, error) {
	secret, err := secrets.Get(ctx, readerSecret, metav1.GetOptions{})
	if err != nil {
		return nil, err
	}
	certificate, err := tls.X509KeyPair(secret.Data[corev1.TLSCertKey], secret.Data[corev1.TLSPrivateKeyKey])
	if err != nil {
		return nil, fmt.Errorf("the Secret %s: %w", readerSecret, err)
	}
	authority := x509.NewCertPool()
	if !authority.AppendCertsFromPEM(secret.Data[corev1.ServiceAccountRootCAKey]) {
		return nil, fmt.Errorf("the Secret %s has no certificate in %s", readerSecret, corev1.ServiceAccountRootCAKey)
	}
	return &tls.Config{Certificates: []tls.Certificate{certificate}, RootCAs: authority, MinVersion: tls.VersionTLS12}, nil
}
