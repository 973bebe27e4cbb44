package install

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"time"

	"github.com/cenkalti/backoff/v4"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/crdbus/crdbus/internal/kube"
	"github.com/crdbus/crdbus/internal/retry"
	"github.com/crdbus/crdbus/internal/telemetry"
)

const attemptTimeout = time.Minute

// Persist is Run for a long-running process: it waits out an API server that is away or
// overloaded, and fails only when the credentials or the request are refused.
func Persist(ctx context.Context, options Options, logger *slog.Logger) error {
	attempt := func() error {
		ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
		defer cancel()
		if err := kube.Verify(ctx, options.Config); err != nil {
			return backoff.Permanent(err)
		}
		report, err := Run(ctx, options)
		if refused(err) {
			return backoff.Permanent(err)
		}
		for _, reason := range report.Kept {
			logger.Warn(reason)
		}
		if report.DeferredOff != nil {
			logger.Warn("deferred objects are off", "reason", report.DeferredOff)
		}
		return err
	}
	var throttle telemetry.Throttle
	return backoff.RetryNotify(attempt, retry.Until(ctx, 100*time.Millisecond, 2*time.Second), func(err error, _ time.Duration) {
		if throttle.Allow("") {
			logger.Warn("cannot install yet; retrying", "error", err)
		}
	})
}

func refused(err error) bool {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	return ok && (status.Status().Code == http.StatusForbidden || status.Status().Code == http.StatusUnprocessableEntity)
}
