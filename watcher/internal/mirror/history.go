package mirror

import (
	"context"

	"github.com/crdbus/crdbus/internal/protocol"
)

// History gives a page of past events, without their epoch and watch. It may ask the API server.
func (m *Mirror) History(_ context.Context, _ protocol.HistoryRequest) protocol.History {
	sequence, version := m.store.Progress()
	return protocol.History{Expired: true, Sequence: sequence, Version: version}
}

// Changes gives a page of past changes with their bodies. It may ask the API server.
func (m *Mirror) Changes(_ context.Context, request protocol.ChangesRequest) (protocol.Changes, []string) {
	return m.store.Changes(request.After)
}
