package deferred

import (
	"context"
	"errors"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/serverside"
	"github.com/crdbus/crdbus/internal/wrapper"
)

// applyOnce finishes a `crdbus apply`, and removes the wrapper.
func (p *pass) applyOnce(ctx context.Context, t target, object *unstructured.Unstructured) outcome {
	if err := writeUnlessSuperseded(ctx, t, object, *p.d.Spec.Once); err != nil {
		return explain(errors.Join(err, t.followDefinition(ctx)))
	}
	// The precondition spares a wrapper that has been submitted again meanwhile.
	unchanged := client.Preconditions{UID: &p.d.UID, ResourceVersion: &p.d.ResourceVersion}
	return outcome{retry: client.IgnoreNotFound(p.worker.Client().Delete(ctx, p.stored, unchanged))}
}

// writeUnlessSuperseded takes an existing object for a later submission, since there was none
// when this one was made. The exceptions are the revision that the submitter saw, and what an
// earlier wrapper wrote.
func writeUnlessSuperseded(ctx context.Context, t target, object *unstructured.Unstructured, once wrapper.Once) error {
	annotate(object, wrapper.SubmittedAnnotation, once.SubmittedAt.UTC().Format(time.RFC3339Nano))
	if _, err := t.create(ctx, object, wrapper.ApplyManager); !apierrors.IsConflict(err) {
		return err
	}
	existing, err := t.get(ctx)
	if err != nil {
		return err
	}
	if existing.GetDeletionTimestamp() != nil {
		return serverside.ErrBeingDeleted
	}
	if seen := once.Replaces; seen != nil && seen.Matches(existing) {
		return t.update(ctx, object, existing, wrapper.ApplyManager, serverside.SucceedKubectl)
	}
	written, err := time.Parse(time.RFC3339Nano, existing.GetAnnotations()[wrapper.SubmittedAnnotation])
	if deferredEarlier := err == nil && written.Before(once.SubmittedAt.Time); !deferredEarlier {
		return nil
	}
	// Unforced, so that it yields to whatever another tool has changed since.
	if err := t.update(ctx, object, existing, wrapper.ApplyManager, serverside.Yield); !serverside.IsFieldConflict(err) {
		return err
	}
	return nil
}
