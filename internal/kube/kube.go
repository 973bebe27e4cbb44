// Package kube finds the cluster as kubectl does, and tells a configuration that can never work
// from an API server that is only away.
package kube

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// DefaultNamespace holds crdbus's Leases unless another is chosen.
const DefaultNamespace = "crdbus-system"

const probeTimeout = 5 * time.Second

// Load reads the given kubeconfig file; with "" it tries KUBECONFIG, ~/.kube/config and the pod's
// service account. Clients made from the result leave rate limiting to the API server.
func Load(kubeconfig string) (*rest.Config, error) {
	return LoadContext(kubeconfig, "")
}

// LoadContext is Load for a named context; "" is the current one.
func LoadContext(kubeconfig, contextName string) (*rest.Config, error) {
	config, err := loader(kubeconfig, contextName).ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		source := "~/.kube/config"
		if kubeconfig != "" {
			source = kubeconfig
		} else if paths := os.Getenv(clientcmd.RecommendedConfigPathEnvVar); paths != "" {
			source = "KUBECONFIG=" + paths
		}
		return nil, fmt.Errorf("no cluster is configured in %s: point --kubeconfig or KUBECONFIG at a kubeconfig with a current context, or run in a pod", source)
	}
	if err != nil {
		return nil, fmt.Errorf("load the kubeconfig: %w; check --kubeconfig, --context and KUBECONFIG", err)
	}
	config.QPS = -1
	return config, nil
}

// ContextNamespace returns the namespace of a kubeconfig context, or of the pod when there is no kubeconfig.
func ContextNamespace(kubeconfig, contextName string) (string, error) {
	namespace, _, err := loader(kubeconfig, contextName).Namespace()
	if err != nil {
		return "", fmt.Errorf("find the kubeconfig's namespace: %w", err)
	}
	return namespace, nil
}

func loader(kubeconfig, contextName string) clientcmd.ClientConfig {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = kubeconfig
	rules.WarnIfAllMissing = false
	return clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{CurrentContext: contextName})
}

// Verify returns an error only for what retrying cannot fix, such as refused credentials or an
// untrusted certificate. An API server that does not answer is no error.
func Verify(ctx context.Context, config *rest.Config) error {
	probe, err := Probe(config)
	if err != nil {
		return err
	}
	err = probe(ctx)

	var untrusted *tls.CertificateVerificationError
	switch {
	case apierrors.IsUnauthorized(err), apierrors.IsForbidden(err) && strings.Contains(err.Error(), "system:anonymous"):
		return fmt.Errorf("%w; the kubeconfig's credentials are missing, wrong or expired: log in again or use another kubeconfig", err)
	case err != nil && strings.Contains(err.Error(), "getting credentials: exec"):
		return fmt.Errorf("%w; the kubeconfig's credential plugin must be installed, and logged in", err)
	case errors.As(err, &untrusted):
		return fmt.Errorf("%w; the kubeconfig's certificate-authority or server address does not match this cluster", err)
	case errors.Is(err, http.ErrSchemeMismatch), apierrors.IsNotFound(err), apierrors.IsBadRequest(err):
		return fmt.Errorf("%w; the kubeconfig's server address does not lead to a Kubernetes API server", err)
	}
	return nil
}

// Probe returns a check of whether the API server answers now, and accepts the credentials.
func Probe(config *rest.Config) (func(context.Context) error, error) {
	client, err := discovery.NewDiscoveryClientForConfig(config)
	if err != nil {
		return nil, fmt.Errorf("the kubeconfig is not usable: %w; check its certificates and credentials", err)
	}
	return func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, probeTimeout)
		defer cancel()
		// Every authenticated user may read /api, and nobody else.
		if err := client.RESTClient().Get().AbsPath("/api").MaxRetries(0).Do(ctx).Error(); err != nil {
			return fmt.Errorf("API server %s: %w", config.Host, err)
		}
		return nil
	}, nil
}
