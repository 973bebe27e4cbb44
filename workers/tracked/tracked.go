// Package tracked lets a namespaced parent own children that an owner reference cannot tie to it:
// cluster-scoped ones such as CRDs, and those in other namespaces.
//
// Each child carries the parent's UID in a label from the request that creates it, and the parent
// has a finalizer before any child exists, so no crash leaks a child. An object that the parent did
// not create is never changed or deleted. Deleting a CRD deletes all its objects, so a CRD that
// still has others' objects is kept, and a change to it that would lose their data is refused,
// unless the author opts in. A change to a child wakes the parent.
package tracked

import (
	"context"
	"fmt"
	"slices"
	"strings"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/crdbus/crdbus/workers"
)

const (
	// parentAnnotation is only for people.
	parentAnnotation = "crdbus.dev/parent"
	// childAnnotation holds the child's own identity, which tells it from a copy that kept the label.
	childAnnotation = "crdbus.dev/child"
	// neverCurrent makes an apply fail on an object that exists: etcd's first write is revision 2.
	neverCurrent = "1"
)

var crdKind = apiextensionsv1.Kind("CustomResourceDefinition")

// Children manages the tracked children of one controller's parents.
type Children struct {
	Worker *workers.Worker
	// Name, such as "example.com/children", is the parent's finalizer, the children's label, the
	// field manager, and the annotation in which the parent lists its children's kinds. It must
	// never change, and must differ between controllers.
	Name string
	// DeleteCRDsInUse deletes or changes a CRD even though other people's objects, or fields of them,
	// go with it.
	DeleteCRDsInUse bool
}

// Result says what Sync could not finish. The parent is woken when that may have changed.
type Result struct {
	// Kept lists the unwanted CRDs that still have others' objects. Show them in the parent's
	// status: a parent that is being deleted stays until there are none.
	Kept []Kept
	// Released is true when the parent is being deleted and all its children have gone. It may no
	// longer exist, so do not write its status.
	Released bool
}

// Kept is a CRD that was not deleted.
type Kept struct {
	CRD string
	// Object is one of the objects that are not the parent's.
	Object client.ObjectKey
}

func (k Kept) String() string {
	return fmt.Sprintf("CRD %s is kept because it still has others' objects, such as %s", k.CRD, strings.TrimPrefix(k.Object.String(), "/"))
}

// Sync makes desired the parent's only tracked children, by server-side apply. They may come in any
// order, and one may be the CRD of another. For a parent that is being deleted it ignores desired,
// removes the children, and then the finalizer.
//
// Call it with the reconcile's context, and before changing the parent in memory, since it may
// overwrite parent with the API server's answer. It needs get, list, patch, create and delete on
// the children's kinds, and list on the kinds that child CRDs define.
func (c Children) Sync(ctx context.Context, parent client.Object, desired ...client.Object) (Result, error) {
	deleting := parent.GetDeletionTimestamp() != nil
	if deleting {
		if !controllerutil.ContainsFinalizer(parent, c.Name) {
			return Result{Released: true}, nil
		}
		desired = nil
	}
	children, err := c.prepare(parent, desired)
	if err != nil {
		return Result{}, err
	}
	kinds, err := c.recordKinds(ctx, parent, children)
	if err != nil {
		return Result{}, err
	}
	for _, kind := range kinds {
		if err := workers.WakeOn(ctx, empty(kind), workers.Match{Labels: c.selector(parent)}); err != nil {
			return Result{}, err
		}
	}
	wanted := map[types.UID]bool{}
	for _, child := range children {
		if err := c.apply(ctx, parent, child); err != nil {
			return Result{}, fmt.Errorf("%s %s: %w", child.GetKind(), child.GetName(), err)
		}
		wanted[child.GetUID()] = true
	}

	kept, left, err := c.prune(ctx, parent, kinds, wanted)
	if err != nil || !deleting || left > 0 {
		return Result{Kept: kept}, err
	}
	err = c.patch(ctx, parent, func() bool { return controllerutil.RemoveFinalizer(parent, c.Name) })
	return Result{Released: client.IgnoreNotFound(err) == nil}, client.IgnoreNotFound(err)
}

func (c Children) selector(parent client.Object) labels.Selector {
	return labels.SelectorFromSet(labels.Set{c.Name: string(parent.GetUID())})
}

func (c Children) tracks(parent, child client.Object) bool {
	recorded := child.GetAnnotations()[childAnnotation]
	if child.GetNamespace() == "" {
		// The API server drops a namespace that was given to a cluster-scoped child.
		recorded = recorded[:strings.LastIndex(recorded, "/")+1]
	}
	return child.GetLabels()[c.Name] == string(parent.GetUID()) && recorded == identity(child)
}

// identity is Kind.group/name/namespace.
func identity(child client.Object) string {
	return child.GetObjectKind().GroupVersionKind().GroupKind().String() + "/" + child.GetName() + "/" + child.GetNamespace()
}

// prepare returns marked copies of the children, with the CRDs first.
func (c Children) prepare(parent client.Object, desired []client.Object) ([]*unstructured.Unstructured, error) {
	var crds, others []*unstructured.Unstructured
	for _, object := range desired {
		kind, err := c.Worker.Client().GroupVersionKindFor(object)
		if err != nil {
			return nil, err
		}
		fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(object.DeepCopyObject())
		if err != nil {
			return nil, err
		}
		delete(fields, "status")
		child := &unstructured.Unstructured{Object: fields}
		child.SetGroupVersionKind(kind)
		child.SetLabels(labels.Merge(child.GetLabels(), labels.Set{c.Name: string(parent.GetUID())}))
		child.SetAnnotations(labels.Merge(child.GetAnnotations(), labels.Set{
			parentAnnotation: client.ObjectKeyFromObject(parent).String(), childAnnotation: identity(child),
		}))
		if kind.GroupKind() == crdKind {
			crds = append(crds, child)
		} else {
			others = append(others, child)
		}
	}
	return append(crds, others...), nil
}

// recordKinds puts the finalizer and the children's kinds on the parent, and returns every kind that
// it has ever had children of. Each is stored as Kind.version.group.
func (c Children) recordKinds(ctx context.Context, parent client.Object, children []*unstructured.Unstructured) ([]schema.GroupVersionKind, error) {
	latest := map[schema.GroupKind]schema.GroupVersionKind{}
	for _, text := range strings.Fields(parent.GetAnnotations()[c.Name]) {
		kind, _ := schema.ParseKindArg(text)
		if kind == nil {
			return nil, fmt.Errorf("annotation %s is damaged: %q is not Kind.version.group", c.Name, text)
		}
		latest[kind.GroupKind()] = *kind
	}
	for _, child := range children {
		latest[child.GroupVersionKind().GroupKind()] = child.GroupVersionKind()
	}
	var (
		kinds []schema.GroupVersionKind
		texts []string
	)
	for _, kind := range latest {
		kinds, texts = append(kinds, kind), append(texts, kind.Kind+"."+kind.Version+"."+kind.Group)
	}
	if parent.GetDeletionTimestamp() != nil {
		return kinds, nil
	}
	slices.Sort(texts)
	record := strings.Join(texts, " ")
	return kinds, c.patch(ctx, parent, func() bool {
		changed := parent.GetAnnotations()[c.Name] != record
		parent.SetAnnotations(labels.Merge(parent.GetAnnotations(), labels.Set{c.Name: record}))
		return controllerutil.AddFinalizer(parent, c.Name) || changed
	})
}

// patch writes what change does to the parent, if change reports that it did something.
func (c Children) patch(ctx context.Context, parent client.Object, change func() bool) error {
	before := client.MergeFromWithOptions(parent.DeepCopyObject().(client.Object), client.MergeFromWithOptimisticLock{})
	if !change() {
		return nil
	}
	return c.Worker.Client().Patch(ctx, parent, before)
}

// apply fills child in from the answer.
func (c Children) apply(ctx context.Context, parent client.Object, child *unstructured.Unstructured) error {
	existing := empty(child.GroupVersionKind())
	err := c.Worker.Client().Get(ctx, client.ObjectKeyFromObject(child), existing)
	switch {
	case apierrors.IsNotFound(err):
		child.SetResourceVersion(neverCurrent)
	case err != nil:
		return err
	case !c.tracks(parent, existing):
		return fmt.Errorf("it exists, and %s did not create it", client.ObjectKeyFromObject(parent))
	default:
		child.SetUID(existing.GetUID())
		if child.GroupVersionKind().GroupKind() == crdKind {
			if err := c.checkCRD(ctx, parent, child, existing); err != nil {
				return err
			}
		}
	}
	return c.write(ctx, child)
}

func (c Children) write(ctx context.Context, child *unstructured.Unstructured, options ...client.ApplyOption) error {
	return c.Worker.Client().Apply(ctx, client.ApplyConfigurationFromUnstructured(child), append(options, client.FieldOwner(c.Name), client.ForceOwnership)...)
}

func empty(kind schema.GroupVersionKind) *unstructured.Unstructured {
	object := &unstructured.Unstructured{}
	object.SetGroupVersionKind(kind)
	return object
}
