// Package sources turns the watcher's events into the keys of each controller, and knows which of a
// controller's builds may have which key. It guarantees:
//
//   - Each change is presented, in order, to every source of its kind: from the feed, or else from the
//     watcher's history. Only if that lacks it too is a resync asked for. Replicas that route one
//     source at once keep the order of each object's changes.
//   - A Checkpoint says how far each source has come, so that another leader can Resume from there.
//   - A scan presents every object that exists throughout it, and never an older state than an event has.
//   - An object goes to the builds that claim it. Another gets it only to clean up, when none does.
//   - Of two controllers whose claims overlap, the one that claimed first keeps its objects.
//
// It does no I/O and reads no clock. Nothing in it is safe for concurrent use.
package sources

import (
	"slices"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// maxFinalizers bounds what is remembered of a controller that invents a finalizer for each object.
const maxFinalizers = 32

// Keys is the queue that a Set feeds.
type Keys interface {
	// Wake asks for a run of a key.
	Wake(wake protocol.Wake, now time.Time)
	// Resync asks for a run of a key at low priority, because its wake-ups may have been lost.
	Resync(key protocol.Key, trace string, now time.Time)
	// Observe takes news of an object that is no reason for a run, and reports whether its key is finished with.
	Observe(object protocol.Object, gone bool, now time.Time) (finished bool)
	// StopWaiting ends a key's timer and its wait for kinds, because the object is no longer the controller's.
	StopWaiting(key protocol.Key)
	// Unmet gives wake-ups for the keys whose objects have not been heard of since a scan began.
	Unmet(scan uint64) []protocol.Wake
	// Reconsider says that a key's Audience may have changed, and ReconsiderAll that any key's may have.
	Reconsider(key protocol.Key)
	ReconsiderAll()
}

// Set is the sources of one controller. A method whose result is named resync reports that wake-ups
// may have been lost, and the caller must then call Resync.
type Set struct {
	name  string
	feeds *Feeds
	// builds are in order of arrival.
	builds  []*Build
	follows follows
	// awaited has the builds of the last leader's checkpoint that have not been added, with their positions.
	awaited protocol.Checkpoint
	// deleting has the objects that have a deletionTimestamp.
	deleting   scanned[struct{}]
	finalizers []string
	// rivals are the other controllers that share the kind by claims.
	rivals []string
}

// NewSet returns the sources of a controller that has no build yet.
func NewSet(controller string, feeds *Feeds) *Set {
	return &Set{name: controller, feeds: feeds, follows: newFollows(), deleting: scanned[struct{}]{}}
}

// Close stops following every kind.
func (s *Set) Close() {
	for len(s.builds) > 0 {
		s.RemoveBuild(s.builds[0])
	}
	for key := range s.follows.byKey {
		s.Unfollow(key)
	}
	s.InterestsRestored()
}

// Kind gives the current record of a kind.
func (s *Set) Kind(ref protocol.Ref) protocol.Kind { return s.feeds.catalog.Lookup(ref) }

// Deleting reports whether a key's object has a deletionTimestamp.
func (s *Set) Deleting(key protocol.Key) bool {
	_, ok := s.deleting[key]
	return ok
}

// LatestScan is the number of the last scan that has begun.
func (s *Set) LatestScan() uint64 { return s.feeds.lastScan }

// Finalizers are those that the controller is known to put on its objects. The result is not to be changed.
func (s *Set) Finalizers() []string { return slices.Clip(s.finalizers) }

// Learn adds to the Finalizers, and reports whether any was new. Claims must then be arranged again.
func (s *Set) Learn(finalizers []string) (learned bool) {
	for _, finalizer := range finalizers {
		if len(s.finalizers) < maxFinalizers && !slices.Contains(s.finalizers, finalizer) {
			s.finalizers = append(s.finalizers, finalizer)
			learned = true
		}
	}
	return learned
}

// Refresh connects the sources to their kinds as the catalog now has them, and sets each build's gate.
// kindWent reports that the controller's own kind has just ceased to exist.
func (s *Set) Refresh() (resync, kindWent bool) {
	existed := s.KindUsable() || slices.ContainsFunc(s.builds, func(b *Build) bool { return b.routes[0].link.placed })
	for _, b := range s.builds {
		if s.refreshBuild(b) {
			resync = true
		}
	}
	return resync, existed && s.KindAbsent()
}

// KindUsable reports whether the controller's kind was usable at the last Refresh.
func (s *Set) KindUsable() bool {
	return slices.ContainsFunc(s.builds, func(b *Build) bool { return b.Kind().State.Usable() })
}

// KindAbsent reports whether no object of the controller's kind can exist.
func (s *Set) KindAbsent() bool {
	return !slices.ContainsFunc(s.builds, func(b *Build) bool { return b.Kind().State != protocol.Absent })
}

// Open reports whether some build can take any key, and not only deletions.
func (s *Set) Open() bool { return slices.ContainsFunc(s.builds, (*Build).Open) }

// Gated reports whether no build is open, and a missing kind is the reason.
func (s *Set) Gated() bool {
	return !s.Open() && slices.ContainsFunc(s.builds, func(b *Build) bool { return len(b.waitsFor) > 0 })
}

// Resync has every source present all of its kind's objects again.
func (s *Set) Resync(trace string) { s.resyncWhere(trace, (*route).wakes) }

// ResyncPeriodically is Resync for when no change has been missed. The For kind then yields every key
// that stands for an object, and only a handler can yield others. So the other kinds are left alone,
// unless their handlers have asked for keys.
func (s *Set) ResyncPeriodically() {
	s.resyncWhere("", func(r *route) bool { return r.Role == protocol.For || (r.Role == protocol.Watches && r.yields) })
}

func (s *Set) resyncWhere(trace string, matches func(*route) bool) {
	for _, b := range s.builds {
		for _, r := range b.routes {
			if r.link.placed && matches(r) {
				r.scan.request(resyncScan, trace)
			}
		}
	}
}

// Survey has every build look for the keys whose objects have gone. It runs no other key.
func (s *Set) Survey() {
	for _, b := range s.builds {
		b.survey()
	}
}

// Resyncing reports whether a resync is still under way.
func (s *Set) Resyncing() bool {
	return slices.ContainsFunc(s.builds, func(b *Build) bool {
		return slices.ContainsFunc(b.routes, func(r *route) bool { return r.scan.owed() == resyncScan })
	})
}

// Event takes a change that Feeds has accepted. A source that is routed, or has missed an earlier
// change, only falls behind. Advance then asks a worker to route the changes, or the watcher for them.
func (s *Set) Event(event *protocol.Event, keys Keys, now time.Time) {
	for _, b := range s.builds {
		for _, r := range b.routes {
			if !r.RoutedByWorker && r.wakes() && r.link.take(event) {
				r.pending.noteEvent(event.Object.Key)
				s.present(b, r, changeOf(event), protocol.Wake{Trace: event.Trace}, keys, now)
			}
		}
	}
	for _, kind := range s.follows.kinds {
		if !kind.awaitsInterests && kind.take(event) {
			kind.wakeFor(event, keys, now)
		}
	}
}
