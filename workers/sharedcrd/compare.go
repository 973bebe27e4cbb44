package sharedcrd

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/utils/ptr"
)

type props = apiextensionsv1.JSONSchemaProps

// effect is what the offered copy does, seen from the installed one.
type effect int

const (
	// conflicting copies cannot describe the same objects, whichever is newer.
	conflicting effect = iota
	// added and removed are about fields, enum values and subresources.
	added
	removed
	// tightened refuses values that were valid, and loosened accepts more.
	tightened
	loosened
	// reworded is a change whose direction cannot be computed, such as to a pattern or a CEL rule.
	reworded
)

type difference struct {
	effect effect
	text   string
}

type differences []difference

func (d *differences) note(e effect, path, format string, args ...any) {
	*d = append(*d, difference{e, path + ": " + fmt.Sprintf(format, args...)})
}

func (d *differences) texts(effects ...effect) (texts []string) {
	for _, one := range *d {
		if slices.Contains(effects, one.effect) {
			texts = append(texts, one.text)
		}
	}
	return texts
}

func (d *differences) has(e effect) bool { return len(d.texts(e)) > 0 }

// breaking returns what forbids sharing, given whether the offered copy is newer (positive) or
// older. The newer copy's schema will be the one in force, so it must accept the older's objects.
func (d *differences) breaking(age int) []string {
	switch {
	case age > 0:
		return d.texts(conflicting, removed, tightened)
	case age < 0 && d.has(added):
		return d.texts(conflicting, added, removed, loosened)
	case age < 0:
		return d.texts(conflicting, loosened)
	}
	return d.texts(conflicting)
}

// compare looks at the names, and at each API version that both copies have.
func compare(installed, offered *definition) (d differences) {
	was, is := installed.Spec, offered.Spec
	d.mustEqual("spec.scope", string(was.Scope), string(is.Scope))
	d.mustEqual("spec.names.kind", was.Names.Kind, is.Names.Kind)
	d.mustEqual("spec.names.listKind", was.Names.ListKind, is.Names.ListKind)
	for _, v := range is.Versions {
		if old := versionOf(installed, v.Name); old != nil {
			d.compareVersion(old, &v)
		}
	}
	return d
}

func (d *differences) mustEqual(path, was, is string) bool {
	if was != is {
		d.note(conflicting, path, "changes from %s to %s", cmp.Or(was, "unset"), cmp.Or(is, "unset"))
	}
	return was == is
}

// presence notes something that only one copy has.
func (d *differences) presence(path, what string, was, is bool) {
	if is && !was {
		d.note(added, path, "adds %s", what)
	} else if was && !is {
		d.note(removed, path, "lacks %s", what)
	}
}

func (d *differences) compareVersion(was, is *apiextensionsv1.CustomResourceDefinitionVersion) {
	var none apiextensionsv1.CustomResourceSubresources
	had, has := ptr.Deref(was.Subresources, none), ptr.Deref(is.Subresources, none)
	d.presence(is.Name, "the status subresource", had.Status != nil, has.Status != nil)
	d.presence(is.Name, "the scale subresource", had.Scale != nil, has.Scale != nil)
	for _, field := range slices.Concat(was.SelectableFields, is.SelectableFields) {
		d.presence(is.Name, "the selectable field "+field.JSONPath, slices.Contains(was.SelectableFields, field), slices.Contains(is.SelectableFields, field))
	}
	if was.Schema != nil && is.Schema != nil {
		d.compareSchema(is.Name+" ", was.Schema.OpenAPIV3Schema, is.Schema.OpenAPIV3Schema)
	}
}

// compareSchema takes a path such as "v1 .spec.size". Either schema may be nil.
func (d *differences) compareSchema(path string, was, is *props) {
	if was == nil || is == nil {
		d.presence(path, "the field", was != nil, is != nil)
		return
	}
	if !d.mustEqual(path, typeOf(was), typeOf(is)) {
		return
	}
	d.presence(path, "x-kubernetes-preserve-unknown-fields", ptr.Deref(was.XPreserveUnknownFields, false), ptr.Deref(is.XPreserveUnknownFields, false))
	d.compareEnum(path, was.Enum, is.Enum)
	d.compareBounds(path, was, is)
	d.compareRequired(path, was, is)
	d.compareRules(path, was, is)

	names := slices.Concat(slices.Collect(maps.Keys(was.Properties)), slices.Collect(maps.Keys(is.Properties)))
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		d.compareSchema(path+"."+name, property(was, name), property(is, name))
	}
	d.compareSchema(path+"[*]", elements(was), elements(is))
}

func typeOf(p *props) string {
	if p.XIntOrString {
		return "int-or-string"
	}
	return p.Type
}

func property(p *props, name string) *props {
	if child, ok := p.Properties[name]; ok {
		return &child
	}
	return nil
}

// elements returns the schema of a list's items or a map's values.
func elements(p *props) *props {
	switch {
	case p.Items != nil:
		return p.Items.Schema
	case p.AdditionalProperties != nil:
		return p.AdditionalProperties.Schema
	}
	return nil
}

// restriction notes a restriction that only one copy has.
func (d *differences) restriction(path, what string, was, is bool) {
	if is && !was {
		d.note(tightened, path, "is %s, unlike the installed field", what)
	} else if was && !is {
		d.note(loosened, path, "is not %s, unlike the installed field", what)
	}
}

func (d *differences) compareEnum(path string, was, is []apiextensionsv1.JSON) {
	if len(was) == 0 || len(is) == 0 {
		d.restriction(path, "limited to an enum", len(was) > 0, len(is) > 0)
		return
	}
	contains := func(values []apiextensionsv1.JSON, value apiextensionsv1.JSON) bool {
		return slices.ContainsFunc(values, func(v apiextensionsv1.JSON) bool { return string(v.Raw) == string(value.Raw) })
	}
	for _, value := range slices.Concat(was, is) {
		d.presence(path, "the value "+string(value.Raw), contains(was, value), contains(is, value))
	}
}

func (d *differences) compareRequired(path string, was, is *props) {
	// A field with a default is never missing.
	requires := func(p *props, name string) bool {
		return slices.Contains(p.Required, name) && p.Properties[name].Default == nil
	}
	for _, name := range slices.Concat(was.Required, is.Required) {
		d.restriction(path+"."+name, "required", requires(was, name), requires(is, name))
	}
}

func (d *differences) compareBounds(path string, was, is *props) {
	const upper, lower = 1, -1
	compareBound(d, path, "maximum", upper, was.Maximum, is.Maximum)
	compareBound(d, path, "minimum", lower, was.Minimum, is.Minimum)
	compareBound(d, path, "maxLength", upper, was.MaxLength, is.MaxLength)
	compareBound(d, path, "minLength", lower, was.MinLength, is.MinLength)
	compareBound(d, path, "maxItems", upper, was.MaxItems, is.MaxItems)
	compareBound(d, path, "minItems", lower, was.MinItems, is.MinItems)
	compareBound(d, path, "maxProperties", upper, was.MaxProperties, is.MaxProperties)
	compareBound(d, path, "minProperties", lower, was.MinProperties, is.MinProperties)
}

// compareBound takes a side of 1 for an upper bound and -1 for a lower one.
func compareBound[T int64 | float64](d *differences, path, name string, side int, was, is *T) {
	switch {
	case was == nil || is == nil:
		d.restriction(path, "limited by "+name, was != nil, is != nil)
	case cmp.Compare(*is, *was) == side:
		d.note(loosened, path, "%s changes from %v to %v", name, *was, *is)
	case *is != *was:
		d.note(tightened, path, "%s changes from %v to %v", name, *was, *is)
	}
}

func (d *differences) compareRules(path string, was, is *props) {
	for _, rule := range []struct {
		name string
		same bool
	}{
		{"pattern", was.Pattern == is.Pattern},
		{"format", was.Format == is.Format},
		{"nullable", was.Nullable == is.Nullable},
		{"multipleOf", ptr.Equal(was.MultipleOf, is.MultipleOf)},
		{"exclusive bound", was.ExclusiveMaximum == is.ExclusiveMaximum && was.ExclusiveMinimum == is.ExclusiveMinimum},
		{"default", equality.Semantic.DeepEqual(was.Default, is.Default)},
		{"x-kubernetes-validations", equality.Semantic.DeepEqual(was.XValidations, is.XValidations)},
		{"x-kubernetes-list-type", ptr.Deref(was.XListType, "atomic") == ptr.Deref(is.XListType, "atomic") && slices.Equal(was.XListMapKeys, is.XListMapKeys)},
		{"x-kubernetes-map-type", ptr.Deref(was.XMapType, "granular") == ptr.Deref(is.XMapType, "granular")},
		{"x-kubernetes-embedded-resource", was.XEmbeddedResource == is.XEmbeddedResource},
		{"allOf, anyOf, oneOf or not", equality.Semantic.DeepEqual(
			props{AllOf: was.AllOf, AnyOf: was.AnyOf, OneOf: was.OneOf, Not: was.Not},
			props{AllOf: is.AllOf, AnyOf: is.AnyOf, OneOf: is.OneOf, Not: is.Not})},
	} {
		if !rule.same {
			d.note(reworded, path, "%s differs", rule.name)
		}
	}
}
