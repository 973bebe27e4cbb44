// Package await waits for something that an API server does a moment after a write.
package await

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v4"
	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apiextensionsclient "k8s.io/apiextensions-apiserver/pkg/client/clientset/clientset"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Until calls check until it returns nil or a Stop error, or ctx ends. The error then names what
// was awaited and check's last answer.
func Until(ctx context.Context, what string, check func() error) error {
	schedule := backoff.NewExponentialBackOff(backoff.WithInitialInterval(10*time.Millisecond),
		backoff.WithMaxInterval(200*time.Millisecond), backoff.WithMaxElapsedTime(0))
	var last error
	err := backoff.RetryNotify(check, backoff.WithContext(schedule, ctx), func(err error, _ time.Duration) { last = err })
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil && last != nil:
		return fmt.Errorf("waiting for %s: %w: %w", what, ctx.Err(), last)
	}
	return fmt.Errorf("waiting for %s: %w", what, err)
}

// Stop wraps an error that waiting cannot cure.
func Stop(err error) error { return backoff.Permanent(err) }

// Served waits until the named CRD is established and discovery lists each version that it serves.
func Served(ctx context.Context, api apiextensionsclient.Interface, name string) error {
	return Until(ctx, name+" to be served", func() error {
		crd, err := api.ApiextensionsV1().CustomResourceDefinitions().Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return Stop(err)
		}
		if names := apihelpers.FindCRDCondition(crd, apiextensionsv1.NamesAccepted); names != nil && names.Status == apiextensionsv1.ConditionFalse {
			return Stop(errors.New(names.Message))
		}
		if !apihelpers.IsCRDConditionTrue(crd, apiextensionsv1.Established) {
			return errors.New("it is not established")
		}
		for _, version := range crd.Spec.Versions {
			if !version.Served {
				continue
			}
			if err := discovered(api, crd.Spec.Group+"/"+version.Name, crd.Spec.Names.Plural); err != nil {
				return err
			}
		}
		return nil
	})
}

func discovered(api apiextensionsclient.Interface, groupVersion, plural string) error {
	list, err := api.Discovery().ServerResourcesForGroupVersion(groupVersion)
	if err != nil {
		return err
	}
	for _, resource := range list.APIResources {
		if resource.Name == plural {
			return nil
		}
	}
	return fmt.Errorf("discovery of %s does not list it", groupVersion)
}
