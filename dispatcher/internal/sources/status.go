package sources

import (
	"slices"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Kinds lists the kinds that the controller uses: those that its builds declare, newest build first,
// then those that its keys follow, and then the touched ones that the caller names.
func (s *Set) Kinds(touched []protocol.Ref) (kinds []protocol.KindStatus) {
	add := func(role protocol.Role, ref protocol.Ref) {
		kind := s.Kind(ref)
		listed := func(k protocol.KindStatus) bool {
			return k.KindID == kind.KindID && (k.Role == role || role == protocol.Follows)
		}
		if !slices.ContainsFunc(kinds, listed) {
			kinds = append(kinds, protocol.KindStatus{Role: role, Kind: kind})
		}
	}
	for _, b := range slices.Backward(s.builds) {
		for _, source := range b.Sources {
			add(source.Role, source.Ref)
		}
	}
	var followed []protocol.Ref
	for _, kind := range s.follows.kinds {
		followed = append(followed, kind.ref)
	}
	for _, ref := range slices.SortedFunc(slices.Values(followed), compareRefs) {
		add(protocol.Follows, ref)
	}
	for _, ref := range slices.SortedFunc(slices.Values(touched), compareRefs) {
		add(protocol.Touched, ref)
	}
	return kinds
}

// RoutingError says why one of the build's sources fails, or is "".
func (b *Build) RoutingError() string {
	for _, r := range b.routes {
		if r.trouble.message != "" {
			return "routing " + r.kind.GroupResource().String() + ": " + r.trouble.message
		}
	}
	return ""
}

// Covers reports whether a namespace is in the scope of some build.
func (s *Set) Covers(namespace string) bool {
	return slices.ContainsFunc(s.builds, func(b *Build) bool { return b.rules.Covers(namespace) })
}

// RestingState is the state of a key that has nothing going on: idle if a build wants it, and unclaimed
// if no controller does. ok is false if the key is none of this controller's business.
func (s *Set) RestingState(key protocol.Key) (_ protocol.KeyState, ok bool) {
	if slices.ContainsFunc(s.builds, func(b *Build) bool { return b.wants(key) }) {
		return protocol.KeyIdle, true
	}
	if shared := s.Newest().claim.shared; shared != nil {
		_, ok = shared.unclaimed[key]
	}
	return protocol.KeyUnclaimed, ok
}
