package run

import (
	"errors"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/client"
)

// RetryAfter wraps the error of a reconcile that is to be retried after a delay, instead of after
// its back-off.
func RetryAfter(err error, delay time.Duration) error { return &delayedError{err, delay} }

type delayedError struct {
	error
	delay time.Duration
}

func (e *delayedError) Unwrap() error { return e.error }

// outcomeOf turns what a reconciler returned into a report's Outcome and After.
func outcomeOf(result reconcile.Result, err error, touchedMissingKind bool) (protocol.Outcome, time.Duration) {
	if delayed, ok := errors.AsType[*delayedError](err); ok {
		return protocol.Failed, delayed.delay
	}
	switch {
	case err == nil && result.RequeueAfter <= 0 && result.Requeue: //nolint:staticcheck // Reconcilers still use it.
		return protocol.Requeued, 0
	case err == nil:
		return protocol.Done, max(result.RequeueAfter, 0)
	case errors.Is(err, reconcile.TerminalError(nil)):
		return protocol.Terminal, 0
	case touchedMissingKind && client.OnlyNoMatch(err):
		return protocol.Parked, 0
	}
	return protocol.Failed, 0
}
