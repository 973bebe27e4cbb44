package crdowners

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"fmt"
	"io"
	"slices"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
)

// maxOutlineBytes is far above what a CRD can hold, and stops a damaged outline from filling memory.
const maxOutlineBytes = 16 << 20

// Outline returns a schema's fields and their types, without descriptions, defaults or rules.
func Outline(schema *apiextensionsv1.JSONSchemaProps) *apiextensionsv1.JSONSchemaProps {
	if schema == nil {
		return nil
	}
	outline := &apiextensionsv1.JSONSchemaProps{
		Type: schema.Type, Nullable: schema.Nullable, XIntOrString: schema.XIntOrString,
		XPreserveUnknownFields: schema.XPreserveUnknownFields, XEmbeddedResource: schema.XEmbeddedResource,
	}
	if len(schema.Properties) > 0 {
		outline.Properties = map[string]apiextensionsv1.JSONSchemaProps{}
	}
	for name, property := range schema.Properties {
		outline.Properties[name] = *Outline(&property)
	}
	if items := schema.Items; items != nil && items.Schema != nil {
		outline.Items = &apiextensionsv1.JSONSchemaPropsOrArray{Schema: Outline(items.Schema)}
	}
	if values := schema.AdditionalProperties; values != nil {
		outline.AdditionalProperties = &apiextensionsv1.JSONSchemaPropsOrBool{Allows: values.Allows, Schema: Outline(values.Schema)}
	}
	return outline
}

// outlineVersions returns the outlines of the named API versions of crd.
func outlineVersions(crd *definition, names []string) []apiextensionsv1.CustomResourceDefinitionVersion {
	var outlines []apiextensionsv1.CustomResourceDefinitionVersion
	for _, v := range crd.Spec.Versions {
		if !slices.Contains(names, v.Name) {
			continue
		}
		outline := apiextensionsv1.CustomResourceDefinitionVersion{Name: v.Name, Served: true, Subresources: v.Subresources, SelectableFields: v.SelectableFields}
		if v.Schema != nil {
			outline.Schema = &apiextensionsv1.CustomResourceValidation{OpenAPIV3Schema: Outline(v.Schema.OpenAPIV3Schema)}
		}
		outlines = append(outlines, outline)
	}
	return outlines
}

// SetCopy records that the owner's copy is crd, and not the installed one.
func (r *Record) SetCopy(owner string, crd *definition) {
	var compressed bytes.Buffer
	writer := gzip.NewWriter(&compressed)
	// An outline always encodes, and a buffer takes any write.
	_ = json.NewEncoder(writer).Encode(outlineVersions(crd, r.Owners[owner]))
	_ = writer.Close()
	r.Outlines[owner] = compressed.Bytes()
}

// HasInstalledCopy reports whether owner is one whose copy is the installed one.
func (r *Record) HasInstalledCopy(owner string) bool {
	_, owns := r.Owners[owner]
	return owns && r.Outlines[owner] == nil
}

// Copy returns the outlines of the API versions that the owner's copy serves.
func (r *Record) Copy(owner string, installed *definition) ([]apiextensionsv1.CustomResourceDefinitionVersion, error) {
	if r.HasInstalledCopy(owner) {
		return outlineVersions(installed, r.Owners[owner]), nil
	}
	var outlines []apiextensionsv1.CustomResourceDefinitionVersion
	reader, err := gzip.NewReader(bytes.NewReader(r.Outlines[owner]))
	if err == nil {
		err = json.NewDecoder(io.LimitReader(reader, maxOutlineBytes)).Decode(&outlines)
	}
	if err != nil {
		return nil, fmt.Errorf("annotation %s has a damaged outline for %s: %w", Annotation, owner, err)
	}
	return outlines, nil
}
