package mirror

import (
	"context"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// countPatience is how long the API server has to count a kind's objects. It is below
// protocol.MaxWatcherWait, so that whoever asked for history gets an answer either way.
const countPatience = 2 * time.Second

// History gives a page of past events, without their epoch and watch. It may ask the API server.
func (m *Mirror) History(ctx context.Context, request protocol.HistoryRequest) protocol.History {
	page := m.store.History(request.AfterSequence, request.AfterVersion)
	page.DeletionsMissed = page.DeletionsMissed && !m.bridges(ctx, request.AfterSequence, request.AfterVersion)
	return page
}

// Changes gives a page of past changes with their bodies, packed. It may ask the API server.
func (m *Mirror) Changes(ctx context.Context, request protocol.ChangesRequest) (protocol.Changes, []string) {
	page, bodies := m.store.Changes(request.After, request.AfterVersion, request.Share)
	page.Pack(bodies)
	page.DeletionsMissed = page.DeletionsMissed && !m.bridges(ctx, request.After, request.AfterVersion)
	return page, bodies
}

// bridges reports whether the kind was the same at a position as at the end of the store's gap around it.
//
// Two watchers list a kind at different versions, so the position of a quiet kind often lies in a gap
// of the next leader. If no listed object is newer than the position, they all existed then, and
// if the kind had no more objects then, none has been deleted.
func (m *Mirror) bridges(ctx context.Context, sequence, position uint64) bool {
	gap, inside := m.store.GapAround(sequence, position)
	if !inside || gap.Newest > position {
		return false
	}
	if m.bridged.Load() == position {
		return true
	}
	if count, known := m.countAt(ctx, position); !known || count != gap.Objects {
		return false
	}
	m.bridged.Store(position)
	return true
}

// countAt counts the objects that the kind had at a version, if the API server soon tells.
func (m *Mirror) countAt(ctx context.Context, version uint64) (count int, known bool) {
	ctx, cancel := context.WithTimeout(ctx, countPatience)
	defer cancel()
	count, err := m.source.CountAt(ctx, version)
	return count, err == nil
}
