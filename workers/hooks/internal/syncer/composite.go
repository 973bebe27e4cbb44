package syncer

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/builtin"
	"github.com/crdbus/crdbus/workers/hooks/internal/api"
	"github.com/crdbus/crdbus/workers/hooks/internal/wire"
)

// answer is what a composite's hook wants for one version of the parent.
type answer struct {
	wire.Outcome
	children []*child
}

func (p *pass) compose(ctx context.Context) (time.Duration, error) {
	selector, err := p.childSelector()
	if err != nil {
		return 0, err
	}
	err = p.observe(ctx, func(kind schema.GroupVersionKind) ([]*unstructured.Unstructured, error) {
		return p.claim(ctx, kind, selector)
	})
	if err != nil {
		return 0, err
	}
	generation := p.parent.GetGeneration()
	var wanted answer
	if p.definition.Rolls() && p.managesChildren() {
		wanted, err = p.roll(ctx, selector)
	} else {
		wanted, err = p.ask(ctx, p.parent.Object)
	}
	if err != nil {
		return 0, err
	}
	if wanted.Finalized {
		exists, err := p.dropFinalizer(ctx)
		if !exists || terminating(p.parent) && len(p.parent.GetFinalizers()) == 0 {
			return 0, err
		}
	}
	for _, c := range wanted.children {
		if !selector.Matches(labels.Set(c.desired.GetLabels())) {
			return wanted.ResyncAfter(), fmt.Errorf("the labels of the desired %s do not match the parent's selector %s", c.id, selector)
		}
	}
	if p.managesChildren() {
		err = p.reconcileChildren(ctx, wanted.children)
	}
	return wanted.ResyncAfter(), errors.Join(err, p.writeCompositeStatus(ctx, wanted.Status, generation))
}

func (p *pass) childSelector() (labels.Selector, error) {
	if p.definition.GenerateSelector {
		return labels.SelectorFromValidatedSet(labels.Set{api.ControllerUIDLabel: string(p.parent.GetUID())}), nil
	}
	var selector metav1.LabelSelector
	fields, _, err := unstructured.NestedMap(p.parent.Object, "spec", "selector")
	if err == nil {
		err = runtime.DefaultUnstructuredConverter.FromUnstructured(fields, &selector)
	}
	if err != nil || len(selector.MatchLabels)+len(selector.MatchExpressions) == 0 {
		return nil, errors.New("spec.selector must have matchLabels or matchExpressions, unless the controller sets generateSelector")
	}
	return selectorOrEverything("spec.selector", &selector)
}

func (p *pass) ask(ctx context.Context, parent map[string]any) (answer, error) {
	var reply wire.CompositeReply
	request := wire.CompositeRequest{Controller: p.encoded, Parent: parent, Children: p.children, Related: p.related, Finalizing: p.finalizing}
	if err := p.call(ctx, p.hook, request, &reply); err != nil {
		return answer{}, err
	}
	children, err := p.desire(ctx, reply.Children, func(desired *unstructured.Unstructured) {
		if _, labelled := desired.GetLabels()[api.ControllerUIDLabel]; p.definition.GenerateSelector && !labelled {
			desired.SetLabels(labels.Merge(desired.GetLabels(), labels.Set{api.ControllerUIDLabel: string(p.parent.GetUID())}))
		}
	})
	return answer{reply.Outcome, children}, err
}

func (p *pass) writeCompositeStatus(ctx context.Context, fromHook map[string]any, generation int64) error {
	if !p.parentKind.HasStatus {
		return nil
	}
	var status map[string]any
	sent := false
	written, err := p.rewrite(ctx, p.parent, p.updateStatus, func(parent *unstructured.Unstructured) bool {
		status = map[string]any{}
		if builtin.IsGroup(p.parentKind.Group) {
			// Kubernetes keeps this status too, and would restore whatever was left out.
			current, _ := parent.Object["status"].(map[string]any)
			maps.Copy(status, current)
			maps.Copy(status, fromHook)
		} else {
			maps.Copy(status, fromHook)
			status["observedGeneration"] = generation
		}
		sent = p.setStatus(parent, status)
		return sent
	})
	if err == nil && sent {
		p.statusStored(written, status)
	}
	return p.failure("writing the status", ignoreRace(err))
}
