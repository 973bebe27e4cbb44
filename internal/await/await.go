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

	"github.com/crdbus/crdbus/internal/retry"
)

// injectionPatience is how long a CA injector that is already running gets to replace a placeholder.
const injectionPatience = 10 * time.Second

var errInvalidCA = errors.New("it is not established, because the caBundle of its conversion webhook holds no certificate; " +
	"have a CA injected, or leave the placeholder out")

// Until calls check until it returns nil or a Stop error, or ctx ends. The error then names what
// was awaited and check's last answer.
func Until(ctx context.Context, what string, check func() error) error {
	var last error
	err := backoff.RetryNotify(check, retry.Until(ctx, 10*time.Millisecond, 200*time.Millisecond), func(err error, _ time.Duration) { last = err })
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
// It gives up early on a CRD whose names are taken, or whose CA bundle stays invalid.
func Served(ctx context.Context, api apiextensionsclient.Interface, name string) error {
	start := time.Now()
	return Until(ctx, name+" to be served", func() error {
		crd, err := api.ApiextensionsV1().CustomResourceDefinitions().Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return Stop(err)
		}
		if names := apihelpers.FindCRDCondition(crd, apiextensionsv1.NamesAccepted); names != nil && names.Status == apiextensionsv1.ConditionFalse {
			return Stop(errors.New(names.Message))
		}
		switch established := apihelpers.FindCRDCondition(crd, apiextensionsv1.Established); {
		case established == nil:
			return errors.New("it is not established")
		case established.Reason == "InvalidCABundle" && time.Since(start) > injectionPatience:
			return Stop(errInvalidCA)
		case established.Reason == "InvalidCABundle":
			return errInvalidCA
		case established.Status != apiextensionsv1.ConditionTrue:
			return fmt.Errorf("it is not established: %s", established.Message)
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
