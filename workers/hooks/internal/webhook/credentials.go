package webhook

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"net/url"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/workers/hooks/internal/api"
)

var defaultPorts = map[string]string{"http": "80", "https": "443"}

// credentialsFor gives the webhook's own credentials, or else those of the first endpoint that
// has its host and port.
func credentialsFor(webhook *api.Webhook, address *url.URL, endpoints []api.EndpointConfig) api.Credentials {
	if webhook.Credentials != (api.Credentials{}) {
		return webhook.Credentials
	}
	port := ":" + defaultPorts[address.Scheme]
	for _, endpoint := range endpoints {
		if strings.EqualFold(strings.TrimSuffix(endpoint.Host, port), strings.TrimSuffix(address.Host, port)) {
			return endpoint.Credentials
		}
	}
	return api.Credentials{}
}

func loadTLS(ctx context.Context, reader client.Reader, credentials api.Credentials) (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if credentials.CABundle != nil {
		pem, err := loadCABundle(ctx, reader, credentials.CABundle)
		if err != nil {
			return nil, fmt.Errorf("caBundle: %w", err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(bytes.TrimPrefix(pem, []byte("\ufeff"))) {
			return nil, errors.New("caBundle: it holds no PEM certificate")
		}
	}
	if own := credentials.ClientTLS; own != nil {
		values, err := secretValues(ctx, reader, own.SecretRef, cmp.Or(own.CertKey, corev1.TLSCertKey), cmp.Or(own.PrivateKeyKey, corev1.TLSPrivateKeyKey))
		if err != nil {
			return nil, fmt.Errorf("clientTLS: %w", err)
		}
		certificate, err := tls.X509KeyPair(values[0], values[1])
		if err != nil {
			return nil, fmt.Errorf("clientTLS: %w", err)
		}
		config.Certificates = []tls.Certificate{certificate}
	}
	return config, nil
}

func loadCABundle(ctx context.Context, reader client.Reader, bundle *api.CABundle) ([]byte, error) {
	switch inline, secret, configMap := bundle.Inline, bundle.SecretRef, bundle.ConfigMapRef; {
	case inline != nil && secret == nil && configMap == nil:
		return []byte(*inline), nil
	case inline == nil && secret != nil && configMap == nil:
		values, err := secretValues(ctx, reader, *secret, cmp.Or(secret.Key, corev1.ServiceAccountRootCAKey))
		if err != nil {
			return nil, err
		}
		return values[0], nil
	case inline == nil && secret == nil && configMap != nil:
		var source corev1.ConfigMap
		if err := reader.Get(ctx, client.ObjectKey{Namespace: configMap.Namespace, Name: configMap.Name}, &source); err != nil {
			return nil, err
		}
		key := cmp.Or(configMap.Key, corev1.ServiceAccountRootCAKey)
		if pem := cmp.Or(source.Data[key], string(source.BinaryData[key])); pem != "" {
			return []byte(pem), nil
		}
		return nil, fmt.Errorf("ConfigMap %s/%s has no key %q", configMap.Namespace, configMap.Name, key)
	default:
		return nil, errors.New("give exactly one of inline, secretRef and configMapRef")
	}
}

// loadAuthorization gives the value of the Authorization header, or "".
func loadAuthorization(ctx context.Context, reader client.Reader, credentials api.Credentials) (string, error) {
	switch token, basic := credentials.Authorization, credentials.BasicAuth; {
	case token != nil && basic != nil:
		return "", errors.New("give authorization or basicAuth, not both")
	case token != nil:
		if strings.EqualFold(token.Type, "Basic") {
			return "", errors.New("authorization: for the type Basic, use basicAuth")
		}
		values, err := secretValues(ctx, reader, token.SecretRef, token.SecretRef.Key)
		if err != nil {
			return "", fmt.Errorf("authorization: %w", err)
		}
		return cmp.Or(token.Type, "Bearer") + " " + string(values[0]), nil
	case basic != nil:
		values, err := secretValues(ctx, reader, basic.SecretRef, cmp.Or(basic.UsernameKey, corev1.BasicAuthUsernameKey), cmp.Or(basic.PasswordKey, corev1.BasicAuthPasswordKey))
		if err != nil {
			return "", fmt.Errorf("basicAuth: %w", err)
		}
		if bytes.ContainsRune(values[0], ':') {
			return "", errors.New("basicAuth: the user name has a colon")
		}
		return "Basic " + base64.StdEncoding.EncodeToString(bytes.Join(values, []byte(":"))), nil
	default:
		return "", nil
	}
}

// quotesCredential reports whether a text has the token or the password of an Authorization header.
func quotesCredential(text []byte, authorization string) bool {
	scheme, token, _ := strings.Cut(authorization, " ")
	var password []byte
	if scheme == "Basic" {
		pair, _ := base64.StdEncoding.DecodeString(token)
		_, password, _ = bytes.Cut(pair, []byte(":"))
	}
	return token != "" && bytes.Contains(text, []byte(token)) || len(password) > 0 && bytes.Contains(text, password)
}

// secretValues reads keys of one Secret, without the byte order mark and white space that editors add.
func secretValues(ctx context.Context, reader client.Reader, reference api.Reference, keys ...string) ([][]byte, error) {
	var secret corev1.Secret
	if err := reader.Get(ctx, client.ObjectKey{Namespace: reference.Namespace, Name: reference.Name}, &secret); err != nil {
		return nil, err
	}
	values := make([][]byte, len(keys))
	for i, key := range keys {
		value, ok := secret.Data[key]
		if !ok {
			return nil, fmt.Errorf("the Secret %s/%s has no key %q", reference.Namespace, reference.Name, key)
		}
		values[i] = bytes.TrimSpace(bytes.TrimPrefix(value, []byte("\ufeff")))
	}
	return values, nil
}
