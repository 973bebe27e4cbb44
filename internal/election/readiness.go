package election

import (
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/telemetry"
)

// readiness remembers how the latest requests for the Lease went. It is safe for concurrent use.
type readiness struct {
	lease types.NamespacedName
	// patience is how long requests must have failed before that counts.
	patience time.Duration
	log      *slog.Logger
	throttle telemetry.Throttle

	mu sync.Mutex
	// fault is nil if the last request succeeded. Otherwise it counts from faultCounts.
	fault       error
	faultCounts time.Time
}

func newReadiness(lease types.NamespacedName, patience time.Duration, log *slog.Logger) *readiness {
	return &readiness{lease: lease, patience: patience, log: log, fault: fmt.Errorf("lease %s has not been read yet", lease)}
}

func (r *readiness) get() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if time.Now().Before(r.faultCounts) {
		return nil
	}
	return r.fault
}

// set takes the outcome of a request. It adds the remedy to a failure, and logs it at a bounded rate.
func (r *readiness) set(sent time.Time, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err == nil {
		r.fault = nil
		return
	}
	if r.fault == nil {
		r.faultCounts = sent.Add(r.patience)
	}
	if apierrors.IsForbidden(err) {
		r.faultCounts = sent // Waiting does not mend this.
		if !errors.Is(err, errNoNamespace) {
			err = fmt.Errorf("%w; allow get, watch, create and update on leases.coordination.k8s.io in that namespace", err)
		}
	}
	r.fault = fmt.Errorf("lease %s: %w", r.lease, err)
	if r.throttle.Allow(string(apierrors.ReasonForError(err))) {
		r.log.Warn("cannot use the lease; retrying", "error", r.fault)
	}
}
