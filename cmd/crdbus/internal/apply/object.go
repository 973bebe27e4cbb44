package apply

import (
	"context"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/dynamic"

	"github.com/crdbus/crdbus/internal/builtin"
	"github.com/crdbus/crdbus/internal/manifest"
	"github.com/crdbus/crdbus/internal/serverside"
	"github.com/crdbus/crdbus/internal/wrapper"
)

// slowRefusal tells a webhook that the API server waited for from one that refused the connection.
const slowRefusal = time.Second

// attempt tries once to apply or defer the object.
func (a *Applier) attempt(ctx context.Context, object manifest.Object) (Result, error) {
	if kindOf(object) == serverside.CRDKind {
		return a.applyCRD(ctx, object)
	}
	kind, err := a.kinds.find(object.GroupVersionKind())
	if err != nil {
		return Result{}, err
	}
	if planned := a.plan.crds[kindOf(object)]; planned != nil {
		return a.rehearseUnder(ctx, planned, object, kind)
	}
	if !kind.served {
		return a.deferUntilServed(ctx, object, kind)
	}
	if a.pendingCRDs[kindOf(object)] && !a.gaveUpOnCRDs {
		// A new object would keep the old schema's defaults. An existing one goes ahead, because the
		// CRD may be refused only until that has dropped a field.
		if _, err := a.client(object, kind).Get(ctx, object.GetName(), metav1.GetOptions{}); apierrors.IsNotFound(err) {
			return Result{}, errCRDNotApplied
		}
	}

	began := time.Now()
	result, err := a.applyNow(ctx, object, kind)
	switch {
	case isKindMissing(kind, err), isKindTerminating(err):
		// Discovery can be ahead of the server that took the request, or behind a deletion.
		kind.served, kind.terminating = false, isKindTerminating(err)
		return a.deferUntilServed(ctx, object, kind)
	case isWebhookDown(err) && !builtin.IsGroup(kind.Group):
		failure, slow := err, time.Since(began) > slowRefusal
		result, err = a.deferUntilWebhookIsUp(ctx, object, kind, failure)
		if err == nil && slow {
			a.slowWebhooks[kindOf(object)] = failure
		}
	}
	return result, err
}

// client reaches the object under the given kind's version.
func (a *Applier) client(object manifest.Object, kind kind) dynamic.ResourceInterface {
	return a.dynamic.Resource(kind.GroupVersion().WithResource(kind.resource)).Namespace(a.idOf(object, kind).namespace)
}

func (a *Applier) writer(api dynamic.ResourceInterface) serverside.Writer {
	return serverside.Writer{API: api, Manager: wrapper.ApplyManager, DryRun: a.dryRun()}
}

func (a *Applier) applyNow(ctx context.Context, object manifest.Object, kind kind) (Result, error) {
	id, result := a.idOf(object, kind), Result{Object: object, Action: Applied}
	stored, err := a.write(ctx, object, kind)
	if a.options.DryRun == DryRunServer && err != nil {
		result.Detail, err = a.excuse(ctx, object, kind, err)
	}
	switch {
	case err != nil:
		return Result{}, err
	case a.dryRun():
		a.plan.note(id, stored, a.pendingCRDs[id.kind])
	case id.kind == namespaceKind:
		a.containers.noteNamespace(id.name)
	case !builtin.IsGroup(kind.Group):
		err = a.wrappers.cancel(ctx, a.namespaceOf(object), object)
	}
	return result, err
}

// write returns the object as stored, and fails if it is about to be deleted.
func (a *Applier) write(ctx context.Context, object manifest.Object, kind kind) (*unstructured.Unstructured, error) {
	namespace := a.idOf(object, kind).namespace
	if err := a.containers.checkNamespace(ctx, namespace); err != nil {
		return nil, err
	}
	if err := a.containers.checkKind(ctx, kind); err != nil {
		return nil, err
	}
	body := bodyOf(object, namespace)
	if a.options.DryRun == DryRunClient {
		return body, nil
	}
	if err := a.slowWebhooks[kindOf(object)]; err != nil {
		return nil, err
	}
	stored, err := a.writer(a.client(object, kind)).Apply(ctx, body)
	if err == nil && stored.GetDeletionTimestamp() != nil {
		return nil, serverside.ErrBeingDeleted
	}
	return stored, err
}

func (a *Applier) deferUntilServed(ctx context.Context, object manifest.Object, kind kind) (Result, error) {
	if a.pendingCRDs[kindOf(object)] {
		return Result{}, errCRDNotApplied
	}
	if err := a.wrappers.available(ctx, a.kinds); err != nil {
		return Result{}, fmt.Errorf("the cluster has no %s, and the object cannot be deferred: %w", kind, err)
	}
	if err := a.wrap(ctx, object, kind.other); err != nil {
		return Result{}, err
	}
	deferred := Result{Object: object, Action: Deferred, Detail: "waits for " + kind.String()}
	if a.dryRun() {
		return deferred, nil
	}

	// The kind may have come before the wrapper was stored. An earlier copy may have been applied in
	// that gap, and the wrapper would take it for a later one.
	if kind.terminating {
		a.containers.forget()
	}
	kind, err := a.kinds.recheck(object.GroupVersionKind())
	if err != nil || !kind.served {
		return deferred, err
	}
	result, err := a.applyNow(ctx, object, kind)
	if isKindMissing(kind, err) || isKindTerminating(err) || isWebhookDown(err) {
		return deferred, nil
	}
	return result, err
}

// deferUntilWebhookIsUp returns the webhook's failure if the object cannot be deferred, so that it
// is retried instead.
func (a *Applier) deferUntilWebhookIsUp(ctx context.Context, object manifest.Object, kind kind, failure error) (Result, error) {
	if a.wrappers.available(ctx, a.kinds) != nil || a.wrap(ctx, object, &kind) != nil {
		return Result{}, failure
	}
	return Result{Object: object, Action: Deferred, Detail: "waits for a webhook: " + failure.Error()}, nil
}

// wrap stores the object's wrapper. If the object can be read, the wrapper may replace what is there.
func (a *Applier) wrap(ctx context.Context, object manifest.Object, readable *kind) error {
	namespace := a.namespaceOf(object)
	if err := a.containers.checkNamespace(ctx, namespace); err != nil || a.options.DryRun == DryRunClient {
		return err
	}
	once := wrapper.Once{SubmittedAt: metav1.NowMicro(), ByCommand: true}
	if readable != nil {
		existing, err := a.client(object, *readable).Get(ctx, object.GetName(), metav1.GetOptions{})
		if err == nil {
			once.Replaces = wrapper.RevisionOf(existing)
		} else if !apierrors.IsNotFound(err) {
			return err
		}
	}
	err := a.wrappers.submit(ctx, namespace, object, once, a.dryRun())
	if serverside.IsNamespaceMissing(err) && a.plan.createsNamespace(namespace) {
		return nil
	}
	return err
}
