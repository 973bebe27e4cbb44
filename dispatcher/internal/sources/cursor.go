package sources

import (
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/protocol"
)

// position is a resourceVersion up to which a kind's changes are known, with the kind's checksum at it.
// The version is zero if there is none.
type position struct {
	version  uint64
	checksum protocol.Checksum
}

// positionIn gives the position that a pulse has for one of its watches.
func positionIn(pulse *protocol.Pulse, watch uint64) position {
	return position{pulse.Versions[watch], pulse.Checksums[watch]}
}

// cursor is how far one reader has come through a kind's changes. Within a watch it counts sequences.
// It also keeps a position, which means the same to every watcher and dispatcher.
//
// A cursor takes an event only if it is the next. Otherwise it falls behind, and is brought up to date
// from the watcher's history. So the reader sees each change in order, whatever the bus loses.
type cursor struct {
	// placed says that the reader has followed the kind, of the CRD with this uid, since it last arrived.
	placed bool
	uid    types.UID

	// feed is nil between watches. Every change up to sequence, and so up to reached, has been taken from it.
	feed     *feed
	sequence uint64
	reached  position
	// earlier is the position that was reached with earlier watches, until this one gives a position too.
	earlier position
	// resuming says that the watcher has yet to tell where in this watch the earlier position lies.
	resuming bool
	// stalledAt is when the reader first asked for history that it has not had, or zero.
	stalledAt time.Time
}

func cursorAt(stored protocol.KindPosition) cursor {
	return cursor{placed: true, uid: stored.UID, earlier: position{stored.Version, stored.Checksum}}
}

func (c *cursor) position(ref protocol.Ref) protocol.KindPosition {
	latest := c.latest()
	return protocol.KindPosition{Ref: ref, UID: c.uid, Version: latest.version, Checksum: latest.checksum}
}

func (c *cursor) latest() position {
	if c.reached.version != 0 {
		return c.reached
	}
	return c.earlier
}

func (c *cursor) knows(kind protocol.Kind) bool { return c.placed && c.uid == kind.UID }

// join puts the cursor on a feed. It reports false if it has no position to resume from, and so starts
// at the feed's end.
func (c *cursor) join(feed *feed, kind protocol.Kind, controller string) (resumes bool) {
	feed.join(controller)
	if c.knows(kind) && c.earlier.version > 0 {
		c.feed, c.resuming = feed, true
		return true
	}
	*c = cursor{placed: true, uid: kind.UID, feed: feed, sequence: feed.sequence, reached: feed.reached}
	return false
}

// leave takes the cursor off its feed, and keeps its position.
func (c *cursor) leave(controller string) {
	c.feed.leave(controller)
	*c = cursor{placed: c.placed, uid: c.uid, earlier: c.latest()}
}

func (c *cursor) behind() bool { return c.feed != nil && (c.resuming || c.sequence < c.feed.sequence) }

// take moves past an event if it is the next, and reports whether it was.
func (c *cursor) take(event *protocol.Event) bool {
	if !c.feed.is(event.WatchID()) || c.resuming || event.Sequence != c.sequence+1 {
		return false
	}
	c.reach(event.Sequence, position{event.Through, event.Checksum})
	return true
}

// hear moves the position of a cursor that is up to date, so that a quiet kind's does not grow old.
func (c *cursor) hear(pulse *protocol.Pulse) {
	if c.feed == nil || c.resuming || c.feed.watch.Epoch != pulse.Catalog.Epoch {
		return
	}
	if sequence, live := pulse.Sequences[c.feed.watch.Count]; live && sequence == c.sequence {
		c.reach(sequence, positionIn(pulse, c.feed.watch.Count))
	}
}

// reach replaces an earlier position even by a lower one. The watcher has accepted that position by then,
// so its own is lower only if the kind is the same at both.
func (c *cursor) reach(sequence uint64, at position) {
	if at.version != 0 && sequence >= c.sequence && at.version >= c.reached.version {
		c.reached, c.earlier = at, position{}
	}
	c.sequence = max(c.sequence, sequence)
}

// askHistory gives the request for the changes that come next.
func (c *cursor) askHistory(now time.Time) protocol.HistoryRequest {
	if c.stalledAt.IsZero() {
		c.stalledAt = now
	}
	return protocol.HistoryRequest{
		Watch: c.feed.watch, AfterSequence: c.sequence, AfterVersion: c.earlier.version, AfterChecksum: c.earlier.checksum,
	}
}

// replay passes on the changes of a page that have not been taken meanwhile, and moves past the page.
func (c *cursor) replay(page *protocol.History, present func(*protocol.Event)) {
	for i := range page.Events {
		if event := &page.Events[i]; event.Sequence > c.sequence {
			present(event)
		}
	}
	c.pass(page.Sequence, position{page.Version, page.Checksum}, page.Expired)
}

// pass moves past an answer from the history. If that had expired, a resync stands in for every change
// so far, and the position may go down, as it does when etcd is restored.
func (c *cursor) pass(sequence uint64, at position, expired bool) {
	if expired {
		if c.earlier.version == 0 && sequence <= c.sequence {
			sequence = c.feed.sequence // The watcher has forgotten the watch, so asking again would be no use.
		}
		c.reached, c.earlier = position{}, position{}
	}
	c.resuming, c.stalledAt = false, time.Time{}
	c.reach(sequence, at)
}
