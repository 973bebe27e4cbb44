package crdchange

import (
	"slices"

	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema"
)

// anyKey stands for the keys that a schema does not name.
const anyKey = "*"

// declaredObjects returns a few objects that between them have every field that from declares, with
// each type that it allows there. What to does to them, it does to the objects of from's users.
func declaredObjects(from, to *version) []object { return specimens{}.objects(from, to) }

// possibleObjects adds all else that from could have stored and that to might treat differently:
// nulls, and undeclared fields whose names to gives a meaning.
func possibleObjects(from, to *version) []object {
	return specimens{undeclared: true}.objects(from, to)
}

// specimens makes up values from a schema. A nil schema allows anything.
type specimens struct{ undeclared bool }

func (s specimens) objects(from, to *version) []object {
	var objects []object
	for _, value := range s.maps(from.structural, to.structural, false) {
		// Reading takes out whatever from would not have stored.
		objects = append(objects, from.read(content(value.(object))))
	}
	return objects
}

// values takes open to mean that an enclosing list preserves unknown fields.
func (s specimens) values(from, to *schema.Structural, open bool) []any {
	var values []any
	switch {
	case from == nil && to == nil:
		values = []any{"text", object{anyKey: "text"}}
	case from != nil && from.XIntOrString:
		values = []any{"text", int64(1)}
	case from == nil || from.Type == "":
		values = slices.Concat([]any{"text", 0.5, true}, s.maps(from, to, true), s.lists(from, to, true))
	case from.Type == "object":
		values = s.maps(from, to, open)
	case from.Type == "array":
		values = s.lists(from, to, open)
	case from.Type == "integer":
		values = []any{int64(1)}
	case from.Type == "number":
		values = []any{0.5}
	case from.Type == "boolean":
		values = []any{true}
	default:
		values = []any{"text"}
	}
	if s.undeclared && (from == nil || from.Nullable) {
		values = append(values, nil)
	}
	return values
}

func (s specimens) lists(from, to *schema.Structural, open bool) []any {
	var lists []any
	for _, item := range s.values(itemsOf(from), itemsOf(to), open || from.XPreserveUnknownFields) {
		lists = append(lists, []any{item})
	}
	return lists
}

// maps returns as many objects as it takes for each field to have each of its values once.
func (s specimens) maps(from, to *schema.Structural, open bool) []any {
	fields := map[string][]any{}
	for _, name := range s.fieldNames(from, to, open) {
		fields[name] = s.values(fieldOf(from, name), fieldOf(to, name), false)
	}
	if from != nil && from.XEmbeddedResource {
		fields["apiVersion"], fields["kind"] = []any{"v1"}, []any{"Text"}
		fields["metadata"] = []any{object{
			"name": "text", "generateName": "text", "namespace": "text", "finalizers": []any{"text"},
			"labels": object{anyKey: "text"}, "annotations": object{anyKey: "text"},
		}}
	}
	count := 1
	for _, values := range fields {
		count = max(count, len(values))
	}
	var maps []any
	for i := range count {
		one := object{}
		for name, values := range fields {
			one[name] = values[i%len(values)]
		}
		maps = append(maps, one)
	}
	return maps
}

func (s specimens) fieldNames(from, to *schema.Structural, open bool) []string {
	names := propertyNames(from)
	if !open && !from.XPreserveUnknownFields && from.AdditionalProperties == nil {
		return names
	}
	names = append(names, anyKey)
	if s.undeclared && to != nil {
		names = append(names, propertyNames(to)...)
		if to.XEmbeddedResource {
			names = append(names, "apiVersion", "kind", "metadata")
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func propertyNames(s *schema.Structural) []string {
	if s == nil {
		return nil
	}
	var names []string
	for name := range s.Properties {
		names = append(names, name)
	}
	return names
}

func fieldOf(s *schema.Structural, name string) *schema.Structural {
	if s == nil {
		return nil
	}
	if property, ok := s.Properties[name]; ok {
		return &property
	}
	if s.AdditionalProperties != nil {
		return s.AdditionalProperties.Structural
	}
	return nil
}

func itemsOf(s *schema.Structural) *schema.Structural {
	if s == nil {
		return nil
	}
	return s.Items
}
