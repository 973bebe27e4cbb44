package sources

import (
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/protocol"
)

// cursor is how far one reader has come through a kind's changes. Within a watch it counts sequences.
// It also keeps a resourceVersion, its position, which means the same to every watcher and dispatcher.
//
// A cursor takes an event only if it is the next. Otherwise it falls behind, and is brought up to date
// from the watcher's history. So the reader sees each change in order, whatever the bus loses.
type cursor struct {
	// placed says that the reader has followed the kind, of the CRD with this uid, since it last arrived.
	placed bool
	uid    types.UID

	// feed is nil between watches. Every change up to sequence, and so up to version, has been taken from it.
	feed              *feed
	sequence, version uint64
	// floor is the position that was reached with earlier watches, until this one has passed it too.
	floor uint64
	// resuming says that the watcher has yet to tell where in this watch the floor lies.
	resuming bool
	// stalledAt is when the reader first asked for history that it has not had, or zero.
	stalledAt time.Time
}

func cursorAt(position protocol.KindPosition) cursor {
	return cursor{placed: true, uid: position.UID, floor: position.Version}
}

func (c *cursor) position(ref protocol.Ref) protocol.KindPosition {
	return protocol.KindPosition{Ref: ref, UID: c.uid, Version: max(c.floor, c.version)}
}

func (c *cursor) knows(kind protocol.Kind) bool { return c.placed && c.uid == kind.UID }

// join puts the cursor on a feed. It reports false if it has no position to resume from, and so starts
// at the feed's end.
func (c *cursor) join(feed *feed, kind protocol.Kind, controller string) (resumes bool) {
	feed.join(controller)
	if c.knows(kind) && c.floor > 0 {
		c.feed, c.resuming = feed, true
		return true
	}
	*c = cursor{placed: true, uid: kind.UID, feed: feed, sequence: feed.sequence, version: feed.version}
	return false
}

// leave takes the cursor off its feed, and keeps its position.
func (c *cursor) leave(controller string) {
	c.feed.leave(controller)
	*c = cursor{placed: c.placed, uid: c.uid, floor: max(c.floor, c.version)}
}

func (c *cursor) behind() bool { return c.feed != nil && (c.resuming || c.sequence < c.feed.sequence) }

// take moves past an event if it is the next, and reports whether it is news. It is not if a watcher
// that lags repeats what its predecessor published.
func (c *cursor) take(event *protocol.Event) (news bool) {
	if !c.feed.is(event.WatchID()) || c.resuming || event.Sequence != c.sequence+1 {
		return false
	}
	news = event.Through == 0 || event.Through > c.floor
	c.reach(event.Sequence, event.Through)
	return news
}

// hear moves the position of a cursor that is up to date, so that a quiet kind's does not grow old.
func (c *cursor) hear(pulse *protocol.Pulse) {
	if c.feed == nil || c.resuming || c.feed.watch.Epoch != pulse.Catalog.Epoch {
		return
	}
	if sequence, live := pulse.Sequences[c.feed.watch.Count]; live && sequence == c.sequence {
		c.reach(sequence, pulse.Versions[c.feed.watch.Count])
	}
}

func (c *cursor) reach(sequence, version uint64) {
	c.sequence, c.version = max(c.sequence, sequence), max(c.version, version)
	if c.version >= c.floor {
		c.floor = 0
	}
}

// askHistory gives the request for the changes that come next.
func (c *cursor) askHistory(now time.Time) protocol.HistoryRequest {
	if c.stalledAt.IsZero() {
		c.stalledAt = now
	}
	return protocol.HistoryRequest{Watch: c.feed.watch, AfterSequence: c.sequence, AfterVersion: c.floor}
}

// replay passes on the changes of a page that have not been taken meanwhile, and moves past the page.
func (c *cursor) replay(page *protocol.History, present func(*protocol.Event)) {
	for i := range page.Events {
		if event := &page.Events[i]; event.Sequence > c.sequence {
			present(event)
		}
	}
	c.pass(page.Sequence, page.Version, page.Expired)
}

// pass moves past an answer from the history. If that had expired, a resync stands in for every change
// so far, and the position may go down, as it does when etcd is restored.
func (c *cursor) pass(sequence, version uint64, expired bool) {
	c.resuming, c.stalledAt = false, time.Time{}
	if expired {
		c.version, c.floor = 0, 0
		sequence = max(sequence, c.feed.sequence)
	}
	c.reach(sequence, version)
}

// readObjects must precede a read of the watcher's objects. A watcher that lags shows them as they were
// before the floor, so the changes that it has yet to publish are news again.
func (c *cursor) readObjects() { c.floor = 0 }
