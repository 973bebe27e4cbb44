package sources

import (
	"slices"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/routing"
)

// Build is one executable's declaration of a controller, with the state of its sources.
type Build struct {
	protocol.Controller
	rules routing.Rules
	// routes starts with one that follows the For kind without Go code.
	routes []*route

	// isNew says that no key is known to have run on the build, and the resync for that is yet to be asked for.
	isNew bool

	gate gate
	// opened says that the gate has been other than closed. From then on, older builds give way to this one.
	opened bool
	// waitsFor lists the missing kinds among those that the build requires.
	waitsFor []protocol.Ref

	claim claimState
}

// gate says which keys a build can take.
type gate uint8

const (
	// closed lets only deletions pass, because a required kind is missing or the build is refused.
	closed gate = iota
	// settling is closed, and holds the build's scans too. The watcher is about to serve one of its
	// kinds, which may cause a resync, so waiting spares every key a second run.
	settling
	open
)

// Kind is the record of the build's For kind.
func (b *Build) Kind() protocol.Kind { return b.rules.Kind }

// Open reports whether the build can take any key, and not only deletions.
func (b *Build) Open() bool { return b.gate == open }

// WaitsFor lists the missing kinds that keep the build from being Open.
func (b *Build) WaitsFor() []protocol.Ref { return b.waitsFor }

// Refusal says why the build's claim does not stand, or is "". A refused build gets no work.
func (b *Build) Refusal() string { return b.claim.refusal }

// KindGone reports whether the build's kind has gone, and every event of it has been routed.
func (b *Build) KindGone() bool {
	return b.Kind().Missing() &&
		!slices.ContainsFunc(b.routes, func(r *route) bool { return r.Role == protocol.For && r.link.state() != detached })
}

// Builds lists the controller's builds, oldest first. The result is valid until they change.
func (s *Set) Builds() []*Build { return s.builds }

// Newest is the build that sets the controller's policies, or nil if there is none.
func (s *Set) Newest() *Build {
	if len(s.builds) == 0 {
		return nil
	}
	return s.builds[len(s.builds)-1]
}

// AddBuild adds a build. It follows no kind until claims have been arranged and the set refreshed.
func (s *Set) AddBuild(spec protocol.Controller, claimedSince time.Time) *Build {
	b := &Build{
		Controller: spec, rules: routing.Rules{Namespaces: spec.Namespaces, Claim: spec.Claim},
		claim: claimState{since: claimedSince, members: scanned[member]{}},
	}
	for i, source := range spec.Sources {
		if source.Role == protocol.For && source.RoutedByWorker {
			b.routes = append(b.routes, &route{Source: protocol.Source{Role: protocol.For, Ref: source.Ref}, tracksOnly: true})
		}
		b.routes = append(b.routes, &route{Source: source, index: i})
	}
	for _, older := range s.builds {
		b.backdateClaim(older.Claim, older.claim.since)
	}
	s.place(b, s.positions())
	s.builds = append(s.builds, b)
	s.orderBuilds()
	s.Learn(spec.Finalizers)
	s.feeds.wantsStale = true
	return b
}

// RemoveBuild removes a build. Claims must then be arranged again.
func (s *Set) RemoveBuild(b *Build) {
	for _, r := range b.routes {
		s.detach(r)
	}
	s.builds = slices.DeleteFunc(s.builds, func(other *Build) bool { return other == b })
	s.feeds.wantsStale = true
}

// Record is what should be stored of a controller that has a build.
func (s *Set) Record() protocol.ControllerRecord {
	newest := s.Newest()
	return protocol.ControllerRecord{Controller: newest.Controller, ClaimedSince: newest.claim.since, Finalizers: s.Finalizers()}
}

// Restore takes a stored Record, and reports whether it added a build or a finalizer. The stored build
// is added even if a worker has declared another, since its absence may mean a rollback.
func (s *Set) Restore(record *protocol.ControllerRecord) (added bool) {
	if !slices.ContainsFunc(s.builds, func(b *Build) bool { return b.Digest == record.Digest }) {
		s.AddBuild(record.Controller, record.ClaimedSince)
		added = true
	}
	for _, b := range s.builds {
		b.backdateClaim(record.Claim, record.ClaimedSince)
	}
	s.Backdate(&record.Controller)
	learned := s.Learn(record.Finalizers)
	return added || learned
}

func (s *Set) refreshBuild(b *Build) (resync bool) {
	b.waitsFor = nil
	missing, aboutToBeServed := false, false
	for _, r := range b.routes {
		// Workers use a kind while the watcher is still listing it.
		existed := r.link.placed || (r.kind.UID != "" && !r.kind.Missing())
		r.kind = s.Kind(r.Ref)
		// A write can land as its kind goes, and no watch need ever tell of that object or its end.
		if existed && r.kind.Missing() && r.wakes() && r.Role != protocol.For {
			resync = true
		}
		s.followToEnd(r)
		if r.kind.Missing() || b.claim.refusal != "" {
			r.link.placed = false
		}
		feed := s.feedFor(b, r)
		// A singleton is shown every object when it begins to serve.
		if s.connect(r, feed) || (b.isNew && r.link.placed && b.Singleton == "") {
			resync = true
		}
		switch {
		case feed != nil:
		case r.kind.State.Usable():
			aboutToBeServed = true
		case r.Role.Gates():
			missing = true
			if r.kind.State != protocol.Unknown && !slices.Contains(b.waitsFor, r.Ref) {
				b.waitsFor = append(b.waitsFor, r.Ref)
			}
		}
	}
	b.rules.Kind, b.isNew = b.routes[0].kind, false
	switch {
	case aboutToBeServed:
		b.gate = settling
	case missing || b.claim.refusal != "":
		b.gate = closed
	default:
		b.gate = open
	}
	b.opened = b.opened || b.gate != closed
	return resync
}

// survey has the build learn again which objects it claims, and which are being deleted.
func (b *Build) survey() {
	if r := b.routes[0]; r.link.placed {
		r.scan.request(surveyScan, "")
	}
}

// feedFor gives the feed that a route should follow, or nil. A build with a claim cannot use the events
// of its kind until they carry the claim's field.
func (s *Set) feedFor(b *Build, r *route) *feed {
	if b.claim.refusal != "" || (r.Role == protocol.For && b.Claim != nil && !slices.Contains(r.kind.Paths, b.Claim.Path)) {
		return nil
	}
	return s.feeds.feedOf(r.kind)
}
