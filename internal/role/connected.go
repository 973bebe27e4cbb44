package role

import (
	"context"
	"sync"
	"time"
)

// busPatience is how long a leader keeps its Lease without the bus. It outlasts a reconnect to
// another NATS node.
const busPatience = 2 * time.Second

// connection is the part of a bus.Conn that says whether it is up.
type connection interface {
	Connected() bool
	Changed() <-chan struct{}
}

// whileConnected calls stand each time that the connection is up, and cancels it when the
// connection has been down for busPatience. It returns when ctx ends or stand fails.
func whileConnected(ctx context.Context, conn connection, stand func(context.Context) error) error {
	for await(ctx, conn, up) {
		standing, withdraw := context.WithCancel(ctx)
		var watching sync.WaitGroup
		watching.Go(func() {
			awaitOutage(standing, conn)
			withdraw()
		})
		err := stand(standing)
		withdraw()
		watching.Wait()
		if err != nil {
			return err
		}
	}
	return nil
}

// awaitOutage returns when the connection has been down for busPatience, or ctx ends.
func awaitOutage(ctx context.Context, conn connection) {
	for await(ctx, conn, down) {
		patience, cancel := context.WithTimeout(ctx, busPatience)
		reconnected := await(patience, conn, up)
		cancel()
		if !reconnected {
			return
		}
	}
}

// state is that of a connection.
type state bool

const (
	up   state = true
	down state = false
)

// await reports whether the connection reached a state before ctx ended.
func await(ctx context.Context, conn connection, want state) bool {
	for ctx.Err() == nil {
		changed := conn.Changed()
		if state(conn.Connected()) == want {
			return true
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
	return false
}
