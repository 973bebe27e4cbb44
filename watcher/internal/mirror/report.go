package mirror

import (
	"context"
	"errors"
	"strings"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/crdbus/crdbus/internal/kinds"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/retry"
)

// startPatience is how long a slow first list, a 404, or an outage before the kind is established goes unreported.
const startPatience = 2 * time.Second

// reporter tells a mirror's owner the kind's condition, one call at a time.
type reporter struct {
	send func(protocol.Condition)

	mu sync.Mutex
	// state is that of the last report, and empty before the first.
	state protocol.State
}

func (r *reporter) report(condition protocol.Condition) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.state = condition.State
	r.send(condition)
}

func (r *reporter) reportServing() { r.report(kinds.Established()) }

// reportRetrying explains why an established kind has no events, and leaves its state alone.
func (r *reporter) reportRetrying() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.state == protocol.Established {
		r.send(protocol.Condition{State: r.state, Message: "the API server is failing or out of reach, so changes wait; the watcher is retrying"})
	}
}

func (r *reporter) isServing() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.state == protocol.Established
}

// reportSlowStart reports that the kind is being listed, if startPatience passes with no other report.
func (r *reporter) reportSlowStart(ctx context.Context) {
	if !retry.Sleep(ctx, startPatience) {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.state == "" {
		r.send(kinds.Listing())
	}
}

// conditionOf describes a kind whose list or watch failed. No failure makes a kind Absent, since
// only its CRD or discovery can show that.
func conditionOf(err error) protocol.Condition {
	condition := func(state protocol.State, reason protocol.Reason) protocol.Condition {
		return protocol.Condition{State: state, Reason: reason, Message: err.Error()}
	}
	switch {
	case errors.Is(err, ErrTooLarge):
		return condition(protocol.Unavailable, protocol.ReasonTooLarge)
	case apierrors.IsForbidden(err):
		return condition(protocol.Unavailable, protocol.ReasonForbidden)
	case strings.Contains(err.Error(), "conversion webhook"):
		return condition(protocol.Unavailable, protocol.ReasonConversionFailing)
	case apierrors.IsNotFound(err):
		return condition(protocol.Pending, protocol.ReasonNotEstablished)
	default:
		return condition(protocol.Unknown, protocol.ReasonUnreachable)
	}
}
