// Package deferred is the controller of the Deferred kind: it holds a wrapped object until the
// object's kind is established, and then applies it.
//
// The object is written as the wrapper's submitter or service account, never with the worker's own
// rights, and not at all unless the admission policy of `crdbus install` checked the wrapper's last
// edit. Whoever the submitter is, a wrapper writes only custom kinds in its own namespace, unless
// a ClusterRoleBinding grants that namespace more.
//
// The object is created once, however often the work is repeated. Deleting the wrapper removes the
// object only if that wrapper created it and was not told to keep it. An object that the API server
// finds invalid is tried once more, and then when the wrapper or the CRD changes, not in a loop.
package deferred

import (
	"context"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/internal/submitter"
	"github.com/crdbus/crdbus/internal/wrapper"
	"github.com/crdbus/crdbus/workers"
)

const (
	controllerName = "deferred"
	concurrency    = 32
	// resyncPeriod bounds how long an object that was deleted by hand stays away.
	resyncPeriod = 10 * time.Minute
	// maxBackoff bounds how long a wrapper takes to notice new rights or a new namespace.
	maxBackoff = time.Minute
)

// Add puts the controller on a worker, whose identity must be allowed to impersonate, and to get
// service accounts.
func Add(w *workers.Worker) error {
	identities, err := newIdentities(w.Config())
	if err != nil {
		return fmt.Errorf("deferred: %w", err)
	}
	return w.Controller(controllerName).
		For(wrapper.Empty(), predicate.Funcs{UpdateFunc: edited}).
		Concurrency(concurrency).
		Backoff(100*time.Millisecond, maxBackoff).
		ResyncEvery(resyncPeriod).
		Complete(&reconciler{worker: w, identities: identities, refusals: refusals{firstAt: cache.NewExpiring()}})
}

// edited ignores status, or a rejection whose wording varies would wake its own wrapper for ever.
// A deletion raises the generation.
func edited(e event.UpdateEvent) bool {
	_, was := e.ObjectOld.GetAnnotations()[submitter.UnverifiedAnnotation]
	_, is := e.ObjectNew.GetAnnotations()[submitter.UnverifiedAnnotation]
	keepChanged := keepsObject(e.ObjectOld) != keepsObject(e.ObjectNew)
	return was != is || keepChanged || e.ObjectOld.GetUID() != e.ObjectNew.GetUID() || e.ObjectOld.GetGeneration() != e.ObjectNew.GetGeneration()
}

type reconciler struct {
	worker     *workers.Worker
	identities *identities
	refusals   refusals
}

// pass is one reconcile of one wrapper.
type pass struct {
	*reconciler
	// stored is the wrapper as the API server last gave it; d is its working copy.
	stored *unstructured.Unstructured
	d      *wrapper.Deferred
	// crdGeneration is that of the wrapped object's CRD, once converge has looked it up.
	crdGeneration int64
}

func (r *reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	p := &pass{reconciler: r, stored: wrapper.Empty()}
	err := r.worker.Client().Get(ctx, request.NamespacedName, p.stored)
	if err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	if p.d, err = wrapper.From(p.stored); err != nil {
		return reconcile.Result{}, reconcile.TerminalError(err)
	}

	var result outcome
	began := time.Now()
	if p.d.DeletionTimestamp != nil {
		result = p.finalize(ctx)
	} else {
		result = p.converge(ctx)
	}
	if result.reason == reasonInvalid {
		result.again = r.refusals.confirmAfter(refusal{wrapper: p.d.UID, wrapperGeneration: p.d.Generation, crdGeneration: p.crdGeneration}, began)
	}
	if result.condition != "" {
		if err := p.report(ctx, result); err != nil {
			return reconcile.Result{}, client.IgnoreNotFound(err)
		}
	}
	return reconcile.Result{RequeueAfter: result.again}, result.retry
}
