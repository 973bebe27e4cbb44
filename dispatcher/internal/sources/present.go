package sources

import (
	"slices"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/routing"
)

func changeOf(event *protocol.Event) routing.Change {
	return routing.Change{Object: &event.Object, Old: event.Old, Gone: event.Type == protocol.Deleted}
}

func changeTo(object *protocol.Object) routing.Change { return routing.Change{Object: object} }

// present puts one change through a plain route. cause has the fields that all its wake-ups share.
func (s *Set) present(b *Build, r *route, change routing.Change, cause protocol.Wake, keys Keys, now time.Time) {
	if !b.rules.Covers(change.Object.Namespace) {
		return
	}
	var room [2]protocol.Wake // No change yields more, so the common path allocates nothing.
	if r.Role != protocol.For {
		for _, wake := range b.rules.AppendWakes(room[:0], r.Role, change, cause) {
			s.wake(wake, keys, now)
		}
		return
	}

	object := change.Object
	if object.Deleting && !change.Gone {
		s.deleting.put(object.Key, struct{}{}, s.feeds.lastScan)
	} else {
		delete(s.deleting, object.Key)
	}
	if b.Claim != nil {
		change = b.recallOld(change)
		s.trackClaim(b, change, keys)
	}
	wakes := b.rules.AppendWakes(room[:0], protocol.For, change, cause)
	if len(wakes) > 0 && !r.tracksOnly {
		keys.Wake(wakes[0], now)
		return
	}
	finished := keys.Observe(*object, change.Gone, now)
	if finished {
		s.Unfollow(object.Key)
	}
}

// wake takes a key that a source yielded. Nothing is queued for a kind that cannot have objects, since
// its arrival causes a resync.
func (s *Set) wake(wake protocol.Wake, keys Keys, now time.Time) {
	wake, admitted := s.Admit(wake)
	if admitted && (wake.Gone || !s.kindAbsent()) {
		keys.Wake(wake, now)
	}
}

// Admit reports whether a key is within the namespaces and claim of some build, and adds to the wake-up
// by which value it is claimed.
func (s *Set) Admit(wake protocol.Wake) (_ protocol.Wake, admitted bool) {
	if wake.UID != "" && wake.Claimed == (protocol.Claimed{}) && s.allClaim() {
		// An older worker checks an object against its claim, but does not say by which value. The object
		// may just have left the claim, so its key must run even if no build claims it now.
		wake.Claimed.Kept = true
	}
	for _, b := range s.builds {
		if !b.rules.Admits(wake.Key) {
			continue
		}
		// A key that its own object woke has been checked against the claim already.
		if wake.UID != "" || b.takesAny(wake.Key) {
			return wake, true
		}
		if member, ok := b.claim.members[wake.Key]; ok && (!admitted || wake.Claimed.Path == "") {
			wake.Claimed, admitted = b.claimedAs(member.value), true
		}
	}
	// Until every build has scanned, nobody can tell. Audience decides when the key's turn comes. A
	// resync needs no such care, since the scan of the For kind will present the key too.
	undecided := !wake.Resync && !s.informed() && slices.ContainsFunc(s.builds, func(b *Build) bool { return b.rules.Admits(wake.Key) })
	return wake, admitted || undecided
}

// allClaim reports whether every build has a claim.
func (s *Set) allClaim() bool {
	return !slices.ContainsFunc(s.builds, func(b *Build) bool { return b.Claim == nil })
}

// sweep forgets the objects that a completed scan of the For kind did not meet.
func (s *Set) sweep(b *Build, scan uint64) {
	s.deleting.sweep(scan, b.rules.Covers)
	b.claim.members.sweep(scan, b.rules.Covers)
	if shared := b.claim.shared; shared != nil {
		shared.unclaimed.sweep(scan, b.rules.Covers)
	}
}
