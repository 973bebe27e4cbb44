package mirror

import (
	"context"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// countPatience is how long a request for history waits for the API server. It is below
// protocol.MaxWatcherWait, so that the asker gets an answer either way.
const countPatience = 2 * time.Second

// History gives a page of past events, without their epoch and watch. It may ask the API server.
func (m *Mirror) History(ctx context.Context, request protocol.HistoryRequest) protocol.History {
	return m.store.History(request.AfterSequence, m.bridge(ctx, request.AfterSequence, request.AfterVersion))
}

// Changes gives a page of past changes with their bodies. It may ask the API server.
func (m *Mirror) Changes(ctx context.Context, request protocol.ChangesRequest) (protocol.Changes, []string) {
	return m.store.Changes(request.After, m.bridge(ctx, request.After, request.AfterVersion))
}

// bridge moves a position to the end of the store's gap around it, if the kind was the same at both.
//
// Two watchers list a kind at different versions, so the position of a quiet kind often lies in a gap
// of the next leader. If no listed object is newer than the position, they all existed then, and
// if the kind had no more objects then, none has been deleted.
func (m *Mirror) bridge(ctx context.Context, sequence, position uint64) uint64 {
	gap, inside := m.store.GapAround(sequence, position)
	if !inside || gap.Newest > position {
		return position
	}
	if m.bridged.Load() == position {
		return gap.To
	}
	ctx, cancel := context.WithTimeout(ctx, countPatience)
	defer cancel()
	if count, err := m.source.CountAt(ctx, position); err != nil || count != gap.Objects {
		return position
	}
	m.bridged.Store(position)
	return gap.To
}
