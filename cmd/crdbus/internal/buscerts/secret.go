package buscerts

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"time"

	"github.com/cenkalti/backoff/v4"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/crdbus/crdbus/internal/retry"
)

const requestTimeout = 10 * time.Second

// Secrets keeps certificates in Secrets that someone else creates, so that it needs rights to those
// names only. Its methods retry until ctx ends.
type Secrets struct {
	Client corev1.SecretsGetter
	Logger *slog.Logger
}

// Load returns the set in a Secret, and generates it if the Secret is empty.
func (s Secrets) Load(ctx context.Context, name types.NamespacedName, hosts []string) (Set, error) {
	fresh, err := Generate(hosts)
	if err != nil {
		return nil, err
	}
	return s.update(ctx, name, func(data Set) Set {
		if len(data) > 0 {
			return data
		}
		return fresh
	})
}

// Export writes a role's files, from Set.Client, to a Secret.
func (s Secrets) Export(ctx context.Context, name types.NamespacedName, files map[string][]byte) error {
	_, err := s.update(ctx, name, func(Set) Set { return files })
	return err
}

// update relies on the resourceVersion: of several nodes that find a Secret empty, one fills it.
func (s Secrets) update(ctx context.Context, name types.NamespacedName, change func(Set) Set) (Set, error) {
	secrets := s.Client.Secrets(name.Namespace)
	attempt := func() (Set, error) {
		ctx, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		secret, err := secrets.Get(ctx, name.Name, metav1.GetOptions{})
		if err != nil {
			return nil, err
		}
		data := change(secret.Data)
		if !maps.EqualFunc(data, secret.Data, bytes.Equal) {
			secret.Data = data
			_, err = secrets.Update(ctx, secret, metav1.UpdateOptions{FieldManager: "crdbus-nats"})
		}
		return data, err
	}
	data, err := backoff.RetryNotifyWithData(attempt, retry.Until(ctx, 500*time.Millisecond, 30*time.Second), func(err error, _ time.Duration) {
		s.Logger.Warn("cannot use a Secret of the bus; retrying", "secret", name.String(), "error", err)
	})
	if err != nil {
		return nil, fmt.Errorf("use the Secret %s: %w", name, err)
	}
	return data, nil
}
