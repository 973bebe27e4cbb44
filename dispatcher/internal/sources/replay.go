package sources

import (
	"slices"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// slowReplay is how long the watcher's history may take to come before status tells of the wait.
const slowReplay = time.Second

// Pulse moves the positions of the sources that have taken every event.
func (s *Set) Pulse(pulse *protocol.Pulse) {
	for _, b := range s.builds {
		for _, r := range b.routes {
			r.link.hear(pulse)
		}
	}
	for _, kind := range s.follows.kinds {
		if !kind.awaitsInterests {
			kind.hear(pulse)
		}
	}
}

// Replayed takes the answer to AskForHistory. page is nil if there was none.
func (s *Set) Replayed(id uint64, page *protocol.History, keys Keys, now time.Time) (resync bool) {
	if n := slices.IndexFunc(s.follows.kinds, func(kind *followedKind) bool { return kind.asked == id }); n >= 0 {
		s.replayFollowed(s.follows.kinds[n], page, keys, now)
		return false
	}
	b, r := s.awaiting(func(p *pending) bool { return p.state == awaitingHistory && p.page == id })
	if r == nil {
		return false
	}
	r.pending.answered()
	if page == nil {
		r.trouble.askAgain(now)
		return false
	}
	r.trouble.failures = 0
	r.link.replay(page, func(event *protocol.Event) {
		s.present(b, r, changeOf(event), protocol.Wake{Trace: event.Trace}, keys, now)
	})
	resync = r.makeUpFor(page.Expired, page.DeletionsMissed)
	// A route that lingered for the sake of these changes may now be free to move.
	moved := s.connect(r, r.link.next)
	return resync || moved
}

// makeUpFor follows an answer from the history, which may lack changes. A scan shows which objects of
// the For kind have gone. But nothing tells whom a deleted object of another kind concerned.
func (r *route) makeUpFor(expired, deletionsMissed bool) (resync bool) {
	if deletionsMissed && r.tracks() {
		r.scan.request(sweepScan, "")
	}
	return expired || (deletionsMissed && r.Role != protocol.For)
}

func (s *Set) replayFollowed(kind *followedKind, page *protocol.History, keys Keys, now time.Time) {
	kind.asked = 0
	if page == nil {
		kind.trouble.askAgain(now)
		return
	}
	kind.trouble = trouble{}
	kind.replay(page, func(event *protocol.Event) { kind.wakeFor(event, keys, now) })
	lost := page.Expired || page.DeletionsMissed
	if lost {
		kind.resyncKeys("", keys, now)
	}
	if lost || len(page.Events) > 0 {
		kind.lastEvent = s.feeds.countEvent()
	}
}

// Replaying lists the kinds whose missed changes the watcher is slow to give.
func (s *Set) Replaying(now time.Time) (kinds []protocol.Kind) {
	add := func(c *cursor, ref protocol.Ref) {
		if !c.behind() || c.stalledAt.IsZero() || now.Sub(c.stalledAt) < slowReplay {
			return
		}
		if kind := s.Kind(ref); !slices.ContainsFunc(kinds, func(other protocol.Kind) bool { return other.KindID == kind.KindID }) {
			kinds = append(kinds, kind)
		}
	}
	for _, b := range s.builds {
		for _, r := range b.routes {
			add(&r.link.cursor, r.Ref)
		}
	}
	for _, kind := range s.follows.kinds {
		add(&kind.cursor, kind.ref)
	}
	return kinds
}
