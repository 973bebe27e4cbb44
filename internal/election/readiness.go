package election

import (
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/telemetry"
)

// readiness remembers how the last request for the Lease went. It is safe for concurrent use.
type readiness struct {
	lease    types.NamespacedName
	log      *slog.Logger
	throttle telemetry.Throttle
	fault    atomic.Pointer[error]
}

func newReadiness(lease types.NamespacedName, log *slog.Logger) *readiness {
	r := &readiness{lease: lease, log: log}
	r.fault.Store(new(fmt.Errorf("lease %s has not been read yet", lease)))
	return r
}

func (r *readiness) get() error {
	if fault := r.fault.Load(); fault != nil {
		return *fault
	}
	return nil
}

// set takes the outcome of a request. It adds the remedy to a failure, and logs it at a bounded rate.
func (r *readiness) set(err error) {
	if err == nil {
		r.fault.Store(nil)
		return
	}
	if apierrors.IsForbidden(err) && !errors.Is(err, errNoNamespace) {
		err = fmt.Errorf("%w; allow get, watch, create and update on leases.coordination.k8s.io in that namespace", err)
	}
	err = fmt.Errorf("lease %s: %w", r.lease, err)
	r.fault.Store(&err)
	if r.throttle.Allow(string(apierrors.ReasonForError(err))) {
		r.log.Warn("cannot use the lease; retrying", "error", err)
	}
}
