package tracked

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/crdchange"
	"github.com/crdbus/crdbus/workers"
)

const pageSize = 500

// prune deletes the children that are not wanted, and counts those that it found.
func (c Children) prune(ctx context.Context, parent client.Object, kinds []schema.GroupVersionKind, wanted map[types.UID]bool) (kept []Kept, found int, err error) {
	for _, kind := range kinds {
		children, err := c.list(ctx, parent, kind)
		if err != nil {
			return nil, 0, fmt.Errorf("listing children of kind %s: %w", kind.Kind, err)
		}
		for _, child := range children {
			if wanted[child.UID] || !c.tracks(parent, &child) {
				continue
			}
			found++
			user, err := c.remove(ctx, parent, &child)
			if err != nil {
				return nil, 0, fmt.Errorf("removing %s %s: %w", kind.Kind, child.Name, err)
			}
			if user != nil {
				kept = append(kept, Kept{CRD: child.Name, Object: *user})
			}
		}
	}
	slices.SortFunc(kept, func(a, b Kept) int { return strings.Compare(a.CRD, b.CRD) })
	return kept, found, nil
}

func (c Children) list(ctx context.Context, parent client.Object, kind schema.GroupVersionKind) ([]metav1.PartialObjectMetadata, error) {
	state, err := c.Worker.Kind(ctx, empty(kind))
	if err != nil || state.State == workers.KindAbsent {
		return nil, err
	}
	if !state.Usable() {
		// The version that was recorded may have been retired since.
		if mapping, err := c.Worker.Client().RESTMapper().RESTMapping(kind.GroupKind()); err == nil {
			kind = mapping.GroupVersionKind
		}
	}
	list := metadataList(kind)
	err = c.Worker.Client().List(ctx, list, client.MatchingLabelsSelector{Selector: c.selector(parent)})
	for i := range list.Items {
		list.Items[i].SetGroupVersionKind(kind)
	}
	return list.Items, err
}

// remove deletes a child, unless it is a CRD in use; it then returns one of the objects that use it.
func (c Children) remove(ctx context.Context, parent client.Object, child *metav1.PartialObjectMetadata) (*client.ObjectKey, error) {
	if child.DeletionTimestamp != nil {
		return nil, nil
	}
	if child.GroupVersionKind().GroupKind() == crdKind && !c.DeleteCRDsInUse {
		if user, err := c.findUser(ctx, parent, child.Name); user != nil || err != nil {
			return user, err
		}
	}
	return nil, client.IgnoreNotFound(c.Worker.Client().Delete(ctx, child,
		client.Preconditions{UID: &child.UID}, client.PropagationPolicy(metav1.DeletePropagationBackground)))
}

// findUser asks the API server, because a cache may lag, or be confined to some namespaces.
func (c Children) findUser(ctx context.Context, parent client.Object, crdName string) (*client.ObjectKey, error) {
	var crd apiextensionsv1.CustomResourceDefinition
	if err := c.Worker.APIReader().Get(ctx, client.ObjectKey{Name: crdName}, &crd); err != nil {
		return nil, client.IgnoreNotFound(err)
	}
	if crd.Status.AcceptedNames.Kind == "" {
		return nil, nil // Its names clashed with another CRD's, so it never had objects.
	}
	version := crdchange.ListVersion(&crd)
	if version == "" {
		return nil, errors.New("it serves no version, so its objects cannot be counted")
	}
	kind := schema.GroupVersionKind{Group: crd.Spec.Group, Version: version, Kind: crd.Status.AcceptedNames.Kind}
	if err := workers.WakeOn(ctx, empty(kind), workers.Match{}); err != nil {
		return nil, err
	}
	// While a parent is being deleted, a kind that the watcher has yet to see would list as empty.
	if state, err := c.Worker.Kind(ctx, empty(kind)); err != nil {
		return nil, err
	} else if state.State == workers.KindAbsent {
		return nil, errors.New("its kind is not known yet, so its objects cannot be counted")
	}

	for next := ""; ; {
		page := metadataList(kind)
		if err := c.Worker.APIReader().List(ctx, page, client.Limit(pageSize), client.Continue(next)); err != nil {
			return nil, err
		}
		for _, object := range page.Items {
			object.SetGroupVersionKind(kind)
			if !c.belongsTo(parent, &object) {
				return new(client.ObjectKeyFromObject(&object)), nil
			}
		}
		if next = page.Continue; next == "" {
			return nil, nil
		}
	}
}

func metadataList(kind schema.GroupVersionKind) *metav1.PartialObjectMetadataList {
	list := &metav1.PartialObjectMetadataList{}
	list.SetGroupVersionKind(kind.GroupVersion().WithKind(kind.Kind + "List"))
	return list
}
