package sources

import (
	"slices"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Supersedes reports whether older builds give way to this one for every key that it may have. One
// that has lacked a required kind since it came leaves them at work. A singleton stays with its worker,
// whichever build that runs.
func (b *Build) Supersedes() bool { return b.opened && b.claim.refusal == "" && b.Singleton == "" }

// Superseded reports whether a build gives way to a newer one.
func (s *Set) Superseded(b *Build) bool {
	return slices.ContainsFunc(s.builds[slices.Index(s.builds, b)+1:], (*Build).Supersedes)
}

// Backdate takes another declaration of a build, which may be earlier than those that are known.
// It reports whether it was, so that the builds may have changed places.
func (s *Set) Backdate(spec *protocol.Controller) (earlier bool) {
	for _, b := range s.builds {
		if b.Digest == spec.Digest && spec.DeclaredAt.Before(b.DeclaredAt) {
			b.DeclaredAt, earlier = spec.DeclaredAt, true
		}
	}
	s.orderBuilds()
	return earlier
}

func (s *Set) orderBuilds() {
	slices.SortStableFunc(s.builds, func(a, b *Build) int { return a.DeclaredAt.Compare(b.DeclaredAt) })
}

// OnlyClaimedBy lists, in order, the objects that a build claims and no other does.
func (s *Set) OnlyClaimedBy(b *Build) (keys []protocol.Key) {
	for key := range b.claim.members {
		if b.claims(key) && !slices.ContainsFunc(s.builds, func(other *Build) bool { return other != b && other.claims(key) }) {
			keys = append(keys, key)
		}
	}
	slices.SortFunc(keys, protocol.Key.Compare)
	return keys
}
