package syncer

import (
	"context"
	"fmt"
	"slices"

	"sigs.k8s.io/controller-runtime/pkg/client"
)

// credentialSources is a reader that remembers the Secrets and ConfigMaps that were read through
// it.
type credentialSources struct {
	client.Reader
	read []client.Object
}

// Get implements client.Reader.
func (s *credentialSources) Get(ctx context.Context, key client.ObjectKey, object client.Object, options ...client.GetOption) error {
	if err := s.Reader.Get(ctx, key, object, options...); err != nil {
		return err
	}
	if !slices.ContainsFunc(s.read, func(known client.Object) bool { return known.GetUID() == object.GetUID() }) {
		s.read = append(s.read, object)
	}
	return nil
}

// HasCredentials reports whether the hooks take anything from a Secret or a ConfigMap.
func (c *Controller) HasCredentials() bool { return len(c.credentials.read) > 0 }

// CredentialsVersion is the same on every replica that has the same credentials, and tells nothing of them.
func (c *Controller) CredentialsVersion() string {
	var versions []string
	for _, source := range c.credentials.read {
		versions = append(versions, source.GetResourceVersion())
	}
	return fmt.Sprint(versions)
}

// CredentialsChanged asks the API server whether a new Controller might get other credentials.
func (c *Controller) CredentialsChanged(ctx context.Context) bool {
	return slices.ContainsFunc(c.credentials.read, func(known client.Object) bool {
		current := known.DeepCopyObject().(client.Object)
		err := c.Credentials.Get(ctx, client.ObjectKeyFromObject(known), current)
		return err != nil || current.GetResourceVersion() != known.GetResourceVersion()
	})
}
