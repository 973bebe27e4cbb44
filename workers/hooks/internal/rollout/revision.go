// Package rollout decides the steps of a rolling update and spells the ControllerRevisions that
// record them. It does no I/O. Names and contents equal Metacontroller's, so either program can
// finish a rollout that the other began.
package rollout

import (
	"cmp"
	"crypto/sha1" // part of the name format; it protects nothing
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/workers/hooks/internal/merge"
)

const longestPrefix = 212 // leaves room in a name for the dash and the hash

// Claim names a child within its parent's namespace.
type Claim struct {
	schema.GroupKind
	Name string
}

func (c Claim) String() string { return c.Kind + " " + c.Name }

// Patch holds those of the dotted paths that exist in parent.
func Patch(parent map[string]any, paths []string) (map[string]any, error) {
	patch := map[string]any{}
	return patch, Overlay(patch, parent, paths)
}

// Overlay copies the value at each dotted path that exists in source into target.
func Overlay(target, source map[string]any, paths []string) error {
	for _, path := range paths {
		fields := strings.Split(path, ".")
		value, found, err := unstructured.NestedFieldNoCopy(source, fields...)
		if found {
			err = unstructured.SetNestedField(target, value, fields...)
		}
		if err != nil {
			return fmt.Errorf("revisionHistory.fieldPaths: %q crosses a field that is not an object", path)
		}
	}
	return nil
}

// Name is the name of the revision that holds patch.
func Name(parentType schema.GroupResource, parent types.UID, patch map[string]any) string {
	prefix := parentType.Resource + "." + cmp.Or(parentType.Group, "core")
	hash := sha1.Sum(append([]byte(parent), merge.Encode(patch)...)) // see the import
	return fmt.Sprintf("%s-%x", prefix[:min(len(prefix), longestPrefix)], hash)
}

// TypeLabels mark the revisions of every parent of one kind.
func TypeLabels(parentType schema.GroupResource) map[string]string {
	return map[string]string{
		"metacontroller.k8s.io/apiGroup": parentType.Group,
		"metacontroller.k8s.io/resource": parentType.Resource,
	}
}

// PatchOf reads a stored revision's patch.
func PatchOf(revision *unstructured.Unstructured) map[string]any {
	if patch, ok := revision.Object["parentPatch"].(map[string]any); ok {
		return patch
	}
	return map[string]any{}
}

// ClaimsOf reads a stored revision's children.
func ClaimsOf(revision *unstructured.Unstructured) []Claim {
	var claims []Claim
	groups, _ := revision.Object["children"].([]any)
	for _, group := range groups {
		fields, _ := group.(map[string]any)
		apiGroup, _ := fields["apiGroup"].(string)
		kind, _ := fields["kind"].(string)
		names, _, _ := unstructured.NestedStringSlice(fields, "names")
		for _, name := range names {
			claims = append(claims, Claim{schema.GroupKind{Group: apiGroup, Kind: kind}, name})
		}
	}
	return claims
}

// SetClaims replaces a revision's children.
func SetClaims(revision *unstructured.Unstructured, claims []Claim) {
	var kinds []schema.GroupKind
	names := map[schema.GroupKind][]any{}
	for _, claim := range claims {
		if !slices.Contains(kinds, claim.GroupKind) {
			kinds = append(kinds, claim.GroupKind)
		}
		names[claim.GroupKind] = append(names[claim.GroupKind], claim.Name)
	}
	groups := make([]any, len(kinds))
	for i, kind := range kinds {
		groups[i] = map[string]any{"apiGroup": kind.Group, "kind": kind.Kind, "names": names[kind]}
	}
	revision.Object["children"] = groups
	if len(groups) == 0 {
		delete(revision.Object, "children")
	}
}
