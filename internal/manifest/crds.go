package manifest

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	kjson "sigs.k8s.io/json"
)

const crdKind = "CustomResourceDefinition"

// ReadCRDs returns the source's CustomResourceDefinitions, and a note on each thing that it skipped:
// other objects, and a folder's files that hold no CRD. A fault in a file that holds one is still
// an error, and so is finding no CRD at all.
func (s Source) ReadCRDs() (crds []*apiextensionsv1.CustomResourceDefinition, notes []string, err error) {
	objects, err := s.read(func(name, text string) bool {
		skip := !holdsCRD(name, text)
		if skip {
			notes = append(notes, name+" skipped: it holds no CRD")
		}
		return skip
	})
	if err != nil {
		return nil, nil, err
	}
	objects = slices.DeleteFunc(objects, func(object Object) bool {
		skip := !meansCRD(object.GetAPIVersion(), object.GetKind())
		if skip {
			notes = append(notes, fmt.Sprintf("%s: %s %s skipped: it is not a CRD", object.Position, object.GetKind(), object.GetName()))
		}
		return skip
	})
	if len(objects) == 0 {
		return nil, notes, s.foundNo(crdKind + "s")
	}
	crds, err = CRDs(objects)
	return crds, notes, err
}

// meansCRD goes by either field, so that a slip in the other is reported and not skipped.
func meansCRD(apiVersion, kind string) bool {
	return strings.HasPrefix(kind, crdKind) || strings.HasPrefix(apiVersion, apiextensionsv1.GroupName+"/")
}

// holdsCRD takes a document that cannot be parsed for a CRD if it mentions one.
func holdsCRD(name, text string) bool {
	return slices.ContainsFunc(split(name, text), func(doc document) bool {
		values, err := doc.values()
		if err != nil {
			return strings.Contains(doc.text, crdKind) || strings.Contains(doc.text, apiextensionsv1.GroupName)
		}
		return slices.ContainsFunc(values, func(v value) bool {
			var h header
			_ = json.Unmarshal(v.data, &h) // Whatever is of another type stays empty.
			return h.holdsCRD()
		})
	})
}

// header is what says whether a document is a CRD, or a list with one.
type header struct {
	APIVersion, Kind string
	Items            []header
}

func (h header) holdsCRD() bool {
	return meansCRD(h.APIVersion, h.Kind) || slices.ContainsFunc(h.Items, header.holdsCRD)
}

// CRDs decodes objects that must all be CustomResourceDefinitions, with no unknown field.
func CRDs(objects []Object) ([]*apiextensionsv1.CustomResourceDefinition, error) {
	var crds []*apiextensionsv1.CustomResourceDefinition
	for _, object := range objects {
		if object.GroupVersionKind() != apiextensionsv1.SchemeGroupVersion.WithKind(crdKind) {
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
