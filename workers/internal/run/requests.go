package run

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/retry"
	"github.com/crdbus/crdbus/internal/routing"
)

const (
	// wakesPerMessage keeps a message of the longest keys under the bus's payload limit.
	wakesPerMessage = 256
	// These bound the wait before a request that no dispatcher answered is made again.
	firstRequestRetry, longestRequestRetry = 10 * time.Millisecond, 250 * time.Millisecond
)

var errKeyTooLong = fmt.Errorf("a key's namespace and name have at most %d bytes together", protocol.MaxKeyBytes)

// Wake queues a key of any controller, and returns once the dispatcher has it.
func (r *Runner) Wake(ctx context.Context, controller string, key protocol.Key) error {
	if !routing.ValidKey(key) {
		return errKeyTooLong
	}
	wakes := protocol.Wakes{Controller: controller, Wakes: []protocol.Wake{{Key: key, Trace: TraceOf(ctx)}}, Keep: true}
	for {
		answered := r.opts.Leases.Answered()
		verdict, err := untilAnswered(ctx, r.opts.Dispatcher.Wake, wakes)
		switch {
		case err != nil || verdict.Error == "":
			return err
		case r.controller(controller) == nil:
			return errors.New(verdict.Error)
		}
		// The controller is this worker's own, so a heartbeat is about to declare it.
		select {
		case <-answered:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Forget retires a controller that no worker runs, and gives the finalizers that it was seen to add.
func (r *Runner) Forget(ctx context.Context, controller string) (finalizers []string, _ error) {
	answer, err := untilAnswered(ctx, r.opts.Dispatcher.Forget, protocol.Forget{Controller: controller})
	switch {
	case err != nil:
		return nil, err
	case answer.Running:
		return nil, errors.New(answer.Error)
	}
	return answer.Finalizers, nil
}

// sendWakes hands the dispatcher keys that a resync could find again. It fails only when ctx ends.
func sendWakes(ctx context.Context, dispatcher protocol.Dispatcher, wakes protocol.Wakes) error {
	for batch := range slices.Chunk(wakes.Wakes, wakesPerMessage) {
		wakes.Wakes = batch
		_, err := untilAnswered(ctx, dispatcher.Wake, wakes)
		if err != nil {
			return err
		}
	}
	return nil
}

// untilAnswered repeats a request to the dispatcher until it is answered or ctx ends.
func untilAnswered[Request, Reply any](ctx context.Context, ask func(context.Context, Request) (Reply, error), request Request) (Reply, error) {
	return backoff.RetryWithData(func() (Reply, error) { return ask(ctx, request) }, retry.Until(ctx, firstRequestRetry, longestRequestRetry))
}
