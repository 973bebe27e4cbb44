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

	change, left := s.track(b, change, keys)
	wakes := b.rules.AppendWakes(room[:0], protocol.For, change, cause)
	// Workers do not remember which objects were claimed, so even a route that only tracks wakes one that has left the claim.
	if len(wakes) > 0 && (!r.tracksOnly || left) {
		keys.Wake(wakes[0], now)
		return
	}
	s.observe(change, keys, now)
}

// presentQuietly takes an object of the For kind that is not known to have changed.
func (s *Set) presentQuietly(b *Build, object *protocol.Object, keys Keys, now time.Time) {
	if !b.rules.Covers(object.Namespace) {
		return
	}
	change, left := s.track(b, changeTo(object), keys)
	if left {
		keys.Wake(b.rules.AppendWakes(nil, protocol.For, change, protocol.Wake{})[0], now)
		return
	}
	s.observe(change, keys, now)
}

// track notes whether an object of the For kind is being deleted, and whose it is. It reports whether
// the object has left the build's claim with no event to say so.
func (s *Set) track(b *Build, change routing.Change, keys Keys) (_ routing.Change, left bool) {
	if object := change.Object; object.Deleting && !change.Gone {
		s.deleting.put(object.Key, struct{}{}, s.feeds.lastScan)
	} else {
		delete(s.deleting, object.Key)
	}
	if b.Claim != nil {
		change, left = b.recallOld(change)
		s.trackClaim(b, change, keys)
	}
	return change, left
}

func (s *Set) observe(change routing.Change, keys Keys, now time.Time) {
	finished := keys.Observe(*change.Object, change.Gone, now)
	if finished {
		s.Unfollow(change.Object.Key)
	}
}

// wake takes a key that a source yielded. Nothing is queued for a kind that cannot have objects, since
// its arrival causes a resync.
func (s *Set) wake(wake protocol.Wake, keys Keys, now time.Time) {
	wake, admitted := s.Admit(wake)
	if admitted && (wake.Gone || !s.KindAbsent()) {
		keys.Wake(wake, now)
	}
}

// Admit reports whether a key is within the namespaces and claim of some build, and adds to the wake-up
// by which value it is claimed.
func (s *Set) Admit(wake protocol.Wake) (_ protocol.Wake, admitted bool) {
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
	if undecided {
		s.LookUp(wake.Key)
	}
	return wake, admitted || undecided
}

// sweep follows a completed scan of the For kind. The objects that it did not meet have gone unnoticed.
// Those that the controller is known to have had get the run that a deletion is owed.
func (s *Set) sweep(b *Build, scan uint64, purpose purpose, keys Keys, now time.Time) {
	var wakes []protocol.Wake
	for key, member := range b.claim.members {
		if member.scan < scan {
			wakes = append(wakes, protocol.Wake{Key: key, Claimed: b.claimedAs(member.value)})
		}
	}
	slices.SortFunc(wakes, func(a, b protocol.Wake) int { return a.Compare(b.Key) })
	if b.Kind().GroupResource() == s.Newest().Kind().GroupResource() {
		wakes = append(wakes, keys.Unmet(scan)...)
	}
	for _, wake := range wakes {
		if b.rules.Covers(wake.Namespace) && (!wake.Resync || purpose >= sweepScan) {
			keys.Wake(wake, now)
		}
	}
	s.deleting.sweep(scan, b.rules.Covers)
	b.claim.members.sweep(scan, b.rules.Covers)
	if shared := b.claim.shared; shared != nil {
		shared.unclaimed.sweep(scan, b.rules.Covers)
	}
}
