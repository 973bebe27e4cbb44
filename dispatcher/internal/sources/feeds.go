package sources

import (
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Catalog is the dispatcher's copy of the watcher's kind records.
type Catalog interface {
	Lookup(protocol.Ref) protocol.Kind
	Revision() protocol.CatalogRevision
}

// Feeds knows how far each of the watcher's watches has come, and which controllers listen to it.
// All Sets share one.
type Feeds struct {
	catalog Catalog
	byWatch map[protocol.WatchID]*feed
	// removed has the kinds that are gone, each with the watch that saw its objects go.
	removed []protocol.Kind
	// provisional is that of the last whole catalog.
	provisional bool
	// eventsSeen counts the events of all watches, and each gap and each new watch as one more.
	eventsSeen uint64
	// lastScan numbers the scans of all controllers.
	lastScan uint64
	// scansHeld is the last argument of HoldScans.
	scansHeld bool
	// wanted is the last result of Wants, and wantsStale says that a Set has changed since.
	wanted     []protocol.Want
	wantsStale bool
}

// feed is the part of the watcher's feed that comes from one watch.
type feed struct {
	watch protocol.WatchID
	// sequence is that of the last event that has been heard of. It is beyond every change up to reached.
	sequence uint64
	reached  position
	// lastEvent is what eventsSeen became at this feed's last event or gap.
	lastEvent uint64
	// listeners names the controllers that use the feed, oldest first. uses counts how often each does.
	listeners []string
	uses      map[string]int
}

// NewFeeds returns a Feeds that knows no watch.
func NewFeeds(catalog Catalog) *Feeds {
	return &Feeds{catalog: catalog, byWatch: map[protocol.WatchID]*feed{}, eventsSeen: 1}
}

// HoldScans keeps every scan from going on, or lets them go on again.
func (f *Feeds) HoldScans(held bool) { f.scansHeld = held }

// EventsSeen rises with every event, and whenever events may have been lost. It is never zero.
func (f *Feeds) EventsSeen() uint64 { return f.eventsSeen }

// Listeners names the controllers that must be told of a watch's events.
func (f *Feeds) Listeners(watch protocol.WatchID) []string {
	if feed := f.byWatch[watch]; feed != nil {
		return feed.listeners
	}
	return nil
}

// Start notes where the new watches of a whole catalog stand. Their earlier events are not missed,
// because a source that begins to follow a watch replays its history or scans its kind.
func (f *Feeds) Start(catalog *protocol.Catalog) {
	for number, sequence := range catalog.Sequences {
		if watch := (protocol.WatchID{Epoch: catalog.Catalog.Epoch, Count: number}); f.byWatch[watch] == nil {
			f.feedAt(watch, sequence).reached = positionIn(&catalog.Pulse, number)
		}
	}
	f.removed, f.provisional = nil, catalog.Provisional
	for _, kind := range catalog.Removed {
		f.noteEnd(kind, catalog.Sequences[kind.Watch])
	}
}

// noteEnd takes the last sequence of a removed kind's watch. No later event would show that the last deletions were lost.
func (f *Feeds) noteEnd(kind protocol.Kind, sequence uint64) {
	ended := f.feedAt(f.watchOf(kind), 0)
	ended.sequence = max(ended.sequence, sequence)
	f.removed = append(f.removed, kind)
}

func (f *Feeds) watchOf(kind protocol.Kind) protocol.WatchID {
	return protocol.WatchID{Epoch: f.catalog.Revision().Epoch, Count: kind.Watch}
}

// isFormer reports whether a feed is that of an earlier watcher.
func (f *Feeds) isFormer(feed *feed) bool {
	return feed != nil && feed.watch.Epoch != f.catalog.Revision().Epoch
}

// lastFeedOf gives the feed that ended with the deletion of a CRD, and the kind's last record. The feed
// is nil if the watcher has none.
func (f *Feeds) lastFeedOf(uid types.UID, version string) (*feed, protocol.Kind) {
	for _, kind := range f.removed {
		if kind.UID == uid && kind.Version == version {
			return f.byWatch[f.watchOf(kind)], kind
		}
	}
	return nil, protocol.Kind{}
}

// KindChanged notes when a watch begins to be served, since nothing is known of what changed before,
// and when one ends with its kind.
func (f *Feeds) KindChanged(event protocol.KindEvent) {
	f.feedOf(event.Kind)
	if event.LastWatch != 0 {
		last := event.Kind
		last.Watch, last.Condition = event.LastWatch, protocol.Condition{State: protocol.Terminating}
		f.noteEnd(last, event.LastSequence)
	}
}

// CRDGone counts as a change to the CRDs, for the sake of a run under way that is about to follow one.
func (f *Feeds) CRDGone() {
	if crds := f.feedOf(f.catalog.Lookup(protocol.CRDs.Ref())); crds != nil {
		crds.lastEvent = f.countEvent()
	}
}

// Event takes an event's place in its watch, and reports whether the event is new.
func (f *Feeds) Event(event *protocol.Event) (isNew bool) {
	feed := f.feedAt(event.WatchID(), event.Sequence-1)
	if event.Sequence <= feed.sequence {
		return false
	}
	// A gap may stand for a restore of etcd, after which the old version is too high.
	if event.Through != 0 || event.Sequence != feed.sequence+1 {
		feed.reached = position{event.Through, event.Checksum}
	}
	feed.sequence, feed.lastEvent = event.Sequence, f.countEvent()
	return true
}

// Pulse notes how far each watch has come, and forgets those that have ended.
func (f *Feeds) Pulse(pulse protocol.Pulse) {
	epoch := pulse.Catalog.Epoch
	for number, sequence := range pulse.Sequences {
		feed := f.feedAt(protocol.WatchID{Epoch: epoch, Count: number}, sequence)
		if sequence > feed.sequence {
			feed.sequence, feed.lastEvent = sequence, f.countEvent()
		}
		if sequence == feed.sequence {
			feed.reached = positionIn(&pulse, number)
		}
	}
	maps.DeleteFunc(f.byWatch, func(watch protocol.WatchID, feed *feed) bool {
		_, live := pulse.Sequences[watch.Count]
		return len(feed.listeners) == 0 && (watch.Epoch != epoch || !live)
	})
	f.removed = slices.DeleteFunc(f.removed, func(kind protocol.Kind) bool { return f.byWatch[f.watchOf(kind)] == nil })
}

func (f *Feeds) countEvent() (eventsSeen uint64) {
	f.eventsSeen++
	return f.eventsSeen
}

// feedAt gives a watch's feed, and starts it at a sequence if it is new.
func (f *Feeds) feedAt(watch protocol.WatchID, sequence uint64) *feed {
	if f.byWatch[watch] == nil {
		f.byWatch[watch] = &feed{watch: watch, sequence: sequence, lastEvent: f.countEvent(), uses: map[string]int{}}
	}
	return f.byWatch[watch]
}

// feedOf is nil unless the watcher serves the kind.
func (f *Feeds) feedOf(kind protocol.Kind) *feed {
	if kind.Watch == 0 || !kind.State.Usable() {
		return nil
	}
	return f.feedAt(f.watchOf(kind), 0)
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
