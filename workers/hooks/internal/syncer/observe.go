package syncer

import (
	"context"
	"errors"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/workers"
)

type childID struct {
	schema.GroupKind
	client.ObjectKey
}

func (id childID) String() string {
	if id.Namespace == "" {
		return id.Kind + " " + id.Name
	}
	return id.Kind + " " + id.ObjectKey.String()
}

// observe gathers the parent's children, which find returns for one kind, and its related objects.
func (p *pass) observe(ctx context.Context, find func(schema.GroupVersionKind) ([]*unstructured.Unstructured, error)) error {
	p.observed = map[childID]*unstructured.Unstructured{}
	for gvk, kind := range p.declared {
		if !kind.Usable() || p.parentKind.Namespaced && !kind.Namespaced {
			continue
		}
		found, err := find(gvk)
		if err != nil {
			return err
		}
		for _, object := range found {
			p.observed[childID{gvk.GroupKind(), client.ObjectKeyFromObject(object)}] = object
			p.children.Add(object, p.hook.Version, p.parent.GetNamespace())
		}
	}
	p.noticeForeignWrites()
	return p.gatherRelated(ctx)
}

func (p *pass) controlled(ctx context.Context, kind schema.GroupVersionKind) ([]*unstructured.Unstructured, error) {
	return p.list(ctx, kind, everything, workers.ControlledBy(p.parent.GetUID()), client.InNamespace(p.parent.GetNamespace()))
}

// claim returns a composite's children of one kind, after releasing those that have left the
// selector and adopting the orphans that match it.
func (p *pass) claim(ctx context.Context, kind schema.GroupVersionKind, selector labels.Selector) ([]*unstructured.Unstructured, error) {
	matches := func(object metav1.Object) bool { return selector.Matches(labels.Set(object.GetLabels())) }
	controlled, err := p.controlled(ctx, kind)
	if err != nil {
		return nil, err
	}
	var children []*unstructured.Unstructured
	for _, object := range controlled {
		if !matches(object) && !terminating(p.parent) {
			object, err = p.rewrite(ctx, object, p.update, func(o *unstructured.Unstructured) bool {
				o.SetOwnerReferences(slices.DeleteFunc(o.GetOwnerReferences(), p.isParent))
				return !matches(o)
			})
			if client.IgnoreNotFound(err) != nil {
				return nil, p.failure("releasing a "+kind.Kind, err)
			}
		}
		if object != nil && matches(object) {
			children = append(children, object)
		}
	}
	if terminating(p.parent) {
		return children, nil
	}
	if err := workers.WakeOn(ctx, blank(kind), workers.Match{Namespace: p.parent.GetNamespace(), Labels: selector, Uncontrolled: true}); err != nil {
		return nil, err
	}
	adopted, err := p.adopt(ctx, kind, selector, matches)
	return append(children, adopted...), err
}

// adopt takes the objects that have no controller, match the selector and belong to the parent.
func (p *pass) adopt(ctx context.Context, kind schema.GroupVersionKind, selector labels.Selector, belongs wanted) ([]*unstructured.Unstructured, error) {
	adoptable := func(o metav1.Object) bool {
		return metav1.GetControllerOfNoCopy(o) == nil && !terminating(o) && belongs(o)
	}
	orphans, err := p.list(ctx, kind, adoptable, workers.ControlledBy(""), client.InNamespace(p.parent.GetNamespace()), client.MatchingLabelsSelector{Selector: selector})
	if err != nil {
		return nil, err
	}
	var adopted []*unstructured.Unstructured
	for _, orphan := range orphans {
		if orphan.GetUID() == p.parent.GetUID() {
			continue
		}
		if err := p.confirmParent(ctx); err != nil {
			return nil, err
		}
		child, err := p.rewrite(ctx, orphan, p.update, func(o *unstructured.Unstructured) bool {
			if !adoptable(o) {
				return false
			}
			o.SetOwnerReferences(append(slices.DeleteFunc(o.GetOwnerReferences(), p.isParent), p.ownerReference()))
			return true
		})
		if client.IgnoreNotFound(err) != nil {
			return nil, p.failure("adopting a "+kind.Kind, err)
		}
		if child != nil && metav1.IsControlledBy(child, p.parent) {
			adopted = append(adopted, child)
		}
	}
	return adopted, nil
}

// confirmParent keeps an orphan from a parent that has just gone, with which it would be collected.
func (p *pass) confirmParent(ctx context.Context) error {
	if p.parentConfirmed.Load() {
		return nil
	}
	live, err := p.reread(ctx, p.parentKind.GroupVersionKind, p.parent)
	if err == nil && terminating(live) {
		err = errors.New("it is being deleted")
	}
	p.parentConfirmed.Store(err == nil)
	return p.failure("checking the parent before an adoption", err)
}

func (p *pass) parentID() childID {
	return childID{p.parentKind.GroupKind(), client.ObjectKeyFromObject(p.parent)}
}

func (p *pass) isParent(owner metav1.OwnerReference) bool { return owner.UID == p.parent.GetUID() }

func (p *pass) ownerReference() metav1.OwnerReference {
	return *metav1.NewControllerRef(p.parent, p.parentKind.GroupVersionKind)
}

// owned adds the parent to an object's owners, unless it is among them.
func (p *pass) owned(fields map[string]any) *unstructured.Unstructured {
	object := &unstructured.Unstructured{Object: fields}
	if owners := object.GetOwnerReferences(); !slices.ContainsFunc(owners, p.isParent) {
		object.SetOwnerReferences(append(owners, p.ownerReference()))
	}
	return object
}
