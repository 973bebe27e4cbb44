package syncer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/crdbus/crdbus/workers"
	"github.com/crdbus/crdbus/workers/hooks/internal/api"
	"github.com/crdbus/crdbus/workers/hooks/internal/webhook"
	"github.com/crdbus/crdbus/workers/hooks/internal/wire"
)

const repeatEventsAfter = 30 * time.Minute

// pass is one sync of one parent.
type pass struct {
	*target
	parentKind workers.Kind
	parent     *unstructured.Unstructured // as last read or written
	finalizing bool
	hook       *webhook.Hook // sync or finalize

	declared          map[schema.GroupVersionKind]childKind
	observed          map[childID]*unstructured.Unstructured
	children, related wire.Objects
	parentConfirmed   atomic.Bool // by a live read, for adoption
}

// Reconcile syncs a parent and reports a failure on it.
func (t *target) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	p, err := t.begin(ctx, request.NamespacedName)
	if p == nil {
		return reconcile.Result{}, err
	}
	resyncAfter, err := p.run(ctx)
	busy, _ := errors.AsType[*webhook.BusyError](err)
	switch {
	case err == nil:
		return reconcile.Result{RequeueAfter: resyncAfter}, nil
	case busy != nil && busy.After > 0:
		err = workers.RetryAfter(err, busy.After)
	case busy != nil || ctx.Err() != nil:
	case meta.IsNoMatchError(err):
		p.announceWait(err)
		if wait, ok := errors.AsType[*waitError](err); ok && wait.dispensable {
			return reconcile.Result{RequeueAfter: wait.lookAgainAfter()}, nil
		}
	default:
		p.announce(corev1.EventTypeWarning, "SyncError", "Sync error: "+err.Error())
	}
	return reconcile.Result{RequeueAfter: resyncAfter}, err // beside an error, it caps the back-off
}

// announce records an Event on the parent, unless it would repeat a recent one. Quick retries would
// otherwise use up the parent's allowance of Events, and hide the next cause.
func (p *pass) announce(eventType, reason, message string) {
	about, state := topic{p.parent.GetUID(), reason}, digestOf(message, time.Now().Truncate(repeatEventsAfter).Unix())
	if !p.isSettled(about, state) {
		p.settled.Put(about, state, 0)
		p.Event(p.parent, eventType, reason, message)
	}
}

// begin returns nil if there is no such parent, or none of this controller's.
func (t *target) begin(ctx context.Context, key client.ObjectKey) (*pass, error) {
	// The keys of objects that went with their kind must not be parked. The kind's return resyncs
	// every parent anyway.
	kind, err := t.Worker.PeekKind(ctx, byPlural(t.rule.Resource))
	if err != nil || !kind.Usable() || LacksStatus(t.definition, kind) {
		return nil, err
	}
	parent, err := t.get(ctx, kind.GroupVersionKind, key, func(o metav1.Object) bool {
		return t.labels.Matches(labels.Set(o.GetLabels())) || t.holds(o)
	})
	if parent == nil || !t.selects(parent) && !t.holds(parent) {
		return nil, err
	}
	return &pass{target: t, parentKind: kind, parent: parent}, nil
}

func (t *target) selects(parent metav1.Object) bool {
	return (t.labels.Empty() || t.labels.Matches(labels.Set(parent.GetLabels()))) &&
		(t.annotations.Empty() || t.annotations.Matches(labels.Set(parent.GetAnnotations())))
}

// holds reports whether the parent carries this controller's finalizer.
func (t *target) holds(parent metav1.Object) bool {
	return slices.Contains(parent.GetFinalizers(), t.definition.Finalizer())
}

func terminating(object metav1.Object) bool { return object.GetDeletionTimestamp() != nil }

func (p *pass) run(ctx context.Context) (resyncAfter time.Duration, err error) {
	if p.finalize == nil && p.holds(p.parent) {
		if exists, err := p.dropFinalizer(ctx); !exists || !p.selects(p.parent) {
			return 0, err
		}
	}
	p.hook, p.finalizing = p.sync, p.finalize != nil && (terminating(p.parent) || !p.selects(p.parent))
	if p.finalizing {
		p.hook = p.finalize
	}
	if err := p.resolveChildKinds(ctx); err != nil {
		return 0, err
	}
	if p.finalize != nil && !p.finalizing && !p.holds(p.parent) {
		_, err := p.editParent(ctx, "adding the finalizer", func(parent *unstructured.Unstructured) bool {
			return !terminating(parent) && p.selects(parent) && controllerutil.AddFinalizer(parent, p.definition.Finalizer())
		})
		if !p.holds(p.parent) {
			return 0, err // it has changed or gone, which starts another sync
		}
	}
	if p.hook == nil {
		return 0, errors.New("the controller has no sync hook")
	}
	if p.definition.Kind == api.Decorator {
		return p.decorate(ctx)
	}
	return p.compose(ctx)
}

func (p *pass) dropFinalizer(ctx context.Context) (exists bool, err error) {
	return p.editParent(ctx, "removing the finalizer", func(parent *unstructured.Unstructured) bool {
		return controllerutil.RemoveFinalizer(parent, p.definition.Finalizer())
	})
}

func (p *pass) editParent(ctx context.Context, doing string, edit func(*unstructured.Unstructured) bool) (exists bool, err error) {
	edited, err := p.rewrite(ctx, p.parent, p.update, edit)
	if err != nil {
		return false, p.failure(doing, client.IgnoreNotFound(err))
	}
	p.parent = edited
	return true, nil
}

// managesChildren is false once a parent's children are the garbage collector's business.
func (p *pass) managesChildren() bool {
	finalizers := p.parent.GetFinalizers()
	return !terminating(p.parent) || p.holds(p.parent) &&
		!slices.Contains(finalizers, metav1.FinalizerDeleteDependents) && !slices.Contains(finalizers, metav1.FinalizerOrphanDependents)
}

// confidential reports whether the hook's replies may quote a Secret.
func (p *pass) confidential() bool {
	return p.parentKind.GroupVersionKind == secretKind || p.children.HasSecrets() || p.related.HasSecrets()
}

func (p *pass) call(ctx context.Context, hook *webhook.Hook, request any, reply wire.Reply) error {
	parent := webhook.Parent{Kind: p.parentKind.GroupVersionKind, Key: client.ObjectKeyFromObject(p.parent)}
	err := hook.Call(ctx, webhook.Call{Parent: parent, Request: request, Confidential: p.confidential()}, reply)
	if err != nil && p.HasCredentials() {
		p.supervisor.RecheckCredentials()
	}
	return err
}

// failure describes a failed write, or is nil.
func (p *pass) failure(doing string, err error) error {
	if err == nil {
		return nil
	}
	if p.confidential() {
		err = withoutValues(err)
	}
	return fmt.Errorf("%s: %w", doing, err)
}
