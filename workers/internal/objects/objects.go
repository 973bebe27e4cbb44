// Package objects connects the user's Go objects with kinds and JSON. Typed, unstructured and
// metadata-only objects are treated alike, and a decoded object keeps nothing of its earlier content.
package objects

import (
	"fmt"
	"reflect"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	utiljson "k8s.io/apimachinery/pkg/util/json"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

// ByPlural gives an object that only names a kind, by its plural.
func ByPlural(apiVersion, plural string) client.Object {
	named := &namedResource{plural: plural}
	named.SetAPIVersion(apiVersion)
	return named
}

type namedResource struct {
	unstructured.Unstructured
	plural string
}

// RefOf names the kind of an object, or of a list's items.
func RefOf(scheme *runtime.Scheme, object runtime.Object) (protocol.Ref, error) {
	if value := reflect.ValueOf(object); value.Kind() != reflect.Pointer || value.IsNil() {
		return protocol.Ref{}, fmt.Errorf("need a pointer to an object, not %T(%v)", object, object)
	}
	if named, ok := object.(*namedResource); ok {
		gv, err := schema.ParseGroupVersion(named.GetAPIVersion())
		if err != nil || gv.Version == "" || named.plural == "" {
			return protocol.Ref{}, fmt.Errorf("resource %q of %q: need a plural and an apiVersion such as apps/v1", named.plural, named.GetAPIVersion())
		}
		return protocol.Ref{Group: gv.Group, Version: gv.Version, Resource: named.plural}, nil
	}
	gvk, err := KindOf(scheme, object)
	if runtime.IsNotRegisteredError(err) {
		return protocol.Ref{}, fmt.Errorf("%T is not in the scheme: call its package's AddToScheme on the scheme in workers.Options: %w", object, err)
	}
	return protocol.RefOf(gvk), err
}

// KindOf gives the kind of an object, or of a list's items.
func KindOf(scheme *runtime.Scheme, object runtime.Object) (schema.GroupVersionKind, error) {
	gvk, err := apiutil.GVKForObject(object, scheme)
	if _, single := object.(client.Object); err == nil && !single && meta.IsListType(object) {
		gvk.Kind = strings.TrimSuffix(gvk.Kind, "List")
	}
	return gvk, err
}

// Decode replaces all that is in object, and sets its kind as controller-runtime's cache does.
func Decode(doc document.Document, kind protocol.Kind, object runtime.Object) (err error) {
	if loose, ok := object.(runtime.Unstructured); ok {
		var content map[string]any
		err = utiljson.Unmarshal([]byte(doc), &content)
		loose.SetUnstructuredContent(content)
	} else {
		reflect.ValueOf(object).Elem().SetZero()
		err = unmarshalTyped(string(doc), object)
	}
	if err != nil {
		return fmt.Errorf("%s %s does not decode into %T: %w", kind.Kind, doc.Summary().Key, object, err)
	}
	object.GetObjectKind().SetGroupVersionKind(kind.GroupVersionKind())
	return nil
}

// DecodeLike decodes into a new object of the prototype's Go type.
func DecodeLike(doc document.Document, kind protocol.Kind, prototype client.Object) (client.Object, error) {
	var object client.Object = &unstructured.Unstructured{}
	if _, named := prototype.(*namedResource); !named {
		object = reflect.New(reflect.TypeOf(prototype).Elem()).Interface().(client.Object)
	}
	return object, Decode(doc, kind, object)
}

// ItemType gives the struct that each of a list's items is, or points to.
func ItemType(list client.ObjectList) (reflect.Type, error) {
	itemsPointer, err := meta.GetItemsPtr(list)
	if err != nil {
		return nil, err
	}
	itemType := reflect.TypeOf(itemsPointer).Elem().Elem()
	if itemType.Kind() == reflect.Pointer {
		return itemType.Elem(), nil
	}
	return itemType, nil
}

// FillItems replaces a list's items with count new ones. It fails if fill does for any, because a
// reconciler that was given the others could take the missing one for deleted, and clean up after it.
func FillItems(list client.ObjectList, count int, fill func(i int, item runtime.Object) error) error {
	itemsPointer, err := meta.GetItemsPtr(list)
	if err != nil {
		return err
	}
	field := reflect.ValueOf(itemsPointer).Elem()
	items := reflect.MakeSlice(field.Type(), count, count)
	for i := range count {
		item := items.Index(i)
		if item.Kind() == reflect.Pointer {
			item.Set(reflect.New(item.Type().Elem()))
			item = item.Elem()
		}
		if err := fill(i, item.Addr().Interface().(runtime.Object)); err != nil {
			return err
		}
	}
	field.Set(items)
	return nil
}
