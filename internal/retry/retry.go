// Package retry is the one place that sets up a back-off. A schedule never gives up by itself,
// and every wait ends with its context.
package retry

import (
	"context"
	"time"

	"github.com/cenkalti/backoff/v4"
)

// Schedule gives waits that grow from first to longest, with jitter.
func Schedule(first, longest time.Duration, more ...backoff.ExponentialBackOffOpts) backoff.BackOff {
	return backoff.NewExponentialBackOff(append([]backoff.ExponentialBackOffOpts{
		backoff.WithInitialInterval(first), backoff.WithMaxInterval(longest), backoff.WithMaxElapsedTime(0),
	}, more...)...)
}

// Until is a Schedule that stops when ctx ends, for the backoff package's Retry functions.
func Until(ctx context.Context, first, longest time.Duration, more ...backoff.ExponentialBackOffOpts) backoff.BackOff {
	return backoff.WithContext(Schedule(first, longest, more...), ctx)
}

// Sleep reports whether the time passed before ctx ended.
func Sleep(ctx context.Context, length time.Duration) bool {
	select {
	case <-time.After(length):
		return true
	case <-ctx.Done():
		return false
	}
}
