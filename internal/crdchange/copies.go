package crdchange

import (
	"slices"
	"strings"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/equality"
)

// Gap is something that one copy of a CRD has, and another lacks.
type Gap struct {
	Kind GapKind
	// Text names the version and the field, and says what would happen to it.
	Text string
}

// GapKind is what is lacking.
type GapKind int

// The kinds of Gap.
const (
	// MissingVersion is an API version that is not served, or no longer converted.
	MissingVersion GapKind = iota
	// MissingField is a named field, a subresource or a selectable field.
	MissingField
	// MissingKeys are the keys of a map, or of an object that preserves unknown fields.
	MissingKeys
	// MissingType is a type that a field's values may have.
	MissingType
	// MovedStatus is a status that can no longer be written with the rest of the object.
	MovedStatus
)

// Lacks returns what the users of wanted would lose if installed were in force instead.
func Lacks(wanted, installed *apiextensionsv1.CustomResourceDefinition) ([]Gap, error) {
	before, err := compile(wanted)
	if err != nil {
		return nil, err
	}
	after, err := compile(installed)
	if err != nil {
		return nil, err
	}
	var gaps []Gap
	for _, v := range before.versions {
		if v.Served {
			gaps = append(gaps, newGaps(v, before, after)...)
		}
	}
	return gaps, nil
}

// newGaps returns what the users of v lose under after, and not under before.
func newGaps(v *version, before, after *compiled) []Gap {
	if !after.serves(v.Name) {
		if before.serves(v.Name) {
			return []Gap{{MissingVersion, v.Name + " would not be served"}}
		}
		return nil
	}
	var gaps []Gap
	for _, feature := range features(v) {
		if slices.Contains(features(before.version(v.Name)), feature) && !slices.Contains(features(after.version(v.Name)), feature) {
			gaps = append(gaps, Gap{MissingField, v.Name + " would have no " + feature})
		}
	}
	if writesStatus(v) && writesStatus(before.version(v.Name)) && hasStatusSubresource(after.version(v.Name)) {
		gaps = append(gaps, Gap{MovedStatus, v.Name + " .status would be ignored outside the status subresource"})
	}
	found := writeLosses(v, after)
	if len(found) == 0 {
		return gaps
	}
	for _, f := range generalize(without(found, writeLosses(v, before))) {
		gap := Gap{MissingField, f.describe(v.Name)}
		if f.effect != dropped {
			gap.Kind = MissingType
		} else if strings.HasSuffix(f.path, anyKey) {
			gap.Kind = MissingKeys
		}
		gaps = append(gaps, gap)
	}
	return gaps
}

// writeLosses returns what crd would take from objects that were written as v declares them.
func writeLosses(v *version, crd *compiled) []finding {
	steps := []*version{crd.version(v.Name)}
	if !crd.webhook {
		steps = append(steps, crd.storage)
	}
	var found []finding
	for _, step := range slices.Compact(steps) {
		if step == nil || equality.Semantic.DeepEqual(v.outline, step.outline) {
			continue
		}
		for _, o := range declaredObjects(v, step) {
			found = append(found, step.losses(o)...)
		}
	}
	return found
}

func hasStatusSubresource(v *version) bool {
	return v.Subresources != nil && v.Subresources.Status != nil
}

// writesStatus reports whether a plain update in the version, which may be nil, stores a status.
func writesStatus(v *version) bool {
	return v != nil && !hasStatusSubresource(v) && (fieldOf(v.structural, "status") != nil || v.structural.XPreserveUnknownFields)
}

// features names what a version offers besides its fields. A nil version offers nothing.
func features(v *version) []string {
	if v == nil {
		return nil
	}
	var names []string
	if hasStatusSubresource(v) {
		names = append(names, "status subresource")
	}
	if v.Subresources != nil && v.Subresources.Scale != nil {
		names = append(names, "scale subresource")
	}
	for _, field := range v.SelectableFields {
		names = append(names, "selectable field "+field.JSONPath)
	}
	return names
}
