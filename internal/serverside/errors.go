package serverside

import (
	"errors"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// ErrBeingDeleted means that a write would not last, because its object is terminating.
var ErrBeingDeleted = errors.New("it is being deleted, and can be created again only once it has gone")

// IsNamespaceMissing tells a 404 for the object's namespace from any other.
func IsNamespaceMissing(err error) bool {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	return ok && apierrors.IsNotFound(err) && status.ErrStatus.Details != nil && status.ErrStatus.Details.Kind == "namespaces"
}

// IsFieldConflict reports whether another manager holds a field that an apply would change.
func IsFieldConflict(err error) bool {
	return apierrors.HasStatusCause(err, metav1.CauseTypeFieldManagerConflict)
}

// IsInvalid reports whether the API server, or its admission control, refused the object's content.
func IsInvalid(err error) bool {
	return BreaksSchema(err) || apierrors.IsInvalid(err) || apierrors.IsBadRequest(err) ||
		apierrors.IsRequestEntityTooLargeError(err) || apierrors.IsMethodNotSupported(err)
}

// BreaksSchema reports whether the kind's own schema or validation refused the object. That includes
// an unknown field or a wrong type, which server-side apply reports as a 500.
func BreaksSchema(err error) bool {
	if err == nil || strings.Contains(err.Error(), "denied the request") {
		return false
	}
	return isUnfitForApply(err) || len(InvalidFields(err)) > 0
}

// isUnfitForApply reports whether server-side apply could not read the manifest by its kind's schema.
func isUnfitForApply(err error) bool {
	return err != nil && strings.Contains(err.Error(), "failed to create typed patch object")
}

// InvalidFields returns the paths that validation refused.
func InvalidFields(err error) (paths []string) {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	if !ok || !apierrors.IsInvalid(err) || status.ErrStatus.Details == nil {
		return nil
	}
	for _, cause := range status.ErrStatus.Details.Causes {
		paths = append(paths, cause.Field)
	}
	return slices.DeleteFunc(paths, func(path string) bool { return path == "" })
}
