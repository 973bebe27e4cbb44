package manifest

import (
	"errors"
	"fmt"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	kjson "sigs.k8s.io/json"
)

// CRDs decodes objects that must all be CustomResourceDefinitions, with no unknown field.
func CRDs(objects []Object) ([]*apiextensionsv1.CustomResourceDefinition, error) {
	var crds []*apiextensionsv1.CustomResourceDefinition
	for _, object := range objects {
		if object.GroupVersionKind() != apiextensionsv1.SchemeGroupVersion.WithKind("CustomResourceDefinition") {
			return nil, fmt.Errorf("%s: %s of %s is not a CustomResourceDefinition of %s",
				object.Position, object.GetKind(), object.GetAPIVersion(), apiextensionsv1.SchemeGroupVersion)
		}
		data, err := object.MarshalJSON()
		if err != nil {
			return nil, fmt.Errorf("%s: %w", object.Position, err)
		}
		crd := &apiextensionsv1.CustomResourceDefinition{}
		unknown, err := kjson.UnmarshalStrict(data, crd)
		if err = errors.Join(append(unknown, err)...); err != nil {
			return nil, fmt.Errorf("%s: %w", object.Position, err)
		}
		crds = append(crds, crd)
	}
	return crds, nil
}
