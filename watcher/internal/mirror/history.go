package mirror

import (
	"context"
	"sync"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/watcher/internal/store"
)

// These two together are below protocol.MaxWatcherWait, so that whoever asked for history gets an answer.
const (
	// positionPatience is how long a request waits for a check of a store that has not reached its position.
	positionPatience = 800 * time.Millisecond
	// pastPatience is how long the API server has to tell how a kind was at a past version.
	pastPatience = 2 * time.Second
)

// History gives a page of past events, without their epoch and watch. It may ask the API server.
func (m *Mirror) History(ctx context.Context, request protocol.HistoryRequest) protocol.History {
	from, ok := m.cursorOf(ctx, request)
	if !ok {
		return protocol.History{Refused: true}
	}
	return m.store.History(from)
}

// Changes gives a page of past changes with their bodies, packed. It may ask the API server.
func (m *Mirror) Changes(ctx context.Context, request protocol.ChangesRequest) (protocol.Changes, []string) {
	from, ok := m.cursorOf(ctx, protocol.HistoryRequest{
		Watch: request.Watch, AfterSequence: request.After, AfterVersion: request.AfterVersion, AfterChecksum: request.AfterChecksum,
	})
	if !ok {
		return protocol.Changes{Refused: true}, nil
	}
	page, bodies := m.store.Changes(from, request.Share)
	page.Pack(bodies)
	return page, bodies
}

// cursorOf finds out what the store needs to know in order to judge a request's position, and reports
// whether it could. A position that the store has not reached is either that of a watcher which was
// further ahead, or from before a restore of etcd. A check tells which.
func (m *Mirror) cursorOf(ctx context.Context, request protocol.HistoryRequest) (_ store.Cursor, ok bool) {
	from := store.Cursor{
		Sequence: request.AfterSequence, Checksum: request.AfterChecksum,
		Position: protocol.Floor{Epoch: request.Watch.Epoch, Version: request.AfterVersion},
	}
	if !m.store.AwaitPosition(ctx, floorPatience, from) {
		m.checks.ask(from.Position)
		if !m.store.AwaitPosition(ctx, positionPatience, from) {
			return from, false
		}
	}
	if !m.store.InGap(from) {
		return from, true
	}
	ctx, cancel := context.WithTimeout(ctx, pastPatience)
	defer cancel()
	past, ok := m.checksumAt(ctx, request.AfterVersion)
	if past.searched != nil {
		// The asker's position moves on with the answer, so no later watcher would search there.
		select {
		case <-past.searched:
		case <-ctx.Done():
		}
	}
	switch {
	case !past.known:
	case past.checksum == from.Checksum:
		from.Past = store.PastConfirmed
	default:
		from.Past = store.PastRefuted
	}
	return from, ok
}

// pastChecksums keeps the API server's last answer, since a kind's sources mostly have the same position.
type pastChecksums struct {
	mu   sync.Mutex
	last pastChecksum
}

type pastChecksum struct {
	version  uint64
	checksum protocol.Checksum
	// known is false if the API server cannot tell, as after a compaction, or took too long.
	known bool
	// searched is nil unless the store may have missed an object of that version.
	searched <-chan struct{}
}

// checksumAt asks the API server about a version that the store's lists jumped over, and starts a search
// if it must. It reports false if the server is too busy.
func (m *Mirror) checksumAt(ctx context.Context, version uint64) (_ pastChecksum, ok bool) {
	m.past.mu.Lock()
	defer m.past.mu.Unlock()
	if m.past.last.version == version {
		return m.past.last, true
	}
	past, missed := pastChecksum{version: version}, false
	err := m.source.MetadataAt(ctx, version, func(object protocol.Object) {
		past.checksum += store.ChecksumOf(object.String(), object.ResourceVersion)
		missed = missed || m.store.Missed(version, object)
	})
	if isBusy(err) {
		return pastChecksum{}, false
	}
	past.known = err == nil
	if missed || (err != nil && mayPass(err)) {
		past.searched = m.searches.add(version)
	}
	m.past.last = past
	return past, true
}

// countAt counts the objects that the kind had at a version, if the API server soon tells.
func (m *Mirror) countAt(ctx context.Context, version uint64) (count int, known bool) {
	ctx, cancel := context.WithTimeout(ctx, pastPatience)
	defer cancel()
	count, err := m.source.CountAt(ctx, version)
	return count, err == nil
}
