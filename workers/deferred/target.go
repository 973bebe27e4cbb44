package deferred

import (
	"context"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/dynamic"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/serverside"
	"github.com/crdbus/crdbus/internal/wrapper"
	"github.com/crdbus/crdbus/workers"
)

// target is the wrapped object's place in the API, reached as the submitter.
type target struct {
	as   dynamic.Interface
	api  dynamic.ResourceInterface
	kind workers.Kind
	name string
	// namespace is empty for a cluster-scoped kind.
	namespace string
}

// kindOf returns a kindError, and parks the key, unless the API server serves the kind.
func (p *pass) kindOf(ctx context.Context, ref wrapper.Reference) (workers.Kind, error) {
	sample := &unstructured.Unstructured{}
	sample.SetGroupVersionKind(ref.GroupVersionKind())
	kind, err := p.worker.Kind(ctx, sample)
	if err != nil {
		return kind, err
	}
	switch protocol.Reason(kind.Reason) {
	case protocol.ReasonForbidden, protocol.ReasonTooLarge, protocol.ReasonNotWatchable:
		// These stop the watcher from caching the kind for another controller, not us from writing.
		return kind, nil
	}
	if !kind.Usable() {
		return kind, kindError{kind}
	}
	return kind, nil
}

func newTarget(as dynamic.Interface, kind workers.Kind, ref wrapper.Reference) target {
	t := target{as: as, kind: kind, name: ref.Name}
	if kind.Namespaced {
		t.namespace = ref.Namespace
	}
	t.api = as.Resource(kind.GroupVersion().WithResource(kind.Resource)).Namespace(t.namespace)
	return t
}

// followDefinition wakes the wrapper when the CRD changes: a new schema may accept a rejected
// object, and a CRD that is deleted takes the object with it.
func (t target) followDefinition(ctx context.Context) error {
	if t.kind.Group == "" {
		return nil
	}
	return workers.WakeOn(ctx, workers.Resource(apiextensionsv1.SchemeGroupVersion.String(), "customresourcedefinitions"),
		workers.Match{Names: []string{t.kind.Resource + "." + t.kind.Group}})
}

func (t target) get(ctx context.Context) (*unstructured.Unstructured, error) {
	return t.api.Get(ctx, t.name, metav1.GetOptions{})
}

// create fails with a conflict if the object exists.
func (t target) create(ctx context.Context, object *unstructured.Unstructured, manager string) (*unstructured.Unstructured, error) {
	return serverside.Writer{API: t.api, Manager: manager}.Create(ctx, t.place(object, ""))
}

// rehearse says whether the API server would accept the object.
func (t target) rehearse(ctx context.Context, object *unstructured.Unstructured, manager string) error {
	_, err := serverside.Writer{API: t.api, Manager: manager, DryRun: true}.Create(ctx, t.place(object, ""))
	if apierrors.IsConflict(err) && !serverside.IsFieldConflict(err) {
		return nil // It exists already.
	}
	return err
}

// update fails with a conflict unless the object is still as it was read.
func (t target) update(ctx context.Context, object, read *unstructured.Unstructured, manager string, stance serverside.Stance) (err error) {
	writer := serverside.Writer{API: t.api, Manager: manager, Stance: stance}
	object = t.place(object, read.GetResourceVersion())
	// Without the UID, an apply would create an object that has been deleted since it was read.
	object.SetUID(read.GetUID())
	if t.kind.GroupKind() == serverside.CRDKind {
		_, err = serverside.CRDWriter{Writer: writer, Objects: t.as}.Update(ctx, object, read)
	} else {
		_, err = writer.Update(ctx, object, read)
	}
	return err
}

func (t target) place(object *unstructured.Unstructured, resourceVersion string) *unstructured.Unstructured {
	object = object.DeepCopy()
	object.SetNamespace(t.namespace)
	object.SetResourceVersion(resourceVersion)
	return object
}

func annotate(object *unstructured.Unstructured, key, value string) {
	annotations := object.GetAnnotations()
	if annotations == nil {
		annotations = map[string]string{}
	}
	annotations[key] = value
	object.SetAnnotations(annotations)
}
