package crdchange

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"k8s.io/apiextensions-apiserver/pkg/apis/apiextensions"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/cel"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/defaulting"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/listtype"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/objectmeta"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/pruning"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/validation"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/validation/field"
	celconfig "k8s.io/apiserver/pkg/apis/cel"

	"github.com/crdbus/crdbus/internal/crdowners"
)

// object is a custom resource as JSON.
type object = map[string]any

// compiled is a CRD with its versions ready to be applied to objects.
type compiled struct {
	crd      *definition
	versions []*version
	// storage is nil if the CRD names no storage version, which the API server refuses.
	storage *version
	webhook bool
}

func compile(crd *definition) (*compiled, error) {
	c := &compiled{crd: crd, webhook: HasWebhook(crd)}
	for _, spec := range crd.Spec.Versions {
		if crd.Spec.PreserveUnknownFields {
			// Nothing is pruned from a CRD that dates from apiextensions v1beta1.
			spec.Schema = nil
		}
		v, err := compileVersion(spec)
		if err != nil {
			return nil, err
		}
		v.stored = IsStored(crd, spec.Name)
		c.versions = append(c.versions, v)
		if spec.Storage {
			c.storage = v
		}
	}
	return c, nil
}

// version returns nil if the CRD has no such version.
func (c *compiled) version(name string) *version {
	for _, v := range c.versions {
		if v.Name == name {
			return v
		}
	}
	return nil
}

func (c *compiled) serves(name string) bool {
	v := c.version(name)
	return v != nil && v.Served
}

// version treats objects as the API server does under one API version's schema.
type version struct {
	apiextensionsv1.CustomResourceDefinitionVersion
	// stored is true if objects may be stored in this version.
	stored     bool
	outline    *apiextensionsv1.JSONSchemaProps
	structural *schema.Structural
	// types checks only the types of values, and values checks all that OpenAPI can say.
	types, values validation.SchemaValidator
	// rules compiles the CEL rules, which is slow, when they are first needed.
	rules func() *cel.Validator
}

func compileVersion(spec apiextensionsv1.CustomResourceDefinitionVersion) (*version, error) {
	props := &apiextensionsv1.JSONSchemaProps{Type: "object", XPreserveUnknownFields: new(true)}
	if spec.Schema != nil && spec.Schema.OpenAPIV3Schema != nil {
		props = spec.Schema.OpenAPIV3Schema
	}
	v := &version{CustomResourceDefinitionVersion: spec, outline: crdowners.Outline(props)}
	var err error
	v.structural, v.values, err = compileSchema(props)
	if err == nil {
		_, v.types, err = compileSchema(v.outline)
	}
	if err != nil {
		return nil, fmt.Errorf("the schema of %s: %w", spec.Name, err)
	}
	v.rules = sync.OnceValue(func() *cel.Validator { return cel.NewValidator(v.structural, true, celconfig.PerCallLimit) })
	return v, nil
}

func compileSchema(props *apiextensionsv1.JSONSchemaProps) (*schema.Structural, validation.SchemaValidator, error) {
	internal := &apiextensions.JSONSchemaProps{}
	if err := apiextensionsv1.Convert_v1_JSONSchemaProps_To_apiextensions_JSONSchemaProps(props, internal, nil); err != nil {
		return nil, nil, err
	}
	// This comes first because it refuses a $ref, on which the validator would panic.
	structural, err := schema.NewStructural(internal)
	if err != nil {
		return nil, nil, err
	}
	validator, _, err := validation.NewSchemaValidator(internal)
	return structural, validator, err
}

func (v *version) sameSchema(other *version) bool {
	return equality.Semantic.DeepEqual(v.Schema, other.Schema)
}

// read returns a copy of o as the API server would decode it from storage.
func (v *version) read(o object) object {
	o = runtime.DeepCopyJSON(o)
	pruning.Prune(o, v.structural, true)
	defaulting.PruneNonNullableNullsWithoutDefaults(o, v.structural)
	_ = objectmeta.Coerce(nil, o, v.structural, false, true) // It drops what it would otherwise refuse.
	defaulting.Default(o, v.structural)
	return o
}

// losses returns what reading o would drop, change, or give a type that the schema does not state.
func (v *version) losses(o object) []finding {
	read := v.read(o)
	return slices.Concat(differences(o, read), v.mistyped(read))
}

func (v *version) mistyped(o object) []finding {
	var found []finding
	for _, problem := range validation.ValidateCustomResource(nil, o, v.types) {
		if problem.Type == field.ErrorTypeTypeInvalid {
			found = append(found, finding{pathOf(problem), mistyped})
		}
	}
	return found
}

// violations returns the rules that o would break. It leaves out the API server's explanations,
// which can quote values.
func (v *version) violations(ctx context.Context, o object) []finding {
	o = v.read(o)
	problems := slices.Concat(
		validation.ValidateCustomResource(nil, o, v.values),
		objectmeta.Validate(ctx, nil, o, v.structural, false),
		listtype.ValidateListSetsAndMaps(nil, v.structural, o))
	if rules := v.rules(); rules != nil {
		// The object is its own predecessor, as in an update that changes nothing.
		broken, _ := rules.Validate(ctx, nil, v.structural, o, o, celconfig.RuntimeCELCostBudget)
		problems = append(problems, broken...)
	}
	var found []finding
	for _, problem := range problems {
		found = append(found, finding{pathOf(problem), effect(fmt.Sprintf("would fail validation (%s)", problem.Type))})
	}
	return found
}

func pathOf(problem *field.Error) string {
	if root := (*field.Path)(nil); problem.Field == root.String() {
		return "."
	}
	return "." + problem.Field
}
