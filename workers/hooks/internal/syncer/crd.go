package syncer

import (
	"context"
	"fmt"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/crdbus/crdbus/internal/crdchange"
)

var crdKind = apiextensionsv1.Kind("CustomResourceDefinition")

// checkCRDChange refuses an update of a child CRD that would lose data from stored objects.
func (p *pass) checkCRDChange(ctx context.Context, c *child, live *unstructured.Unstructured) error {
	// A write leaves the fields that others have set, so only the API server knows the result.
	result, err := p.change(ctx, c, live, dryRunAll)
	if err != nil {
		return err
	}
	change, err := crdchange.Between(live, result)
	if err != nil {
		return err
	}
	warnings, err := crdchange.Judge(ctx, p.Dynamic, change)
	for _, warning := range warnings {
		log.FromContext(ctx).Info("Changing a child CRD", "crd", c.id.Name, "warning", warning)
	}
	return err
}

// checkCRDIsEmpty refuses to delete a CRD whose objects would be deleted with it.
func (p *pass) checkCRDIsEmpty(ctx context.Context, live *unstructured.Unstructured, remedy string) error {
	var crd apiextensionsv1.CustomResourceDefinition
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(live.Object, &crd); err != nil {
		return err
	}
	name, err := crdchange.AnyObject(ctx, p.Dynamic, &crd)
	if err != nil {
		return fmt.Errorf("it is kept, because deleting it would delete any objects that it has: %w", err)
	}
	if name != "" {
		return fmt.Errorf("it is kept, because deleting it would delete its objects, such as %s; %s", name, remedy)
	}
	return nil
}
