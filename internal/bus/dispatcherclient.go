package bus

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/crdbus/crdbus/internal/protocol"
)

// dispatcherTimeout can be short because the dispatcher answers from memory, and callers ask again.
const dispatcherTimeout = time.Second

// Dispatcher asks whichever dispatcher leads.
func (c *Conn) Dispatcher() protocol.Dispatcher { return dispatcherClient{c} }

type dispatcherClient struct{ conn *Conn }

func (d dispatcherClient) Heartbeat(ctx context.Context, heartbeat protocol.Heartbeat, timeout time.Duration) (protocol.HeartbeatReply, error) {
	reply, err := d.conn.sendHeartbeat(ctx, heartbeat, timeout)
	if err == nil || ctx.Err() != nil || errors.Is(err, protocol.ErrInterrupted) || errors.Is(err, protocol.ErrTooLarge) {
		return reply, err
	}
	if errors.Is(err, nats.ErrNoResponders) {
		return reply, fmt.Errorf("%w: %w", protocol.ErrNoDispatcher, err)
	}
	// A connection can look open long after it has stopped carrying anything.
	if !d.conn.Connected() || d.conn.Flush(timeout) != nil {
		err = fmt.Errorf("%w: %w", protocol.ErrBusDown, err)
	}
	return reply, err
}

func (d dispatcherClient) Report(ctx context.Context, reports protocol.Reports) (protocol.Verdict, error) {
	return Request[protocol.Verdict](ctx, d.conn, SubjectReports, reports, dispatcherTimeout)
}

func (d dispatcherClient) Wake(ctx context.Context, wakes protocol.Wakes) (protocol.Verdict, error) {
	return Request[protocol.Verdict](ctx, d.conn, SubjectWake, wakes, dispatcherTimeout)
}

func (d dispatcherClient) Forget(ctx context.Context, forget protocol.Forget) (protocol.Forgotten, error) {
	return Request[protocol.Forgotten](ctx, d.conn, SubjectForget, forget, dispatcherTimeout)
}
