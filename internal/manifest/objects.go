package manifest

import (
	"errors"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/api/validate/content"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	kjson "sigs.k8s.io/json"
)

// value is one document as JSON.
type value struct {
	position Position
	data     []byte
}

func (v value) objects() ([]Object, error) {
	var decoded any
	repeated, err := kjson.UnmarshalStrict(v.data, &decoded, kjson.DisallowDuplicateFields)
	if err = errors.Join(append(repeated, err)...); err != nil {
		return nil, fmt.Errorf("%s: %w", v.position, err)
	}
	if decoded == nil {
		return nil, nil
	}
	objects, err := flatten(decoded, v.position)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", v.position, err)
	}
	return objects, nil
}

func flatten(decoded any, position Position) ([]Object, error) {
	fields, ok := decoded.(map[string]any)
	if !ok {
		return nil, errors.New("not a Kubernetes object: want a mapping with apiVersion, kind and metadata")
	}
	object := &unstructured.Unstructured{Object: fields}
	itemKind, isList := strings.CutSuffix(object.GetKind(), "List")
	if _, hasItems := fields["items"]; !isList || !hasItems {
		return []Object{{object, position}}, check(object)
	}

	items, ok := fields["items"].([]any)
	if !ok && fields["items"] != nil {
		return nil, errors.New("items is not a list")
	}
	var objects []Object
	for i, item := range items {
		// The API server leaves the kind out of the items of, say, a ConfigMapList.
		if itemFields, ok := item.(map[string]any); ok && itemFields["kind"] == nil && itemFields["apiVersion"] == nil {
			itemFields["kind"], itemFields["apiVersion"] = itemKind, object.GetAPIVersion()
		}
		found, err := flatten(item, position)
		if err != nil {
			return nil, fmt.Errorf("items[%d]: %w", i, err)
		}
		objects = append(objects, found...)
	}
	return objects, nil
}

func check(object *unstructured.Unstructured) error {
	if object.GetKind() == "" {
		return errors.New("the object has no kind")
	}
	if gv, err := schema.ParseGroupVersion(object.GetAPIVersion()); err != nil || gv.Version == "" {
		return fmt.Errorf("%s needs an apiVersion such as v1 or example.com/v1, not %q", object.GetKind(), object.GetAPIVersion())
	}
	// Unstructured's getters read a number as "", which would lose a namespace such as 2024.
	var typed metav1.PartialObjectMetadata
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, &typed); err != nil {
		return fmt.Errorf("%s has bad metadata (names, labels and annotations are strings, so quote numbers and booleans): %w", object.GetKind(), err)
	}
	if typed.Name == "" {
		return fmt.Errorf("%s has no metadata.name", object.GetKind())
	}
	if problems := content.IsPathSegmentName(typed.Name); len(problems) > 0 {
		return fmt.Errorf("name %q %s", typed.Name, strings.Join(problems, " and "))
	}
	return nil
}
