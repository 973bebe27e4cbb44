// Package crdchange judges a change to a CustomResourceDefinition by what it would lose.
//
// A change is refused when a stored object would lose or misread data, or when another owner's copy
// of the CRD would lose a field or a version. If the objects cannot be listed, it is refused when
// any object could. Everything else is accepted, with a warning where objects stop being valid.
//
// The answers come from the API server's own pruning, defaulting and validation. Objects are read a
// page at a time, and nothing is written. Messages have a bounded length, and name objects and
// fields but never values.
package crdchange

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/dynamic"
)

const maxFindingsShown = 10

type definition = apiextensionsv1.CustomResourceDefinition

// Change is the replacement of one definition by another.
type Change struct {
	// Live is the CRD as the API server has it, with its status.
	Live *apiextensionsv1.CustomResourceDefinition
	// Proposed is what it would become.
	Proposed *apiextensionsv1.CustomResourceDefinition
	// Owner is the owner that makes the change, if any. The other owners' copies are protected.
	Owner string
	// Force turns a refusal into a warning.
	Force bool
	// Rewritten, if set, returns a stored object as the change's author will leave it, or nil if the
	// author answers for the object.
	Rewritten func(stored *unstructured.Unstructured) *unstructured.Unstructured
}

// Between returns the change from one CRD to another, for a caller that has them as JSON.
func Between(live, proposed *unstructured.Unstructured) (Change, error) {
	change := Change{Live: &definition{}, Proposed: &definition{}}
	err := errors.Join(
		runtime.DefaultUnstructuredConverter.FromUnstructured(live.Object, change.Live),
		runtime.DefaultUnstructuredConverter.FromUnstructured(proposed.Object, change.Proposed))
	if err != nil {
		return Change{}, fmt.Errorf("not a valid CustomResourceDefinition: %w", err)
	}
	apiextensionsv1.SetDefaults_CustomResourceDefinitionSpec(&change.Proposed.Spec)
	return change, nil
}

// LossError refuses a change.
type LossError struct {
	// Losses each name a version and a field, and the objects or owners that would lose it.
	Losses []string
}

func (e *LossError) Error() string { return "the change would lose data: " + Summarize(e.Losses) }

// Judge returns a *LossError if the change must be refused, and otherwise what its author should
// know. It lists the kind's objects when a schema, a version or the conversion strategy changes.
func Judge(ctx context.Context, objects dynamic.Interface, change Change) (warnings []string, err error) {
	proposed := change.Proposed.DeepCopy()
	apiextensionsv1.SetDefaults_CustomResourceDefinitionSpec(&proposed.Spec)
	if equality.Semantic.DeepEqual(change.Live.Spec, proposed.Spec) {
		return nil, nil
	}
	if conflicts := Conflicts(change.Live, proposed); len(conflicts) > 0 && isEstablished(change.Live) {
		return nil, fmt.Errorf("%s, which Kubernetes does not allow", Summarize(conflicts))
	}
	before, err := compile(change.Live)
	if err != nil {
		return nil, err
	}
	after, err := compile(proposed)
	if err != nil {
		return nil, err
	}

	losses, warnings := judgeObjects(ctx, objects, before, after, change.Rewritten)
	if ctx.Err() != nil {
		return nil, fmt.Errorf("checking its objects: %w", ctx.Err())
	}
	ownersLosses, ownersWarnings, err := judgeOwners(before, after, change.Owner)
	if err != nil {
		return nil, err
	}
	losses = slices.Concat(losses, ownersLosses)
	warnings = slices.Concat(warnings, ownersWarnings)
	switch {
	case len(losses) == 0:
		return warnings, nil
	case change.Force:
		return append(warnings, "forced, although "+Summarize(losses)), nil
	}
	return nil, &LossError{Losses: losses}
}

// Conflicts returns the ways in which two definitions are not of the same kind of object.
func Conflicts(live, proposed *apiextensionsv1.CustomResourceDefinition) []string {
	var conflicts []string
	if was, is := live.Spec.Scope, proposed.Spec.Scope; was != is {
		conflicts = append(conflicts, fmt.Sprintf("spec.scope changes from %s to %s", was, is))
	}
	if was, is := live.Spec.Names.Kind, proposed.Spec.Names.Kind; was != is {
		conflicts = append(conflicts, fmt.Sprintf("spec.names.kind changes from %s to %s", was, is))
	}
	return conflicts
}

// Summarize joins the first few findings, and counts the rest.
func Summarize(findings []string) string {
	if extra := len(findings) - maxFindingsShown; extra > 0 {
		return fmt.Sprintf("%s; and %d more", strings.Join(findings[:maxFindingsShown], "; "), extra)
	}
	return strings.Join(findings, "; ")
}

func isEstablished(crd *definition) bool {
	return apihelpers.IsCRDConditionTrue(crd, apiextensionsv1.Established)
}

// neverServed reports whether the API server has declined to establish the CRD, as it does when the
// names are taken or the CA bundle is invalid. Such a CRD has no objects.
func neverServed(crd *definition) bool {
	established := apihelpers.FindCRDCondition(crd, apiextensionsv1.Established)
	return established == nil || (established.Status != apiextensionsv1.ConditionTrue && established.Reason != "Installing")
}

// IsStored reports whether objects of a live CRD may be stored in the named version.
func IsStored(crd *apiextensionsv1.CustomResourceDefinition, version string) bool {
	storage, _ := apihelpers.GetCRDStorageVersion(crd) // With none, the name is empty.
	return version == storage || apihelpers.IsStoredVersion(crd, version)
}
