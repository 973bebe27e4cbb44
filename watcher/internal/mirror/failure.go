package mirror

import (
	"errors"
	"net/http"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	// outagePatience is how long a kind stays established while the API server fails or is out of
	// reach. The store answers from what it has meanwhile, as an informer does.
	outagePatience = 30 * time.Second
	// blipLength is how long that goes on before the kind's record mentions it.
	blipLength = 5 * time.Second
	// longestRetryAfter bounds how long the API server can put a request off.
	longestRetryAfter = time.Minute
	// tooLargeRetry is long because each attempt reads as much as the limit allows.
	tooLargeRetry = time.Minute
)

// These end an attempt that has found that it must list. They are no failures of the API server.
var (
	errListNow   = errors.New("the kind must be listed as it is now")
	errRestored  = errors.New("etcd was restored from a backup")
	errRewritten = errors.New("an object has other content at the same resourceVersion")
)

func isExpired(err error) bool { return apierrors.IsResourceExpired(err) || apierrors.IsGone(err) }

// handleFailure chooses the state for the next attempt, and reports a failure that is not routine.
// It returns the least time to wait.
func (m *Mirror) handleFailure(err error) time.Duration {
	// A new schema can rewrite a custom object, and a list then finds the difference.
	if errors.Is(err, errRestored) || (errors.Is(err, errRewritten) && !m.store.IsCustom()) {
		m.store.Restored()
	}
	if errors.Is(err, errRestored) || errors.Is(err, errRewritten) || errors.Is(err, errListNow) || isExpired(err) {
		m.state = listing
		return 0
	}
	if m.failingSince.IsZero() {
		m.failingSince = time.Now()
	}
	if code := statusCode(err); code == 0 || code >= http.StatusInternalServerError {
		m.store.SetUnconfirmed(true)
	}
	if condition := conditionOf(err); m.failedFor() >= m.patienceWith(condition) {
		m.readiness.update(func(r *readiness) { r.watched = false })
		if condition.Reason != protocol.ReasonUnreachable || (isRefusedWatch(err) && m.failedFor() >= outagePatience) {
			m.startOver(err)
		}
		m.reporter.report(condition)
	} else if m.failedFor() >= blipLength {
		m.reporter.reportRetrying()
	}
	if errors.Is(err, ErrTooLarge) {
		m.store.Discard()
		return tooLargeRetry
	}
	return m.retryAfter(err)
}

func (m *Mirror) failedFor() time.Duration {
	if m.failingSince.IsZero() {
		return 0
	}
	return time.Since(m.failingSince)
}

// patienceWith says how long a failure goes unreported.
func (m *Mirror) patienceWith(condition protocol.Condition) time.Duration {
	switch {
	case condition.Reason == protocol.ReasonUnreachable && m.reporter.isServing():
		return outagePatience
	case condition.Reason == protocol.ReasonUnreachable, condition.Reason == protocol.ReasonNotEstablished:
		// The API server answers 404 and then 429 for a moment after a kind is established.
		return startPatience
	default:
		return 0
	}
}

// startOver stops the store from serving until it has a new list.
func (m *Mirror) startOver(err error) {
	m.store.Outdate()
	m.paging = nil
	m.state = listing
	// Another list could only mend a watch that failed for its resourceVersion.
	if code := statusCode(err); isRefusedWatch(err) &&
		(code == http.StatusForbidden || code == http.StatusTooManyRequests || code >= http.StatusInternalServerError) {
		m.state = probing
	}
}

// isRefusedWatch reports whether the API server itself failed a watch, as opposed to being out of reach.
func isRefusedWatch(err error) bool {
	_, watchFailed := errors.AsType[watchError](err)
	return watchFailed && statusCode(err) != 0
}

// statusCode is zero for an error that is not the API server's answer.
func statusCode(err error) int32 {
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok {
		return status.ErrStatus.Code
	}
	return 0
}

// retryAfter is the wait that the API server asked for. It asks for a second while it fills its cache of
// a new or changed kind, which takes milliseconds, so that is retried sooner at first.
func (m *Mirror) retryAfter(err error) time.Duration {
	filling := strings.Contains(err.Error(), "storage is (re)initializing") || (isRefusedWatch(err) && !m.reporter.isServing())
	if filling && m.failedFor() < startPatience {
		return 0
	}
	return suggestedDelay(err)
}

func suggestedDelay(err error) time.Duration {
	seconds, _ := apierrors.SuggestsClientDelay(err)
	return min(time.Duration(seconds)*time.Second, longestRetryAfter)
}
