package bus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/nats-io/nats.go"
)

// ErrClosed says that the connection is gone for good, and its subscriptions with it. The NATS client
// gives up like that on any error from the server that it does not know.
var ErrClosed = errors.New("the connection to NATS was closed for good")

// UntilClosed calls run, and cancels it if the connection is closed for good. It then returns
// ErrClosed, so that a process which can do no more work ends, and is restarted.
func (c *Conn) UntilClosed(ctx context.Context, run func(context.Context) error) error {
	running, cancel := context.WithCancel(ctx)
	var watching sync.WaitGroup
	watching.Go(func() {
		select {
		case <-c.closed:
			cancel()
		case <-running.Done():
		}
	})
	err := run(running)
	cancel()
	watching.Wait()
	if c.nats.IsClosed() && ctx.Err() == nil {
		return fmt.Errorf("%w: %w", ErrClosed, cmp.Or(c.nats.LastError(), nats.ErrConnectionClosed))
	}
	return err
}

// noticeClosing is a nats.Option. It must come after the caller's, whose own handler it keeps.
func (c *Conn) noticeClosing(options *nats.Options) error {
	theirs := options.ClosedCB
	notice := sync.OnceFunc(func() { close(c.closed) })
	options.ClosedCB = func(conn *nats.Conn) {
		notice()
		if theirs != nil {
			theirs(conn)
		}
	}
	return nil
}
