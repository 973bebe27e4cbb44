package sources

import (
	"slices"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/routing"
)

// maxLookups keeps a request for the longest keys under the bus's payload limit.
const maxLookups = 256

// claimState is where a build's claim stands. It is not used if the build has none.
type claimState struct {
	// since is when the controller first made this claim.
	since time.Time
	// shared is nil, and refusal says why, if an older claim overlaps this one.
	shared  *sharedKind
	refusal string
	// members has the objects that the build claims, or keeps by its finalizer.
	members scanned[member]
}

// member is the index of an object's value among those of the claim, or keptByFinalizer.
type member int

const keptByFinalizer member = -1

// backdateClaim makes a build's claim as old as an earlier one of its controller that is the same.
func (b *Build) backdateClaim(claim *protocol.Claim, since time.Time) {
	if routing.SameClaim(b.Claim, claim) && !since.IsZero() && (b.claim.since.IsZero() || since.Before(b.claim.since)) {
		b.claim.since = since
	}
}

// takesAny reports whether the build's claim has no say over a key. A key with no name stands for no
// object, so no claim can filter it.
func (b *Build) takesAny(key protocol.Key) bool { return b.Claim == nil || key.Name == "" }

// claims reports whether the build claims a key's object as it was last seen.
func (b *Build) claims(key protocol.Key) bool {
	if b.takesAny(key) {
		return true
	}
	member, ok := b.claim.members[key]
	return ok && member.value != keptByFinalizer
}

// wants reports whether the build claims a key's object, or keeps it by its finalizer.
func (b *Build) wants(key protocol.Key) bool {
	_, isMember := b.claim.members[key]
	return isMember || (b.takesAny(key) && b.rules.Covers(key.Namespace))
}

func (b *Build) claimedAs(member member) protocol.Claimed {
	if member == keptByFinalizer {
		return protocol.Claimed{Kept: true}
	}
	return protocol.Claimed{Path: b.Claim.Path, Value: b.Claim.Values[member]}
}

// recallOld fills in the old object of a change that has none, as in the scan after lost events. Only
// memory then tells that the object has left the claim, and that the build has work to undo.
func (b *Build) recallOld(change routing.Change) (_ routing.Change, left bool) {
	member, ok := b.claim.members[change.Object.Key]
	left = change.Old == nil && ok && member.value != keptByFinalizer && !b.rules.Claims(change.Object)
	if left {
		change.Old = &protocol.Object{Key: change.Object.Key, Fields: map[string]string{b.Claim.Path: b.Claim.Values[member.value]}}
	}
	return change, left
}

// trackClaim notes whose an object of the For kind now is.
func (s *Set) trackClaim(b *Build, change routing.Change, keys Keys) {
	object, key := change.Object, change.Object.Key
	before, wasMember := b.claim.members[key]
	wanted := b.rules.Wants(object)
	if wanted && !change.Gone {
		index := slices.Index(b.Claim.Values, object.Fields[b.Claim.Path])
		b.claim.members.put(key, member(index), s.feeds.lastScan)
	} else {
		delete(b.claim.members, key)
	}
	if after, isMember := b.claim.members[key]; isMember != wasMember || after.value != before.value {
		keys.Reconsider(key)
	}
	// Another build may want it. One that has yet to scan cannot tell.
	if !wanted && !slices.ContainsFunc(s.builds, func(other *Build) bool { return other != b && (other.wants(key) || !other.informed()) }) {
		keys.StopWaiting(key)
		s.Unfollow(key)
	}
	if shared := b.claim.shared; shared != nil {
		shared.track(change, s.feeds.lastScan)
	}
}

// informed reports whether the build knows which objects it claims, or will not learn it by waiting.
func (b *Build) informed() bool {
	r := b.routes[0]
	return b.Claim == nil || r.scan.completed || b.claim.refusal != "" || (!r.link.placed && !b.Kind().State.Usable())
}

// LookUp has the builds that are not informed ask the watcher whose a key is, ahead of their scans.
func (s *Set) LookUp(key protocol.Key) {
	for _, b := range s.builds {
		r := b.routes[0]
		if b.informed() || b.wants(key) || len(r.lookups) == maxLookups {
			continue
		}
		if r.lookups == nil {
			r.lookups = map[protocol.Key]struct{}{}
		}
		r.lookups[key] = struct{}{}
	}
}

func (s *Set) informed() bool {
	return !slices.ContainsFunc(s.builds, func(b *Build) bool { return !b.informed() })
}

// MayWant reports whether some build wants a key, or is in a scan that may show that it does.
func (s *Set) MayWant(key protocol.Key) bool {
	return slices.ContainsFunc(s.builds, func(b *Build) bool { return b.wants(key) || b.routes[0].scan.owed() != noScan })
}
