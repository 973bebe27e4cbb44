package sharedcrd

import (
	"fmt"
	"slices"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	utilversion "k8s.io/apimachinery/pkg/util/version"
	"k8s.io/apimachinery/pkg/version"

	"github.com/crdbus/crdbus/internal/crdchange"
	"github.com/crdbus/crdbus/internal/crdowners"
)

// age places an offered copy against the installed one.
type age int

const (
	// unordered copies have the same fields, and nothing else tells them apart.
	unordered age = iota
	older
	// fewerFields is older by the only evidence that there is.
	fewerFields
	newer
	// forked copies each have something that the other lacks. The offered one is tried as the newer.
	forked
)

func (a age) replaces() bool { return a == newer || a == forked }

// order goes by releases, then by API versions, and then by what each copy has that the other lacks.
func order(installed *definition, r *crdowners.Record, o offer) (age, error) {
	have, _ := parseRelease(r.Release) // Releases are checked before they are offered or recorded.
	offered, _ := parseRelease(o.release)
	if have != nil && offered != nil && !offered.EqualTo(have) {
		if offered.GreaterThan(have) {
			return newer, nil
		}
		return older, nil
	}
	own := replacesOwnCopy(r, o.owner)
	switch later := version.CompareKubeAwareVersionStrings(latestVersion(o.crd), latestVersion(installed)); {
	case later > 0, own && o.force:
		return newer, nil
	case later < 0:
		return older, nil
	}
	firstRelease := offered != nil && have == nil
	if own && firstRelease {
		return newer, nil
	}

	gained, err := crdchange.Lacks(o.crd, installed)
	if err != nil {
		return unordered, err
	}
	lost, err := crdchange.Lacks(installed, o.crd)
	if err != nil {
		return unordered, err
	}
	gains := has(gained, crdchange.MissingField, crdchange.MissingKeys, crdchange.MissingType)
	loses := has(lost, crdchange.MissingField, crdchange.MissingKeys, crdchange.MissingType)
	switch {
	case own && (gains || !has(lost, crdchange.MissingField)):
		// An owner's latest word counts, unless it only takes fields away, as an old replica's would.
		return newer, nil
	case gains && loses:
		return forked, nil
	case gains:
		return newer, nil
	case loses:
		return fewerFields, nil
	}

	gains, loses = addsEnumValues(o.crd, installed), addsEnumValues(installed, o.crd)
	switch {
	case loses && !gains:
		return fewerFields, nil
	case gains && !loses, firstRelease, o.force:
		return newer, nil
	}
	return unordered, nil
}

// replacesOwnCopy reports whether the installed definition is no other owner's copy. An owner that
// has only earlier API versions of it has an older copy.
func replacesOwnCopy(r *crdowners.Record, owner string) bool {
	others := r.Others(owner)
	shares := func(other string) bool {
		latest := latestOf(slices.Concat(r.Owners[owner], r.Owners[other]))
		return r.HasInstalledCopy(other) && slices.Contains(r.Owners[other], latest)
	}
	return len(others) == 0 || (r.HasInstalledCopy(owner) && !slices.ContainsFunc(others, shares))
}

func has(gaps []crdchange.Gap, kinds ...crdchange.GapKind) bool {
	return slices.ContainsFunc(gaps, func(gap crdchange.Gap) bool { return slices.Contains(kinds, gap.Kind) })
}

// parseRelease returns nil for an empty release.
func parseRelease(text string) (*utilversion.Version, error) {
	if text == "" {
		return nil, nil
	}
	release, err := utilversion.ParseSemantic(text)
	if err != nil {
		return nil, fmt.Errorf("release %q is not a semantic version such as 1.4.0", text)
	}
	return release, nil
}

func latestVersion(crd *definition) string {
	var names []string
	for _, v := range crd.Spec.Versions {
		names = append(names, v.Name)
	}
	return latestOf(names)
}

// latestOf returns "" if there are no versions.
func latestOf(versions []string) string {
	if len(versions) == 0 {
		return ""
	}
	return slices.MaxFunc(versions, version.CompareKubeAwareVersionStrings)
}

// addsEnumValues reports whether an enum of crd has a value that the same enum of other lacks.
func addsEnumValues(crd, other *definition) bool {
	return slices.ContainsFunc(crd.Spec.Versions, func(v apiextensionsv1.CustomResourceDefinitionVersion) bool {
		same := versionOf(other, v.Name)
		return same != nil && v.Schema != nil && same.Schema != nil && schemaAddsEnumValues(v.Schema.OpenAPIV3Schema, same.Schema.OpenAPIV3Schema)
	})
}

func schemaAddsEnumValues(schema, other *apiextensionsv1.JSONSchemaProps) bool {
	if schema == nil || other == nil {
		return false
	}
	for _, value := range schema.Enum {
		if len(other.Enum) > 0 && !slices.ContainsFunc(other.Enum, func(v apiextensionsv1.JSON) bool { return slices.Equal(v.Raw, value.Raw) }) {
			return true
		}
	}
	for name, property := range schema.Properties {
		if same, ok := other.Properties[name]; ok && schemaAddsEnumValues(&property, &same) {
			return true
		}
	}
	return schemaAddsEnumValues(elements(schema), elements(other))
}

// elements returns the schema of a list's items or a map's values.
func elements(schema *apiextensionsv1.JSONSchemaProps) *apiextensionsv1.JSONSchemaProps {
	switch {
	case schema.Items != nil:
		return schema.Items.Schema
	case schema.AdditionalProperties != nil:
		return schema.AdditionalProperties.Schema
	}
	return nil
}
