package sources

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Checkpoint gives the sources' part of the controller's checkpoint.
func (s *Set) Checkpoint() protocol.Checkpoint {
	checkpoint := protocol.Checkpoint{
		Controller: s.name, Builds: slices.Clone(s.awaited.Builds), DeclaredAt: map[string]time.Time{}, Sources: s.positions(),
	}
	maps.Copy(checkpoint.DeclaredAt, s.awaited.DeclaredAt)
	for _, b := range s.builds {
		checkpoint.Builds = append(checkpoint.Builds, b.Digest)
		checkpoint.DeclaredAt[b.Digest] = b.DeclaredAt
	}
	for _, kind := range s.follows.kinds {
		if kind.placed {
			checkpoint.Followed = append(checkpoint.Followed, kind.position(kind.ref))
		}
	}
	return checkpoint
}

// positions includes those of the awaited builds.
func (s *Set) positions() []protocol.SourcePosition {
	positions := slices.Clone(s.awaited.Sources)
	for _, b := range s.builds {
		for i, r := range b.routes {
			if !r.hasPosition() {
				continue
			}
			position := protocol.SourcePosition{
				KindPosition: r.link.position(r.Ref), Missing: slices.Clone(r.trouble.missing),
				SourceState: protocol.SourceState{
					Digest: b.Digest, Route: i, Role: r.Role, ClaimPath: b.claimPath(r), Yields: r.yields,
					Resync: r.scan.owed() == resyncScan || !r.trouble.repairAt.IsZero(), Sweep: r.scan.owed() == sweepScan,
				},
			}
			if !r.wakes() {
				position.Version, position.Checksum = 0, 0
			}
			positions = append(positions, position)
		}
	}
	return positions
}

// claimPath is the field that a route needs in each event, or "".
func (b *Build) claimPath(r *route) string {
	if b.Claim == nil || r.Role != protocol.For {
		return ""
	}
	return b.Claim.Path
}

// Resume takes every source back to where an earlier leader left it, and calls off the resyncs that
// were asked for only for want of that. The set must then be refreshed. The kinds that keys follow
// wait for RestoreInterests and InterestsRestored.
func (s *Set) Resume(checkpoint *protocol.Checkpoint) {
	s.awaited = protocol.Checkpoint{
		Builds: slices.Clone(checkpoint.Builds), DeclaredAt: maps.Clone(checkpoint.DeclaredAt), Sources: slices.Clone(checkpoint.Sources),
	}
	for _, b := range s.builds {
		s.place(b, checkpoint.Sources)
	}
	s.orderBuilds()
	for _, position := range checkpoint.Followed {
		kind := s.followed(position.Ref)
		kind.leave(s.name)
		kind.cursor, kind.awaitsInterests = cursorAt(position), true
	}
}

// Checkpointed reports whether a build that has not been added ran under the last leader, and so is not new.
func (s *Set) Checkpointed(digest string) bool { return slices.Contains(s.awaited.Builds, digest) }

// StopAwaitingBuilds says that the checkpoint's builds which no worker has declared are gone.
func (s *Set) StopAwaitingBuilds() { s.awaited = protocol.Checkpoint{} }

// place gives a build's routes their positions. A new build needs a resync, but that shows no deletion.
// So it also starts from the oldest position that another build has in the same source. A build that is
// not new gets its age back, so the builds must then be put in order.
func (s *Set) place(b *Build, positions []protocol.SourcePosition) {
	b.isNew = !s.Checkpointed(b.Digest)
	if declaredAt, known := s.awaited.DeclaredAt[b.Digest]; known && declaredAt.Before(b.DeclaredAt) {
		b.DeclaredAt = declaredAt
	}
	delete(s.awaited.DeclaredAt, b.Digest)
	for i, r := range b.routes {
		s.detach(r)
		r.link.cursor, r.scan = cursor{}, scan{}
		suitable := slices.DeleteFunc(slices.Clone(positions), func(p protocol.SourcePosition) bool {
			if !b.isNew {
				return p.Digest != b.Digest || p.Route != i
			}
			return p.Ref != r.Ref || p.Role != r.Role || (b.claimPath(r) != "" && p.ClaimPath != b.claimPath(r))
		})
		if len(suitable) > 0 {
			r.resume(slices.MinFunc(suitable, func(p, q protocol.SourcePosition) int { return cmp.Compare(p.Version, q.Version) }))
		}
	}
	s.awaited.Builds = slices.DeleteFunc(s.awaited.Builds, func(digest string) bool { return digest == b.Digest })
	s.awaited.Sources = slices.DeleteFunc(s.awaited.Sources, func(p protocol.SourcePosition) bool { return p.Digest == b.Digest })
}

func (r *route) resume(position protocol.SourcePosition) {
	r.link.cursor = cursorAt(position.KindPosition)
	r.yields, r.trouble.missing = position.Yields, slices.Clone(position.Missing)
	switch {
	case position.Resync:
		r.scan.request(resyncScan, "")
	case position.Sweep && r.tracks():
		r.scan.request(sweepScan, "")
	case r.tracks():
		r.scan.request(surveyScan, "")
	}
}
