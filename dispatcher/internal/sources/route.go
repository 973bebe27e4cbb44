package sources

import (
	"slices"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// route turns the events of one source into keys: here if the source is plain, and in a worker if it
// is routed. Its position, and the scans that it owes, outlast a change of watch.
type route struct {
	protocol.Source
	// index is the source's place in its build's declaration.
	index int
	// tracksOnly is set on the plain route that accompanies a routed For. It keeps track of which objects
	// are claimed or being deleted, and leaves it to the routed one to wake them.
	tracksOnly bool
	// kind is the catalog's record as of the last Refresh.
	kind protocol.Kind
	// yields says that the source's Go code has asked for a key.
	yields bool
	// lookups has the keys that should not wait for the first scan to tell whose they are.
	lookups map[protocol.Key]struct{}

	link    link
	scan    scan
	pending pending
	trouble trouble
}

// wakes reports whether the route's events can yield keys.
func (r *route) wakes() bool { return r.Role != protocol.Requires && r.Role != protocol.Reads }

// tracks reports whether the route is the one that follows the For kind without Go code.
func (r *route) tracks() bool { return r.Role == protocol.For && !r.RoutedByWorker }

// link is a route's connection to a feed.
type link struct {
	cursor
	// next is the feed that the catalog names.
	next *feed
	// kind is the record of the kind as it was when the route joined its feed.
	kind protocol.Kind
}

// linkState moves from detached to following when the watcher serves the kind, and back when it stops.
// It passes through lingering if the old feed still has something to say.
type linkState uint8

const (
	detached linkState = iota
	following
	lingering
)

func (l *link) state() linkState {
	switch l.feed {
	case nil:
		return detached
	case l.next:
		return following
	}
	return lingering
}

// behind reports whether the route has changes to fetch, or to have a worker route.
func (r *route) behind() bool { return r.wakes() && r.link.behind() }

// hasPosition reports whether the route has a position that must outlast a change of leader. One whose
// CRD has been deleted keeps it until the last deletions are routed.
func (r *route) hasPosition() bool {
	return r.link.placed || (r.link.uid != r.kind.UID && r.behind())
}

// interrupted reports whether the route's watch is failing. The watcher mends it with a list before the
// kind is usable again, and the events from that list are all that tell of objects deleted meanwhile.
func (r *route) interrupted() bool {
	return !r.kind.State.Usable() && !r.kind.Missing() && r.kind.UID == r.link.kind.UID
}

// connect moves a route towards a feed, or towards none if next is nil. It asks for a resync when the
// kind arrives, and when the route has no position from which to replay.
func (s *Set) connect(r *route, next *feed) (resync bool) {
	if slices.ContainsFunc(r.trouble.missing, func(ref protocol.Ref) bool { return s.Kind(ref).State.Usable() }) {
		r.trouble.missing = nil
		resync = true
	}
	r.link.next = next
	switch {
	case next != nil && r.link.feed == next:
		arrived := !r.link.placed
		r.link.placed = true
		return resync || arrived
	case s.mustLinger(r):
		return resync
	}
	s.detach(r)
	known := r.link.knows(r.kind)
	if !r.link.placed || (next != nil && !known) {
		r.link.cursor, r.scan, r.trouble = cursor{}, scan{}, trouble{}
	}
	if next == nil {
		return resync
	}
	r.link.next, r.link.kind = next, r.kind
	resumes := r.link.join(next, r.kind, s.name)
	return resync || !known || (r.wakes() && !resumes)
}

// followToEnd is for a route whose CRD was deleted around the time that the watcher or the dispatcher was
// replaced. It joins the watch that saw the objects go, and then lingers until it has replayed that.
func (s *Set) followToEnd(r *route) {
	if !r.hasPosition() || !r.wakes() || r.link.uid == r.kind.UID {
		return
	}
	last, kind := s.feeds.lastFeedOf(r.link.uid, r.Ref.Version)
	if last == nil || last == r.link.feed {
		return
	}
	s.detach(r)
	r.link.placed = true // Or it would join at the feed's end.
	r.link.join(last, kind, s.name)
	r.link.kind, r.link.placed = kind, false
}

// mustLinger reports whether a route's feed still has something to say, such as the last deletions of
// a kind that has gone. A former watcher's feed delivers nothing, but such a route stays on it while the
// new watcher may yet learn of the kind's end.
func (s *Set) mustLinger(r *route) bool {
	if s.feeds.isFormer(r.link.feed) {
		return s.feeds.provisional && !r.link.placed && r.hasPosition()
	}
	return r.link.feed != nil && (r.behind() || r.interrupted())
}

// detach takes a route off its feed. The answer to a request that it has out will be ignored.
func (s *Set) detach(r *route) {
	r.link.leave(s.name)
	r.link.next, r.pending = nil, pending{}
	r.scan.startOver()
	r.trouble.failures, r.trouble.retryAt = 0, time.Time{}
}
