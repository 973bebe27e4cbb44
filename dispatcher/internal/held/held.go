// Package held stores what waits in the stream CRDBUS_HELD, so that the next leader has it. It guarantees:
//
//   - Nothing is written before what earlier leaders stored has been restored.
//   - Changes are written in the order that they were taken, and each is repeated until it succeeds.
//   - If the stream is replaced by an empty one, everything is written again.
//   - Nothing is written to a key's record once the term has ended.
//
// Work never waits for a write. While JetStream is away, waiting keys are only not durable.
package held

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/retry"
	"github.com/crdbus/crdbus/internal/telemetry"
)

const (
	// Writing behind by writeInterval merges the changes of a key that retries quickly.
	writeInterval = 100 * time.Millisecond
	keysPerWrite  = 1000
	firstRetry    = 50 * time.Millisecond
	longestRetry  = time.Second
	// handoverTimeout bounds how long a change of leader waits for JetStream, on each side.
	handoverTimeout = 500 * time.Millisecond
)

// Stream is the part of the bus that holds the records.
type Stream interface {
	KeepStream(ctx context.Context, name string, replicas int, found func())
	LoadHeld(context.Context) (protocol.Stored, error)
	WriteHeld(context.Context, protocol.Stored) error
	ReadHandover(context.Context) (protocol.Handover, error)
	WriteHandover(context.Context, protocol.Handover) error
}

// State is what a Store keeps the stream equal to.
type State interface {
	// Restore takes what earlier leaders stored.
	Restore(protocol.Stored)
	// TakeHeld gives the next changes, with at most limit keys, and counts them as written.
	TakeHeld(limit int) protocol.Stored
	// HeldLost says that everything which was written has been lost.
	HeldLost()
}

// Options configures a Store.
type Options struct {
	Stream Stream
	// Replicas is the number of copies that the stream should have.
	Replicas int
	// Leading reports whether the term is still valid.
	Leading func() bool
	Logger  *slog.Logger
}

// Store is one term's use of the stream: ReadHandover, then Run, then StepDown.
type Store struct {
	opts     Options
	throttle telemetry.Throttle
	restored bool
	// unwritten was taken from the state, and is not known to have been written.
	unwritten protocol.Stored
}

// New returns a Store that has done nothing yet.
func New(opts Options) *Store { return &Store{opts: opts} }

// ReadHandover gives the last handover, or none if it cannot be had quickly. Without one, a leader only
// has to wait until its predecessor's leases have run out.
func (s *Store) ReadHandover(ctx context.Context) protocol.Handover {
	ctx, cancel := context.WithTimeout(ctx, handoverTimeout)
	defer cancel()
	handover, err := s.opts.Stream.ReadHandover(ctx)
	if err != nil {
		return protocol.Handover{}
	}
	return handover
}

// Run restores the state and then writes its changes, until ctx ends. It uses the state only inside
// functions that it passes to call, which runs them where that is safe, or reports false if ctx ended first.
func (s *Store) Run(ctx context.Context, state State, call func(context.Context, func()) bool) {
	// streams counts the streams that have been found. It is more than one if the stream was replaced.
	var streams atomic.Int32
	found := notify.NewSignal()
	var keeper sync.WaitGroup
	defer keeper.Wait()
	keeper.Go(func() {
		s.opts.Stream.KeepStream(ctx, bus.StreamHeld, s.opts.Replicas, func() {
			streams.Add(1)
			found.Send()
		})
	})
	select {
	case <-found:
	case <-ctx.Done():
		return
	}
	s.restore(ctx, state, call)

	streamWritten := int32(1)
	take := func() {
		if stream := streams.Load(); stream != streamWritten {
			streamWritten = stream
			state.HeldLost()
		}
		s.unwritten = state.TakeHeld(keysPerWrite)
	}
	for ctx.Err() == nil {
		taken := call(ctx, take)
		if !taken {
			return
		}
		moreToCome := len(s.unwritten.Keys) == keysPerWrite
		written := s.persist(ctx, func() error { return s.write(ctx) })
		if written && !moreToCome {
			retry.Sleep(ctx, writeInterval)
		}
	}
}

// restore returns once the state has what is stored, or ctx has ended.
func (s *Store) restore(ctx context.Context, state State, call func(context.Context, func()) bool) {
	var stored protocol.Stored
	loaded := s.persist(ctx, func() (err error) {
		stored, err = s.opts.Stream.LoadHeld(ctx)
		return err
	})
	if loaded {
		s.restored = call(ctx, func() { state.Restore(stored) })
	}
}

// write empties unwritten, unless it fails.
func (s *Store) write(ctx context.Context) error {
	if !s.unwritten.Empty() && s.opts.Leading() {
		if err := s.opts.Stream.WriteHeld(ctx, s.unwritten); err != nil {
			return err
		}
	}
	s.unwritten = protocol.Stored{}
	return nil
}

// persist repeats an operation until it succeeds, and reports false if ctx ended first.
func (s *Store) persist(ctx context.Context, operation func() error) bool {
	err := backoff.RetryNotify(operation, retry.Until(ctx, firstRetry, longestRetry), func(err error, _ time.Duration) {
		if s.throttle.Allow("held") {
			s.opts.Logger.Warn("waiting keys are not durable for now; work goes on", "stream", bus.StreamHeld, "error", err)
		}
	})
	return err == nil
}

// StepDown leaves the handover, unless it is nil, and as many of the state's last changes as there is
// time for. Run must have returned, and nothing else may be using the state.
func (s *Store) StepDown(ctx context.Context, state State, handover *protocol.Handover) {
	ctx, cancel := context.WithTimeout(ctx, handoverTimeout)
	defer cancel()
	if handover != nil {
		if err := s.opts.Stream.WriteHandover(ctx, *handover); err != nil {
			s.opts.Logger.Warn("the next dispatcher will wait for the leases to lapse", "error", err)
		}
	}
	for s.restored && s.opts.Leading() {
		if err := s.write(ctx); err != nil {
			return
		}
		s.unwritten = state.TakeHeld(keysPerWrite)
		if s.unwritten.Empty() {
			return
		}
	}
}
