package syncer

import (
	"context"
	"maps"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/crdbus/crdbus/workers/hooks/internal/api"
	"github.com/crdbus/crdbus/workers/hooks/internal/wire"
)

// afterConflict is when a decorator tries again if the change that it lost to will not wake it.
const afterConflict = 100 * time.Millisecond

func (p *pass) decorate(ctx context.Context) (time.Duration, error) {
	err := p.observe(ctx, func(kind schema.GroupVersionKind) ([]*unstructured.Unstructured, error) {
		controlled, err := p.controlled(ctx, kind)
		return slices.DeleteFunc(controlled, func(o *unstructured.Unstructured) bool {
			return o.GetAnnotations()[api.DecoratorAnnotation] != p.definition.Name
		}), err
	})
	if err != nil {
		return 0, err
	}
	var reply wire.DecoratorReply
	request := wire.DecoratorRequest{Controller: p.encoded, Object: p.parent.Object, Attachments: p.children, Related: p.related, Finalizing: p.finalizing}
	if err := p.call(ctx, p.hook, request, &reply); err != nil {
		return 0, err
	}
	attachments, err := p.desire(ctx, reply.Attachments, func(desired *unstructured.Unstructured) {
		desired.SetAnnotations(labels.Merge(desired.GetAnnotations(), labels.Set{api.DecoratorAnnotation: p.definition.Name}))
	})
	if err != nil {
		return 0, err
	}
	switch err := p.writeTarget(ctx, &reply); {
	case apierrors.IsConflict(err) && p.rule.IgnoreStatusChanges:
		return afterConflict, nil
	case err != nil:
		return reply.ResyncAfter(), p.failure("updating the object", ignoreRace(err))
	case !p.managesChildren():
		return reply.ResyncAfter(), nil
	}
	return reply.ResyncAfter(), p.reconcileChildren(ctx, attachments)
}

// writeTarget leaves p.parent as the hook saw it, so that a pass which removes the finalizer still
// reconciles the attachments.
func (p *pass) writeTarget(ctx context.Context, reply *wire.DecoratorReply) (err error) {
	object := editable(p.parent)
	withStatus := reply.Status != nil && p.setStatus(object, reply.Status)
	if withStatus && p.parentKind.HasStatus {
		if object, err = p.updateStatus(ctx, object); err != nil {
			return err
		}
		p.statusStored(object, reply.Status)
		withStatus = false
	}
	relabelled := overlay(object.GetLabels(), reply.Labels, object.SetLabels)
	annotated := overlay(object.GetAnnotations(), reply.Annotations, object.SetAnnotations)
	released := reply.Finalized && controllerutil.RemoveFinalizer(object, p.definition.Finalizer())
	if !withStatus && !relabelled && !annotated && !released {
		return nil
	}
	if object, err = p.update(ctx, object); err == nil && withStatus {
		p.statusStored(object, reply.Status)
	}
	return err
}

// overlay applies changes, where nil removes a key, and calls set if that makes a difference.
func overlay(current map[string]string, changes map[string]*string, set func(map[string]string)) bool {
	changed := labels.Merge(current, nil)
	for key, value := range changes {
		delete(changed, key)
		if value != nil {
			changed[key] = *value
		}
	}
	if maps.Equal(changed, current) {
		return false
	}
	set(changed)
	return true
}
