// Package routing turns a change to an object into the keys that it wakes. The dispatcher applies
// it to the feed's events, and a worker to the events that pass a controller's predicates. It guarantees:
//
//   - Both get the same keys from the same change, because this is the only copy of the rules.
//   - An object that changes hands wakes both its old and its new owner or claimant.
//   - An object outside a build's namespaces wakes nothing.
//
// It keeps no state and does no I/O.
package routing

import (
	"slices"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Change is one event, or one object that a scan presents.
type Change struct {
	// Object is the latest state that is known. For a deletion it is the last one.
	Object *protocol.Object
	// Old is the state before. It is nil if there was none, or if it would be routed like Object.
	Old *protocol.Object
	// Gone says that the object no longer exists.
	Gone bool
}

// Rules is what routing needs to know of one build of a controller.
type Rules struct {
	// Kind is the controller's For kind.
	Kind protocol.Kind
	// Namespaces is empty for the whole cluster.
	Namespaces []string
	// Claim is nil if the build takes every object of its kind. Otherwise, each object of that kind
	// must have the value at the claim's path in its Fields.
	Claim *protocol.Claim
	// Finalizers are those by which the build keeps an object that it no longer claims.
	Finalizers []string
}

// AppendWakes adds the wake-ups that a change to a kind in the given role causes. Each is a copy of
// cause with the key filled in. Only For and Owns yield any: the keys of Watches come from Go code.
func (r *Rules) AppendWakes(wakes []protocol.Wake, role protocol.Role, change Change, cause protocol.Wake) []protocol.Wake {
	if !r.Concerns(role, change) {
		return wakes
	}
	object := change.Object
	switch role {
	case protocol.For:
		cause.Key, cause.UID, cause.Generation, cause.Gone = object.Key, object.UID, object.Generation, change.Gone
		cause.Claimed = r.Claimed(change)
		wakes = append(wakes, cause)
	case protocol.Owns:
		wakes = r.appendOwner(wakes, object, cause)
		if change.Old != nil && change.Old.Owner != object.Owner {
			wakes = r.appendOwner(wakes, change.Old, cause)
		}
	default:
	}
	return wakes
}

// Concerns reports whether the build should hear of a change at all. It hears once more of an object
// that has just left its claim, so that it can undo its work.
func (r *Rules) Concerns(role protocol.Role, change Change) bool {
	if !r.Covers(change.Object.Namespace) {
		return false
	}
	return role != protocol.For || r.Wants(change.Object) || (change.Old != nil && r.Claims(change.Old))
}

// Covers reports whether a namespace is in the build's scope. Cluster-scoped objects always are.
func (r *Rules) Covers(namespace string) bool {
	return namespace == "" || len(r.Namespaces) == 0 || slices.Contains(r.Namespaces, namespace)
}

// Admits reports whether the build may be given a key, as far as the key alone can tell.
func (r *Rules) Admits(key protocol.Key) bool { return ValidKey(key) && r.Covers(key.Namespace) }

// ValidKey reports whether a key is short enough to be queued. It need not name an object: a
// controller that reconciles everything at once often uses the empty key, or only a namespace.
func ValidKey(key protocol.Key) bool {
	return len(key.Namespace)+len(key.Name) <= protocol.MaxKeyBytes
}

// appendOwner adds the child's controlling owner, if that is of the controller's kind.
func (r *Rules) appendOwner(wakes []protocol.Wake, child *protocol.Object, cause protocol.Wake) []protocol.Wake {
	owner := child.Owner
	if owner.Name == "" || owner.Kind != r.Kind.Kind || owner.Group != r.Kind.Group {
		return wakes
	}
	cause.Key = protocol.Key{Name: owner.Name}
	if r.Kind.Namespaced {
		if child.Namespace == "" {
			return wakes // Kubernetes lets no namespaced object own a cluster-scoped one.
		}
		cause.Namespace = child.Namespace
	}
	if !ValidKey(cause.Key) {
		return wakes
	}
	return append(wakes, cause)
}
