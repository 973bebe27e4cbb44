package client

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/objects"
)

// writer is all of controller-runtime's client interface but Get and List. It finds the kind of each
// write, and leaves the request to controller-runtime's own client.
type writer struct {
	scheme  *runtime.Scheme
	callers *callers
	api     *apiServer
	secrets *secretBodies
	mapper  meta.RESTMapper
}

func (w *writer) Scheme() *runtime.Scheme     { return w.scheme }
func (w *writer) RESTMapper() meta.RESTMapper { return w.mapper }

func (w *writer) GroupVersionKindFor(object runtime.Object) (schema.GroupVersionKind, error) {
	return apiutil.GVKForObject(object, w.scheme)
}

// IsObjectNamespaced asks about a list's items, so that a missing kind is noted by its own name.
func (w *writer) IsObjectNamespaced(object runtime.Object) (bool, error) {
	gvk, err := objects.KindOf(w.scheme, object)
	if err != nil {
		return false, err
	}
	return apiutil.IsGVKNamespaced(gvk, w.mapper)
}

// subject is a runtime.Object or a runtime.ApplyConfiguration.
type subject any

func (w *writer) refOf(object subject) (protocol.Ref, error) {
	switch object := object.(type) {
	case runtime.Object:
		return objects.RefOf(w.scheme, object)
	case interface {
		GetAPIVersion() *string
		GetKind() *string
	}:
		if apiVersion, kind := object.GetAPIVersion(), object.GetKind(); apiVersion != nil && kind != nil {
			return protocol.RefOf(schema.FromAPIVersionAndKind(*apiVersion, *kind)), nil
		}
	}
	return protocol.Ref{}, fmt.Errorf("%T has no apiVersion and kind", object)
}

func (w *writer) send(ctx context.Context, object subject, subresource string, request func(ctrlclient.Client) error) error {
	ref, err := w.refOf(object)
	if err != nil {
		return err
	}
	who := w.callers.of(ctx)
	return w.api.withKind(ctx, who, ref, func(kind protocol.Kind) error {
		to, err := w.api.writer(kind)
		if err != nil {
			return err
		}
		if kind.IsSecret() {
			data, _ := json.Marshal(object) // A Secret that cannot be encoded is not sent either.
			who.noteSecret(document.Document(data))
		}
		err = request(to)
		// A subresource that the kind does not have gives the same 404 as a kind that is not served.
		if subresource == "" || (subresource == "status" && kind.HasStatus) {
			return asKindError(err)
		}
		return err
	})
}

// sendNeedingKind is send for a request that creates an object. Its key waits for a missing kind
// even during a deletion, when other requests find that the kind's objects are simply gone.
func (w *writer) sendNeedingKind(ctx context.Context, object subject, request func(ctrlclient.Client) error) error {
	err := w.send(ctx, object, "", request)
	if gone, ok := errors.AsType[*goneKindError](err); ok {
		w.callers.of(ctx).noteMissing(gone.ref)
		return noMatch(gone.ref)
	}
	return err
}

func (w *writer) Create(ctx context.Context, object ctrlclient.Object, opts ...ctrlclient.CreateOption) error {
	err := w.sendNeedingKind(ctx, object, func(to ctrlclient.Client) error { return to.Create(ctx, object, opts...) })
	if err == nil && isWholeSecret(object) {
		w.secrets.keepWritten(object, (&ctrlclient.CreateOptions{}).ApplyOptions(opts).AsCreateOptions().DryRun)
	}
	return err
}

func (w *writer) Apply(ctx context.Context, object runtime.ApplyConfiguration, opts ...ctrlclient.ApplyOption) error {
	return w.sendNeedingKind(ctx, object, func(to ctrlclient.Client) error { return to.Apply(ctx, object, opts...) })
}

func (w *writer) Update(ctx context.Context, object ctrlclient.Object, opts ...ctrlclient.UpdateOption) error {
	err := w.send(ctx, object, "", func(to ctrlclient.Client) error { return to.Update(ctx, object, opts...) })
	if err == nil && isWholeSecret(object) {
		w.secrets.keepWritten(object, (&ctrlclient.UpdateOptions{}).ApplyOptions(opts).AsUpdateOptions().DryRun)
	}
	return err
}

func (w *writer) Patch(ctx context.Context, object ctrlclient.Object, patch ctrlclient.Patch, opts ...ctrlclient.PatchOption) error {
	request := func(to ctrlclient.Client) error { return to.Patch(ctx, object, patch, opts...) }
	var err error
	if patch.Type() == ctrlclient.Apply.Type() { //nolint:staticcheck // reconcilers still use it
		err = w.sendNeedingKind(ctx, object, request)
	} else {
		err = w.send(ctx, object, "", request)
	}
	if err == nil && isWholeSecret(object) {
		w.secrets.keepWritten(object, (&ctrlclient.PatchOptions{}).ApplyOptions(opts).AsPatchOptions().DryRun)
	}
	return err
}

func (w *writer) Delete(ctx context.Context, object ctrlclient.Object, opts ...ctrlclient.DeleteOption) error {
	return w.send(ctx, object, "", func(to ctrlclient.Client) error { return to.Delete(ctx, object, opts...) })
}

func (w *writer) DeleteAllOf(ctx context.Context, object ctrlclient.Object, opts ...ctrlclient.DeleteAllOfOption) error {
	err := w.send(ctx, object, "", func(to ctrlclient.Client) error { return to.DeleteAllOf(ctx, object, opts...) })
	if _, gone := errors.AsType[*goneKindError](err); gone {
		return nil
	}
	return err
}

func (w *writer) Status() ctrlclient.SubResourceWriter { return w.SubResource("status") }

func (w *writer) SubResource(name string) ctrlclient.SubResourceClient {
	return &subresourceClient{w.send, name}
}

type subresourceClient struct {
	sendTo func(ctx context.Context, object subject, subresource string, request func(ctrlclient.Client) error) error
	name   string
}

func (c *subresourceClient) send(ctx context.Context, object subject, request func(ctrlclient.SubResourceClient) error) error {
	return c.sendTo(ctx, object, c.name, func(to ctrlclient.Client) error { return request(to.SubResource(c.name)) })
}

func (c *subresourceClient) Get(ctx context.Context, object, into ctrlclient.Object, opts ...ctrlclient.SubResourceGetOption) error {
	return c.send(ctx, object, func(to ctrlclient.SubResourceClient) error { return to.Get(ctx, object, into, opts...) })
}

func (c *subresourceClient) Create(ctx context.Context, object, body ctrlclient.Object, opts ...ctrlclient.SubResourceCreateOption) error {
	return c.send(ctx, object, func(to ctrlclient.SubResourceClient) error { return to.Create(ctx, object, body, opts...) })
}

func (c *subresourceClient) Update(ctx context.Context, object ctrlclient.Object, opts ...ctrlclient.SubResourceUpdateOption) error {
	return c.send(ctx, object, func(to ctrlclient.SubResourceClient) error { return to.Update(ctx, object, opts...) })
}

func (c *subresourceClient) Patch(ctx context.Context, object ctrlclient.Object, patch ctrlclient.Patch, opts ...ctrlclient.SubResourcePatchOption) error {
	return c.send(ctx, object, func(to ctrlclient.SubResourceClient) error { return to.Patch(ctx, object, patch, opts...) })
}

func (c *subresourceClient) Apply(ctx context.Context, object runtime.ApplyConfiguration, opts ...ctrlclient.SubResourceApplyOption) error {
	return c.send(ctx, object, func(to ctrlclient.SubResourceClient) error { return to.Apply(ctx, object, opts...) })
}
