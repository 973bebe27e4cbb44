package watches

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

var _ protocol.ObjectServer = (*Set)(nil)

// TryGet answers a Get if that takes no waiting, and otherwise refuses it.
func (s *Set) TryGet(read *protocol.Read) (protocol.Answer, []string) {
	w, matcher, _ := s.prepare(read)
	if w == nil {
		return protocol.Answer{Refused: true}, nil
	}
	id := s.identify(w, read)
	answer, bodies := w.store.TryGet(read, matcher)
	answer.Watch = id
	return answer, bodies
}

// Read answers or refuses a Get or a List. Its error says why a malformed read was refused.
func (s *Set) Read(ctx context.Context, read *protocol.Read) (protocol.Answer, []string, error) {
	w, matcher, err := s.prepare(read)
	if err != nil {
		return protocol.Answer{Refused: true}, nil, err
	} else if w == nil {
		// The reader's record of the kind is another watcher's, or is about to change.
		return protocol.Answer{Refused: true, Delay: protocol.DelayListing}, nil, nil
	}
	id := s.identify(w, read)
	answer, bodies := w.mirror.Read(ctx, read, matcher)
	answer.Watch = id
	return answer, bodies, nil
}

// identify names the watch that answers a read. What the reader has cached of any other watch means
// nothing to this one, and is taken off the read.
func (s *Set) identify(w *watch, read *protocol.Read) protocol.WatchID {
	id := protocol.WatchID{Epoch: s.epoch.Load(), Count: w.number}
	if read.Cached.Watch != id {
		read.Cached = protocol.Cached{}
	}
	return id
}

// prepare finds the watch that can answer a read, which is nil if there is none or the read is
// malformed. The matcher decides which of the watch's objects the reader gets.
func (s *Set) prepare(read *protocol.Read) (*watch, document.Matcher, error) {
	s.fence.Hear(read.Fence)
	matcher, err := document.Compile(read.Kind, read.Filter)
	if err != nil {
		return nil, matcher, fmt.Errorf("%w: %w", protocol.ErrMalformed, err)
	}
	return s.runningFor(read.Kind, read.UID), matcher, nil
}

// Flush waits until every store that serves the marks' resources has seen them, so that the floors
// which it gives hold up no read. It gives none for a mark that was not seen in time.
func (s *Set) Flush(ctx context.Context, flush protocol.Flush) (flushed protocol.Flushed) {
	deadline := time.Now().Add(protocol.MaxWatcherWait)
	for _, mark := range flush.Marks {
		flushed.Floors.Raise(mark.GroupResource(), s.floorOf(ctx, deadline, mark))
	}
	return flushed
}

// floorOf gives a version at which any store has the writes of a mark, or zero. The answer to a
// deletion has no version, so only a store that has seen the deletion can give one.
func (s *Set) floorOf(ctx context.Context, deadline time.Time, mark protocol.Mark) uint64 {
	var seenAt uint64
	for _, w := range s.versionsOf(mark.GroupResource()) {
		version, inTime := w.store.AwaitMark(ctx, time.Until(deadline), mark)
		if !inTime {
			return 0
		}
		seenAt = cmp.Or(seenAt, version)
	}
	if len(mark.Gone) == 0 {
		return mark.Version
	}
	return seenAt
}

// Keys describes a page of a watch's objects.
func (s *Set) Keys(request protocol.KeysRequest) protocol.KeysPage {
	switch w := s.identified(request.Watch); {
	case w == nil:
		return protocol.KeysPage{Refused: true}
	case len(request.Keys) > 0:
		return w.store.KeysOf(request.Keys)
	default:
		return w.store.Keys(request.After)
	}
}

// History gives a page of a watch's past events, those from before this epoch included.
func (s *Set) History(ctx context.Context, request protocol.HistoryRequest) protocol.History {
	w := s.identified(request.Watch)
	if w == nil {
		return protocol.History{Expired: true}
	}
	history := w.mirror.History(ctx, request)
	for i := range history.Events {
		history.Events[i].Epoch = request.Watch.Epoch
		history.Events[i].Watch = w.number
	}
	return history
}

// Changes gives the bodies of a watch's past changes.
func (s *Set) Changes(ctx context.Context, request protocol.ChangesRequest) (protocol.Changes, []string) {
	if w := s.identified(request.Watch); w != nil {
		return w.mirror.Changes(ctx, request)
	}
	return protocol.Changes{Expired: true}, nil
}

// PostIndex takes the index values that a worker computed.
func (s *Set) PostIndex(values protocol.IndexValues) {
	if w := s.runningFor(values.Kind, values.UID); w != nil {
		w.store.PostIndex(values.Index, values.Entries)
	}
}

// runningFor returns nil if no watch of that very CRD is running.
func (s *Set) runningFor(kind protocol.KindID, uid types.UID) *watch {
	for _, w := range s.versionsOf(kind.GroupResource()) {
		if w.kind.KindID == kind && w.kind.UID == uid {
			return w
		}
	}
	return nil
}

// identified returns nil for a watch that has been forgotten, or that belongs to another epoch.
func (s *Set) identified(id protocol.WatchID) *watch {
	if id.Epoch != s.epoch.Load() {
		return nil
	}
	return s.numbered(id.Count)
}
