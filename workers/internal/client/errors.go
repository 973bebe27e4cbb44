package client

import (
	"errors"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/protocol"
)

// errKindNotServed is a 404 for the kind, not for an object. It must not pass for "deleted".
var errKindNotServed = errors.New("the API server does not serve the kind")

// asKindError tells the two 404s apart. The one for an object always names the object.
func asKindError(err error) error {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	if !ok || !apierrors.IsNotFound(err) {
		return err
	}
	if details := status.Status().Details; details == nil || details.Name == "" || apierrors.IsUnexpectedServerError(err) {
		return errKindNotServed
	}
	return err
}

// noMatch is the error that controller-runtime's client gives for a missing kind.
func noMatch(ref protocol.Ref) error {
	if ref.Kind == "" {
		return &meta.NoResourceMatchError{PartialResource: schema.GroupVersionResource{Group: ref.Group, Version: ref.Version, Resource: ref.Resource}}
	}
	return &meta.NoKindMatchError{GroupKind: schema.GroupKind{Group: ref.Group, Kind: ref.Kind}, SearchedVersions: []string{ref.Version}}
}

// goneKindError says both that a kind is missing and that its objects are not found, so that
// clean-up code need not know that a CRD can go first.
type goneKindError struct {
	ref      protocol.Ref
	resource schema.GroupResource
}

func (e *goneKindError) Error() string { return noMatch(e.ref).Error() }

func (e *goneKindError) Unwrap() []error {
	return []error{noMatch(e.ref), apierrors.NewNotFound(e.resource, "")}
}

// OnlyNoMatch reports whether an error says nothing but that kinds are missing. It is false for a
// missing kind that is joined with another error, since that one still needs its retry.
func OnlyNoMatch(err error) bool {
	var parts []error
	switch e := err.(type) { //nolint:errorlint // it walks the chain itself
	case *meta.NoKindMatchError, *meta.NoResourceMatchError, *goneKindError:
		return true
	case interface{ Errors() []error }:
		parts = e.Errors()
	case interface{ Unwrap() []error }:
		parts = e.Unwrap()
	case interface{ Unwrap() error }:
		parts = []error{e.Unwrap()}
	}
	for _, part := range parts {
		if !OnlyNoMatch(part) {
			return false
		}
	}
	return len(parts) > 0
}
