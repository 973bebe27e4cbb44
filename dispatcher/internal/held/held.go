// Package held stores what waits in the stream CRDBUS_HELD, so that the next leader has it. It guarantees:
//
//   - Nothing is written before what earlier leaders stored has been restored.
//   - Controllers and checkpoints are restored first, so work need not wait for the keys' records.
//   - Changes are written in the order that they were taken, and each is repeated until it succeeds.
//   - If the stream is replaced by an empty one, everything is written again.
//   - Nothing is written while the term is not valid.
//
// Work never waits for a write. While JetStream is away, waiting keys are only not durable.
package held

import (
	"context"
	"errors"
	"log/slog"
	"slices"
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
	// stepDownTimeout bounds how long a change of leader waits for JetStream.
	stepDownTimeout = 500 * time.Millisecond
)

var errNotLeading = errors.New("this dispatcher is not sure that it still leads")

// Stream is the part of the bus that holds the records.
type Stream interface {
	KeepStream(ctx context.Context, name string, replicas int, found func())
	LoadCheckpoints(context.Context) (protocol.Stored, error)
	LoadHeld(context.Context) (protocol.Stored, error)
	WriteHeld(context.Context, protocol.Stored) error
}

// State is what a Store keeps the stream equal to.
type State interface {
	// Restore takes the controllers and checkpoints that earlier leaders stored. RestoreKeys then takes
	// the keys' records, a batch at a time, until KeysRestored.
	Restore(protocol.Stored)
	RestoreKeys([]protocol.KeyRecord)
	KeysRestored()
	// HurryCheckpoints makes the next TakeHeld give every checkpoint that has changed.
	HurryCheckpoints()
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

// Store is one term's use of the stream: Run, and then StepDown.
type Store struct {
	opts     Options
	throttle telemetry.Throttle
	restored bool
	// unwritten was taken from the state, and is not known to have been written.
	unwritten protocol.Stored
}

// New returns a Store that has done nothing yet.
func New(opts Options) *Store { return &Store{opts: opts} }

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
	load := func(from func(context.Context) (protocol.Stored, error)) bool {
		return s.persist(ctx, func() (err error) {
			stored, err = from(ctx)
			return err
		})
	}
	if !load(s.opts.Stream.LoadCheckpoints) || !call(ctx, func() { state.Restore(stored) }) || !load(s.opts.Stream.LoadHeld) {
		return
	}
	// The batches leave room for events and grants between them.
	for batch := range slices.Chunk(stored.Keys, keysPerWrite) {
		if !call(ctx, func() { state.RestoreKeys(batch) }) {
			return
		}
	}
	s.restored = call(ctx, state.KeysRestored)
}

// write empties unwritten, unless it fails. No change may be skipped, since later checkpoints rely on it.
func (s *Store) write(ctx context.Context) error {
	if s.unwritten.Empty() {
		return nil
	}
	if !s.opts.Leading() {
		return errNotLeading
	}
	if err := s.opts.Stream.WriteHeld(ctx, s.unwritten); err != nil {
		return err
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

// StepDown writes as many of the state's last changes as there is time for. Run must have returned, and
// nothing else may be using the state.
func (s *Store) StepDown(ctx context.Context, state State) {
	ctx, cancel := context.WithTimeout(ctx, stepDownTimeout)
	defer cancel()
	for s.restored && s.opts.Leading() {
		if err := s.write(ctx); err != nil {
			return
		}
		state.HurryCheckpoints()
		s.unwritten = state.TakeHeld(keysPerWrite)
		if s.unwritten.Empty() {
			return
		}
	}
}
