package apply

import (
	"errors"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/crdbus/crdbus/internal/builtin"
	"github.com/crdbus/crdbus/internal/serverside"
)

var (
	errKindTerminating      = errors.New("its CRD is being deleted")
	errNamespaceTerminating = errors.New("its namespace is being deleted")
	errCRDNotApplied        = errors.New("its CRD is part of this submission, and has not been applied")
)

// mayPass reports whether an obstacle can be expected to go with nobody's help.
func mayPass(err error) bool {
	return errors.Is(err, serverside.ErrBeingDeleted) || errors.Is(err, errNamespaceTerminating) ||
		apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause) || isKindTerminating(err) || isWebhookDown(err) ||
		apierrors.IsServiceUnavailable(err) || apierrors.IsTooManyRequests(err) || apierrors.IsTimeout(err) || apierrors.IsServerTimeout(err) ||
		apierrors.IsConflict(err) || mentions(err, "status unknown for quota")
}

// isWebhookDown tells an admission or conversion webhook that gave no answer from one that refused.
func isWebhookDown(err error) bool {
	return mentions(err, "failed calling webhook") || mentions(err, "conversion webhook for")
}

func isKindTerminating(err error) bool {
	return errors.Is(err, errKindTerminating) || mentions(err, "while custom resource definition is terminating")
}

// isKindMissing tells a 404 for the kind from one for something that the object needs, such as its
// namespace or a binding's role. A built-in kind that discovery lists is never missing.
func isKindMissing(kind kind, err error) bool {
	return !builtin.IsGroup(kind.Group) && apierrors.IsNotFound(err) && !serverside.IsNamespaceMissing(err)
}

// mentions is for the failures to which the API server gives no reason of their own.
func mentions(err error, text string) bool {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	return ok && strings.Contains(status.Error(), text)
}
