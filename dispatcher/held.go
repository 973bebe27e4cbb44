package dispatcher

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	// Writing behind by heldInterval merges the changes of a key that retries quickly.
	heldInterval    = 100 * time.Millisecond
	heldBatch       = 1000
	handoverTimeout = 500 * time.Millisecond
)

// heldWriter is what keepHeld leaves for stepDown.
type heldWriter struct {
	loaded bool
	// pending was taken from the core, but may not have been written.
	pending protocol.Stored
}

// keepHeld loads HELD, and then keeps it equal to the core until ctx ends.
func (l *leader) keepHeld(ctx context.Context) {
	var streamsFound atomic.Int32
	first := make(chan struct{})
	l.running.Go(func() {
		l.conn.KeepStream(ctx, bus.StreamHeld, l.replicas, func() {
			if streamsFound.Add(1) == 1 {
				close(first)
			}
		})
	})
	select {
	case <-first:
	case <-ctx.Done():
		return
	}
	var stored protocol.Stored
	load := func() (err error) {
		stored, err = l.conn.LoadHeld(ctx)
		return err
	}
	if !l.persist(ctx, load) || !l.call(ctx, func() { l.core.Restore(stored) }) {
		return
	}
	stored, l.held.loaded = protocol.Stored{}, true

	for streamsFilled := int32(1); ; {
		taken := l.call(ctx, func() {
			if found := streamsFound.Load(); found != streamsFilled {
				streamsFilled = found
				l.core.HeldLost()
			}
			l.held.pending = l.core.TakeHeld(heldBatch)
		})
		if !taken || !l.persist(ctx, func() error { return l.writePending(ctx) }) {
			return
		}
		full := len(l.held.pending.Keys) == heldBatch
		if l.held.pending = (protocol.Stored{}); !full {
			select {
			case <-time.After(heldInterval):
			case <-ctx.Done():
			}
		}
	}
}

func (l *leader) writePending(ctx context.Context) error {
	if l.held.pending.Empty() || !l.term.Valid() {
		return nil
	}
	return l.conn.WriteHeld(ctx, l.held.pending)
}

// persist repeats an operation until it succeeds, and reports false if ctx ended first.
func (l *leader) persist(ctx context.Context, operation func() error) bool {
	schedule := backoff.NewExponentialBackOff(backoff.WithInitialInterval(50*time.Millisecond),
		backoff.WithMaxInterval(time.Second), backoff.WithMaxElapsedTime(0))
	return backoff.RetryNotify(operation, backoff.WithContext(schedule, ctx), func(err error, _ time.Duration) {
		if l.throttle.Allow("held") {
			l.log.Warn("waiting keys are not durable for now; work goes on", "stream", bus.StreamHeld, "error", err)
		}
	}) == nil
}

func (l *leader) readHandover(ctx context.Context) protocol.Handover {
	if l.term.Previous == 0 {
		return protocol.Handover{}
	}
	ctx, cancel := context.WithTimeout(ctx, handoverTimeout)
	defer cancel()
	handover, _ := l.conn.ReadHandover(ctx) // without one, the core waits for the leases to lapse
	return handover
}

// stepDown leaves the leases, and as much of HELD as there is time for, to the next leader. The
// loop has ended, so nothing is granted after the list is made.
func (l *leader) stepDown(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, handoverTimeout)
	defer cancel()
	l.core.SetTime(time.Now())
	if handover, ok := l.core.Handover(); ok {
		if err := l.conn.WriteHandover(ctx, handover); err != nil {
			l.log.Warn("the next dispatcher will wait for the leases to lapse", "error", err)
		}
	}
	for l.held.loaded && l.term.Valid() && l.writePending(ctx) == nil {
		if l.held.pending = l.core.TakeHeld(heldBatch); l.held.pending.Empty() {
			return
		}
	}
}
