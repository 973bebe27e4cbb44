package crdchange

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	jsonpatch "github.com/evanphx/json-patch/v5"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/cel"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/cel/model"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/listtype"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/objectmeta"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/schema/pruning"
	"k8s.io/apiextensions-apiserver/pkg/apiserver/validation"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/validation/field"
	celconfig "k8s.io/apiserver/pkg/apis/cel"
	"k8s.io/apiserver/pkg/cel/common"
)

// Validator says what the API server would make of a manifest under a CRD that it does not have yet.
type Validator struct{ crd *compiled }

// NewValidator compiles the CRD's schemas.
func NewValidator(crd *apiextensionsv1.CustomResourceDefinition) (*Validator, error) {
	c, err := compile(crd)
	return &Validator{c}, err
}

// Validate returns the API server's own error for an invalid manifest, which may quote its values.
// existing is the object that the manifest would be applied to, or nil.
func (c *Validator) Validate(ctx context.Context, manifest, existing *unstructured.Unstructured) error {
	kind := manifest.GroupVersionKind()
	v := c.crd.version(kind.Version)
	if v == nil {
		return fmt.Errorf("the CRD has no version %s", kind.Version)
	}
	problems := apivalidation.ValidateObjectMetaAccessor(manifest, c.crd.crd.Spec.Scope == apiextensionsv1.NamespaceScoped,
		apivalidation.NameIsDNSSubdomain, field.NewPath("metadata"))
	unknown := pruning.PruneWithOptions(runtime.DeepCopyJSON(manifest.Object), v.structural, true, schema.UnknownFieldPathOptions{TrackUnknownFieldPaths: true})
	for _, path := range unknown {
		problems = append(problems, field.Forbidden(field.NewPath(path), "field not declared in schema"))
	}
	if len(problems) == 0 {
		problems = v.problems(ctx, manifest, existing)
	}
	if len(problems) == 0 {
		return nil
	}
	return apierrors.NewInvalid(kind.GroupKind(), manifest.GetName(), problems)
}

// problems accepts a manifest that is valid alone, or together with the existing object: an apply
// keeps the fields that other managers hold, and drops the rest.
func (v *version) problems(ctx context.Context, manifest, existing *unstructured.Unstructured) field.ErrorList {
	if existing == nil {
		return v.check(ctx, manifest.Object, nil)
	}
	old := v.read(existing.Object)
	alone := v.check(ctx, manifest.Object, old)
	if len(alone) == 0 {
		return nil
	}
	if merged, err := overlay(old, manifest); err == nil && len(v.check(ctx, merged.Object, old)) == 0 {
		return nil
	}
	return alone
}

func overlay(old object, manifest *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	base, err := json.Marshal(old)
	if err != nil {
		return nil, err
	}
	patch, err := manifest.MarshalJSON()
	if err != nil {
		return nil, err
	}
	text, err := jsonpatch.MergePatch(base, patch)
	if err != nil {
		return nil, err
	}
	merged := &unstructured.Unstructured{}
	return merged, merged.UnmarshalJSON(text)
}

// check validates a write of o over old, which is nil for a new object. In an update, a value that
// was invalid already may stay.
func (v *version) check(ctx context.Context, o, old object) field.ErrorList {
	o = v.read(o)
	if v.Subresources != nil && v.Subresources.Status != nil {
		delete(o, "status")
		if status, ok := old["status"]; ok {
			o["status"] = status
		}
	}
	var (
		before     any
		ratcheting []cel.Option
	)
	problems := validation.ValidateCustomResource(nil, o, v.values)
	if old != nil {
		pair := common.NewCorrelatedObject(o, old, &model.Structural{Structural: v.structural})
		before, ratcheting = old, []cel.Option{cel.WithRatcheting(pair)}
		problems = validation.ValidateCustomResourceUpdate(nil, o, old, v.values, validation.WithRatcheting(pair))
	}
	problems = slices.Concat(problems, objectmeta.Validate(ctx, nil, o, v.structural, false), listtype.ValidateListSetsAndMaps(nil, v.structural, o))
	if rules := v.rules(); rules != nil && len(problems) == 0 {
		problems, _ = rules.Validate(ctx, nil, v.structural, o, before, celconfig.RuntimeCELCostBudget, ratcheting...)
	}
	return problems
}
