package sources

import (
	"slices"

	"github.com/crdbus/crdbus/internal/protocol"
)

// route turns the events of one source into keys: here if the source is plain, and in a worker if it
// is routed. Its state is four small machines, which detach resets together.
type route struct {
	protocol.Source
	// index is the source's place in its build's declaration.
	index int
	// tracksOnly is set on the plain route that accompanies a routed For. It keeps track of which objects
	// are claimed or being deleted, and leaves it to the routed one to wake them.
	tracksOnly bool
	// kind is the catalog's record as of the last Refresh.
	kind protocol.Kind

	link    link
	scan    scan
	pending pending
	trouble trouble
}

// wakes reports whether the route's events can yield keys.
func (r *route) wakes() bool { return r.Role != protocol.Requires && r.Role != protocol.Reads }

// link is a route's connection to a feed.
type link struct {
	// feed is the one that the route takes events from. next is the one that the catalog names.
	feed, next *feed
	// kind is the record of the kind as it was when the route joined the feed.
	kind protocol.Kind
	// routedThrough is the last of the feed's events that a worker has routed.
	routedThrough uint64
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

// behind reports whether a routed source has events that no worker has routed yet.
func (r *route) behind() bool { return r.RoutedByWorker && r.link.routedThrough < r.link.feed.sequence }

// interrupted reports whether the route's watch is failing. The watcher mends it with a list before the
// kind is usable again, and the events from that list are all that tell of objects deleted meanwhile.
func (r *route) interrupted() bool {
	return !r.kind.State.Usable() && !r.kind.Missing() && r.kind.UID == r.link.kind.UID
}

// connect moves a route towards a feed, or towards none if next is nil.
func (s *Set) connect(r *route, next *feed) (resync bool) {
	if slices.ContainsFunc(r.trouble.missing, func(ref protocol.Ref) bool { return s.Kind(ref).State.Usable() }) {
		r.trouble.missing = nil
		resync = true
	}
	wasLingering := r.link.state() == lingering
	r.link.next = next
	switch {
	case r.link.feed == next:
		return resync || wasLingering
	case s.mustLinger(r):
		r.scan.cancel() // A resync follows when the route stops lingering.
		return resync
	}
	s.detach(r)
	if next == nil {
		return resync
	}
	next.join(s.name)
	r.link = link{feed: next, next: next, kind: r.kind, routedThrough: next.sequence}
	return true
}

// mustLinger reports whether a route would miss events by leaving its feed now. Only the watcher that
// made a feed can still deliver them.
func (s *Set) mustLinger(r *route) bool {
	return r.link.feed != nil && r.link.feed.watch.Epoch == s.feeds.catalog.Position().Epoch && (r.behind() || r.interrupted())
}

// detach takes a route off its feed. The answer to a request that it has out will be ignored.
func (s *Set) detach(r *route) {
	r.link.feed.leave(s.name)
	r.link, r.scan, r.pending, r.trouble = link{}, scan{}, pending{}, trouble{}
}
