package history

import (
	"cmp"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Describe gives what a history keeps of a widget, a gadget or a child.
func Describe(object *unstructured.Unstructured) Object {
	version := protocol.ParseVersion(object.GetResourceVersion())
	return Object{
		Kind: object.GetKind(), Name: object.GetName(), Version: version,
		Value:   cmp.Or(Text(object, "spec", "value"), Text(object, "data", "value")),
		Creator: Text(object, "data", "creator"),
	}
}

// WidgetOf reads a widget, without its children.
func WidgetOf(object *unstructured.Unstructured) (Widget, error) {
	widget := Widget{}
	err := runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, &widget)
	widget.Name, widget.Deleting = object.GetName(), object.GetDeletionTimestamp() != nil
	return widget, err
}

// Text gives the string at a path, or "".
func Text(object *unstructured.Unstructured, path ...string) string {
	text, _, _ := unstructured.NestedString(object.Object, path...)
	return text
}
