package sources

import (
	"slices"
	"strings"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Audience is a set of a controller's builds. It is valid until the builds change. Its text has one
// letter for each build, so that equal sets are equal values.
type Audience string

// Everyone is the audience that has every build.
const Everyone Audience = ""

const (
	included = 'y'
	excluded = 'n'
)

// Includes reports whether a build is in an audience.
func (s *Set) Includes(audience Audience, b *Build) bool {
	return audience == Everyone || audience[slices.Index(s.builds, b)] == included
}

// Candidate is a key that is due to run.
type Candidate struct {
	Key     protocol.Key
	Claimed protocol.Claimed
	Gone    bool
}

// Audience gives the builds that may have a key now. It is the newest of the first of these that there are:
//
//  1. The builds that claim the object as it is.
//  2. The builds that claim the value which it last had for this controller. They have work to undo.
//  3. Every build, if the object still carries the controller's finalizer, or it is not known how the
//     key came to be the controller's.
//
// A build that is told to reconcile an object which it does not claim undoes the controller's work on
// it. So the audience is empty, and the key waits, while a build that claims it may still turn up: until
// each build has scanned, and until allHeard says that every live worker has introduced itself.
// wanted is false if the key is no build's, and should be dropped.
func (s *Set) Audience(candidate Candidate, allHeard bool) (_ Audience, wanted bool) {
	key, claimed := candidate.Key, candidate.Claimed
	if audience, found := s.buildsWhere(key, func(b *Build) bool { return b.claims(key) }); found && !s.newerMayClaim(key) {
		return audience, true
	}
	informed := s.informed()
	if audience, found := s.buildsWhere(key, func(b *Build) bool { return b.rules.ClaimsValue(claimed) }); found && (informed || len(s.builds) == 1) {
		return audience, true
	}
	if !informed || !allHeard {
		return Audience(strings.Repeat(string(excluded), len(s.builds))), true
	}
	anyBuild := claimed.Kept || (candidate.Gone && claimed.Path == "")
	return s.buildsWhere(key, func(b *Build) bool { return anyBuild || b.wants(key) })
}

// newerMayClaim reports whether a build that would supersede those that claim a key has yet to learn
// whether it claims the key too.
func (s *Set) newerMayClaim(key protocol.Key) bool {
	for _, b := range slices.Backward(s.builds) {
		if b.claims(key) {
			return false
		}
		if b.Supersedes() && !b.informed() {
			return true
		}
	}
	return false
}

// buildsWhere gives the builds that match, among those that cover the key and are not refused. It leaves
// out those that a newer one of them has superseded.
func (s *Set) buildsWhere(key protocol.Key, matches func(*Build) bool) (_ Audience, found bool) {
	letters, count, olderOpen := make([]byte, 0, 8), 0, false
	for _, b := range s.builds {
		// A build that has lacked a kind since it came yields to an older one that can work.
		yields := !b.opened && olderOpen
		if yields || b.claim.refusal != "" || !b.rules.Covers(key.Namespace) || !matches(b) {
			letters = append(letters, excluded)
			continue
		}
		if b.Singleton == "" {
			for older := range letters {
				letters[older] = excluded
			}
			count = 0
		}
		letters = append(letters, included)
		count++
		olderOpen = olderOpen || b.gate != closed
	}
	if count == len(s.builds) {
		return Everyone, count > 0
	}
	return Audience(letters), count > 0
}
