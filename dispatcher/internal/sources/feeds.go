package sources

import (
	"maps"
	"slices"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Catalog is the dispatcher's copy of the watcher's kind records.
type Catalog interface {
	Lookup(protocol.Ref) protocol.Kind
	Position() protocol.Position
}

// Feeds knows how far each of the watcher's watches has come, and which controllers listen to it.
// All Sets share one.
type Feeds struct {
	catalog Catalog
	byWatch map[protocol.WatchID]*feed
	// eventsSeen counts the events of all watches, and each gap as one more.
	eventsSeen uint64
	// lastScan numbers the scans of all controllers.
	lastScan uint64
	// wanted is the last result of Wants, and wantsStale says that a Set has changed since.
	wanted     []protocol.Want
	wantsStale bool
}

// feed is the part of the watcher's feed that comes from one watch.
type feed struct {
	watch    protocol.WatchID
	sequence uint64
	// lastEvent is what eventsSeen became at this feed's last event or gap.
	lastEvent uint64
	// listeners names the controllers that use the feed, oldest first. uses counts how often each does.
	listeners []string
	uses      map[string]int
}

// NewFeeds returns a Feeds that knows no watch.
func NewFeeds(catalog Catalog) *Feeds {
	return &Feeds{catalog: catalog, byWatch: map[protocol.WatchID]*feed{}}
}

// EventsSeen rises with every event, and whenever events may have been lost.
func (f *Feeds) EventsSeen() uint64 { return f.eventsSeen }

// Listeners names the controllers that must be told of a watch's events and gaps.
func (f *Feeds) Listeners(watch protocol.WatchID) []string {
	if feed := f.byWatch[watch]; feed != nil {
		return feed.listeners
	}
	return nil
}

// Start notes where the watches of a whole catalog stand. Their earlier events are not missed, because
// a source that begins to follow a watch scans its kind.
func (f *Feeds) Start(pulse protocol.Pulse) {
	for number, sequence := range pulse.Sequences {
		f.feedAt(protocol.WatchID{Epoch: pulse.Catalog.Epoch, Count: number}, sequence)
	}
}

// Event takes an event's place in its watch. It reports whether the event is new, and whether some
// before it were lost.
func (f *Feeds) Event(event *protocol.Event) (isNew, gap bool) {
	feed := f.feedAt(event.WatchID(), event.Sequence-1)
	if event.Sequence <= feed.sequence {
		return false, false
	}
	gap = event.Sequence != feed.sequence+1
	f.advance(feed, event.Sequence)
	return true, gap
}

// Pulse gives the watches whose last events were lost, and forgets those that have ended.
func (f *Feeds) Pulse(pulse protocol.Pulse) (gaps []protocol.WatchID) {
	epoch := pulse.Catalog.Epoch
	for _, number := range slices.Sorted(maps.Keys(pulse.Sequences)) {
		sequence := pulse.Sequences[number]
		feed := f.feedAt(protocol.WatchID{Epoch: epoch, Count: number}, sequence)
		if sequence > feed.sequence {
			f.advance(feed, sequence)
			gaps = append(gaps, feed.watch)
		}
	}
	maps.DeleteFunc(f.byWatch, func(watch protocol.WatchID, feed *feed) bool {
		_, live := pulse.Sequences[watch.Count]
		return len(feed.listeners) == 0 && (watch.Epoch != epoch || !live)
	})
	return gaps
}

func (f *Feeds) advance(feed *feed, sequence uint64) {
	f.eventsSeen++
	feed.sequence, feed.lastEvent = sequence, f.eventsSeen
}

// feedAt gives a watch's feed, and starts it at a sequence if it is new.
func (f *Feeds) feedAt(watch protocol.WatchID, sequence uint64) *feed {
	if f.byWatch[watch] == nil {
		f.byWatch[watch] = &feed{watch: watch, sequence: sequence, uses: map[string]int{}}
	}
	return f.byWatch[watch]
}

// feedOf is nil unless the watcher serves the kind.
func (f *Feeds) feedOf(kind protocol.Kind) *feed {
	if kind.Watch == 0 || !kind.State.Usable() {
		return nil
	}
	return f.feedAt(protocol.WatchID{Epoch: f.catalog.Position().Epoch, Count: kind.Watch}, 0)
}

// A nil feed stands for a kind that is not watched, so the methods below accept one.

func (f *feed) is(watch protocol.WatchID) bool { return f != nil && f.watch == watch }

func (f *feed) join(controller string) {
	if f == nil {
		return
	}
	f.uses[controller]++
	if f.uses[controller] == 1 {
		f.listeners = append(f.listeners, controller)
	}
}

func (f *feed) leave(controller string) {
	if f == nil {
		return
	}
	f.uses[controller]--
	if f.uses[controller] == 0 {
		delete(f.uses, controller)
		// An event can end an interest while the caller of Listeners is still going through the old slice.
		f.listeners = slices.DeleteFunc(slices.Clone(f.listeners), func(name string) bool { return name == controller })
	}
}
