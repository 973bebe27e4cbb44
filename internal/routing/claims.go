package routing

import (
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Claims reports whether an object of the controller's kind is in the build's namespaces and has one
// of the claimed values. A build with no claim claims every object in its namespaces.
func (r *Rules) Claims(object *protocol.Object) bool {
	return r.Covers(object.Namespace) && (r.Claim == nil || slices.Contains(r.Claim.Values, object.Fields[r.Claim.Path]))
}

// Wants reports whether the build claims an object, or has yet to remove its own finalizer from it.
func (r *Rules) Wants(object *protocol.Object) bool {
	if r.Claims(object) {
		return true
	}
	return r.Covers(object.Namespace) &&
		slices.ContainsFunc(object.Finalizers, func(finalizer string) bool { return slices.Contains(r.Finalizers, finalizer) })
}

// Claimed says why a change concerns the build: the claimed value that the object has or had, or
// else its finalizer. It is zero for a build with no claim.
func (r *Rules) Claimed(change Change) protocol.Claimed {
	if r.Claim == nil {
		return protocol.Claimed{}
	}
	object := change.Object
	if !r.Claims(object) && change.Old != nil && r.Claims(change.Old) {
		object = change.Old
	}
	return protocol.Claimed{Path: r.Claim.Path, Value: object.Fields[r.Claim.Path], Kept: !r.Claims(object)}
}

// ClaimsValue reports whether the build claims the value by which a key was claimed.
func (r *Rules) ClaimsValue(claimed protocol.Claimed) bool {
	return r.Claim != nil && r.Claim.Path == claimed.Path && slices.Contains(r.Claim.Values, claimed.Value)
}

// SameClaim reports whether two builds both have a claim, and it is the same one.
func SameClaim(a, b *protocol.Claim) bool {
	return a != nil && b != nil && a.Path == b.Path && slices.Equal(a.Values, b.Values)
}

// Overlap says why the claims of two controllers on the named kind cannot both stand, or returns "".
// Two builds of one controller never overlap, since they share one queue.
func Overlap(a, b *protocol.Controller, kind string) string {
	if a.Claim == nil || b.Claim == nil || a.Name == b.Name || !shareNamespace(a.Namespaces, b.Namespaces) {
		return ""
	}
	if a.Claim.Path != b.Claim.Path {
		return fmt.Sprintf("controller %s claims %s by %s, but controller %s claims it by %s, so one object could match both",
			a.Name, kind, a.Claim.Path, b.Name, b.Claim.Path)
	}
	taken := sets.New(b.Claim.Values...)
	for _, value := range a.Claim.Values {
		if taken.Has(value) {
			return fmt.Sprintf("controllers %s and %s both claim %s with %s=%q", a.Name, b.Name, kind, a.Claim.Path, value)
		}
	}
	return ""
}

func shareNamespace(a, b []string) bool {
	return len(a) == 0 || len(b) == 0 || sets.New(a...).HasAny(b...)
}
