package serverside

import (
	"slices"
	"strconv"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

// withoutRefusedNulls returns a copy without the nulls that validation refused, or nil if it refused
// none. Templates leave such nulls, and every write but an apply takes them for absent fields.
// Other nulls stay, because a schema may give them a meaning.
func withoutRefusedNulls(object *unstructured.Unstructured, refusal error) *unstructured.Unstructured {
	refused := InvalidFields(refusal)
	if len(refused) == 0 {
		return nil
	}
	object = object.DeepCopy()
	if !dropNulls(object.Object, "", func(path string) bool { return slices.Contains(refused, path[1:]) }) {
		return nil
	}
	return object
}

func withoutNulls(object *unstructured.Unstructured) *unstructured.Unstructured {
	object = object.DeepCopy()
	dropNulls(object.Object, "", func(string) bool { return true })
	return object
}

// dropNulls passes drop each null field's path, such as .spec.ports[0].name.
func dropNulls(value any, path string, drop func(path string) bool) (dropped bool) {
	switch value := value.(type) {
	case map[string]any:
		for name, field := range value {
			if field == nil && drop(path+"."+name) {
				delete(value, name)
				dropped = true
			} else if dropNulls(field, path+"."+name, drop) {
				dropped = true
			}
		}
	case []any:
		for i, item := range value {
			if dropNulls(item, path+"["+strconv.Itoa(i)+"]", drop) {
				dropped = true
			}
		}
	}
	return dropped
}
