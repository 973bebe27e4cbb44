package workers

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

// kubeClient finds the kind of each write, and leaves the request to controller-runtime.
type kubeClient struct{ reader }

func (c *kubeClient) Scheme() *runtime.Scheme     { return c.worker.scheme }
func (c *kubeClient) RESTMapper() meta.RESTMapper { return recordMapper{c.worker} }

func (c *kubeClient) GroupVersionKindFor(object runtime.Object) (schema.GroupVersionKind, error) {
	return apiutil.GVKForObject(object, c.worker.scheme)
}

func (c *kubeClient) IsObjectNamespaced(object runtime.Object) (bool, error) {
	return apiutil.IsObjectNamespaced(object, c.worker.scheme, c.RESTMapper())
}

// subject is a runtime.Object or a runtime.ApplyConfiguration.
type subject any

func (w *Worker) refOfSubject(object subject) (protocol.Ref, error) {
	switch object := object.(type) {
	case runtime.Object:
		return w.refOf(object)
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

func (c *kubeClient) send(ctx context.Context, object subject, subresource string, request func(client.Client) error) error {
	w := c.worker
	ref, err := w.refOfSubject(object)
	if err != nil {
		return err
	}
	s := w.sessionOf(ctx)
	return w.api.withKind(ctx, s, ref, func(kind protocol.Kind) error {
		writer, err := w.api.writer(kind)
		if err != nil {
			return err
		}
		if kind.IsSecret() {
			data, _ := json.Marshal(object) // a Secret that cannot be encoded is not sent either
			s.noteSecret(document.Document(data))
		}
		if err = request(writer); subresource == "" || (subresource == "status" && kind.HasStatus) {
			return asKindError(err)
		}
		return err
	})
}

// put is send for requests that need the kind to exist, and so wait for it even during a deletion.
func (c *kubeClient) put(ctx context.Context, object subject, request func(client.Client) error) error {
	err := c.send(ctx, object, "", request)
	if gone, ok := errors.AsType[*goneKindError](err); ok {
		ref, _ := c.worker.refOfSubject(object)
		c.worker.sessionOf(ctx).noteMissing(ref)
		return gone.noMatch
	}
	return err
}

func (c *kubeClient) Create(ctx context.Context, object client.Object, opts ...client.CreateOption) error {
	return c.put(ctx, object, func(to client.Client) error { return to.Create(ctx, object, opts...) })
}

func (c *kubeClient) Apply(ctx context.Context, object runtime.ApplyConfiguration, opts ...client.ApplyOption) error {
	return c.put(ctx, object, func(to client.Client) error { return to.Apply(ctx, object, opts...) })
}

func (c *kubeClient) Update(ctx context.Context, object client.Object, opts ...client.UpdateOption) error {
	return c.send(ctx, object, "", func(to client.Client) error { return to.Update(ctx, object, opts...) })
}

func (c *kubeClient) Patch(ctx context.Context, object client.Object, patch client.Patch, opts ...client.PatchOption) error {
	request := func(to client.Client) error { return to.Patch(ctx, object, patch, opts...) }
	if patch.Type() == client.Apply.Type() { //nolint:staticcheck // reconcilers still use it
		return c.put(ctx, object, request)
	}
	return c.send(ctx, object, "", request)
}

func (c *kubeClient) Delete(ctx context.Context, object client.Object, opts ...client.DeleteOption) error {
	return c.send(ctx, object, "", func(to client.Client) error { return to.Delete(ctx, object, opts...) })
}

func (c *kubeClient) DeleteAllOf(ctx context.Context, object client.Object, opts ...client.DeleteAllOfOption) error {
	err := c.send(ctx, object, "", func(to client.Client) error { return to.DeleteAllOf(ctx, object, opts...) })
	if _, gone := errors.AsType[*goneKindError](err); gone {
		return nil
	}
	return err
}

func (c *kubeClient) Status() client.SubResourceWriter { return c.SubResource("status") }

func (c *kubeClient) SubResource(name string) client.SubResourceClient {
	return &subresourceClient{c, name}
}

type subresourceClient struct {
	parent *kubeClient
	name   string
}

func (c *subresourceClient) send(ctx context.Context, object subject, request func(client.SubResourceClient) error) error {
	return c.parent.send(ctx, object, c.name, func(to client.Client) error { return request(to.SubResource(c.name)) })
}

func (c *subresourceClient) Get(ctx context.Context, object, into client.Object, opts ...client.SubResourceGetOption) error {
	return c.send(ctx, object, func(to client.SubResourceClient) error { return to.Get(ctx, object, into, opts...) })
}

func (c *subresourceClient) Create(ctx context.Context, object, body client.Object, opts ...client.SubResourceCreateOption) error {
	return c.send(ctx, object, func(to client.SubResourceClient) error { return to.Create(ctx, object, body, opts...) })
}

func (c *subresourceClient) Update(ctx context.Context, object client.Object, opts ...client.SubResourceUpdateOption) error {
	return c.send(ctx, object, func(to client.SubResourceClient) error { return to.Update(ctx, object, opts...) })
}

func (c *subresourceClient) Patch(ctx context.Context, object client.Object, patch client.Patch, opts ...client.SubResourcePatchOption) error {
	return c.send(ctx, object, func(to client.SubResourceClient) error { return to.Patch(ctx, object, patch, opts...) })
}

func (c *subresourceClient) Apply(ctx context.Context, object runtime.ApplyConfiguration, opts ...client.SubResourceApplyOption) error {
	return c.send(ctx, object, func(to client.SubResourceClient) error { return to.Apply(ctx, object, opts...) })
}
