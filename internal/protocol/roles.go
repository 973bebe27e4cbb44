// Package protocol defines what the roles say to each other, and what they store. It guarantees:
//
//   - Every encoded message carries a format version.
//   - A malformed or newer message is an error, never a panic.
//   - It does no I/O and knows no transport. Package bus carries these messages over NATS.
package protocol

import (
	"context"
	"errors"
	"time"
)

// The ways in which a request to another role fails, besides running out of time.
var (
	// ErrInterrupted ends a request whose answer may never come, long before its time-out would.
	ErrInterrupted = errors.New("a connection broke or the leader changed")
	// ErrBusDown says that the request could not have reached anybody.
	ErrBusDown = errors.New("NATS is out of reach")
)

// Watcher is what the other roles ask of the leading watcher. Each call asks once, and gives up
// by itself when no answer comes. Bodies are objects' JSON, as the API server sent it. A request that
// names a watch of an earlier term fails with ErrInterrupted.
type Watcher interface {
	Catalog(context.Context) (Catalog, error)
	Read(context.Context, Read) (_ Answer, bodies []string, _ error)
	Keys(context.Context, KeysRequest) (KeysPage, error)
	History(context.Context, HistoryRequest) (History, error)
	Changes(context.Context, ChangesRequest) (_ Changes, bodies []string, _ error)
	Flush(context.Context, Flush) (Flushed, error)
	PostIndex(context.Context, IndexValues) error
}

// Dispatcher is what a worker asks of the leading dispatcher. Each call asks once, and gives up by
// itself when no answer comes.
type Dispatcher interface {
	// Heartbeat waits up to timeout. Its error tells a missing bus, ErrBusDown, from a missing dispatcher.
	Heartbeat(_ context.Context, _ Heartbeat, timeout time.Duration) (HeartbeatReply, error)
	// Report is safe to repeat. A Verdict with an error asks for a heartbeat, and then the reports again.
	Report(context.Context, Reports) (Verdict, error)
	Wake(context.Context, Wakes) (Verdict, error)
	Forget(context.Context, Forget) (Forgotten, error)
}
