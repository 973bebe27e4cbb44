package client

import (
	"context"

	"github.com/goccy/go-json"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/mapper"
	"github.com/crdbus/crdbus/workers/internal/objects"
)

// unstructuredWriter makes the commonest writes of one kind's unstructured objects itself, and leaves all
// others to controller-runtime. That client scans each answer six times, and has no place for another decoder.
type unstructuredWriter struct {
	ctrlclient.Client
	rest rest.Interface
	kind protocol.Kind
}

func newKindClient(kind protocol.Kind, config *rest.Config, options ctrlclient.Options) (ctrlclient.Client, error) {
	options.Mapper = mapper.Of(kind)
	general, err := ctrlclient.New(config, options)
	if err != nil {
		return nil, err
	}
	const asJSON, asUnstructured = true, true
	restClient, err := apiutil.RESTClientForGVK(kind.GroupVersionKind(), asJSON, asUnstructured, config, serializer.CodecFactory{}, options.HTTPClient)
	return unstructuredWriter{general, restClient, kind}, err
}

func (w unstructuredWriter) Create(ctx context.Context, object ctrlclient.Object, opts ...ctrlclient.CreateOption) error {
	loose, ok := object.(*unstructured.Unstructured)
	if !ok {
		return w.Client.Create(ctx, object, opts...)
	}
	options := (&ctrlclient.CreateOptions{}).ApplyOptions(opts).AsCreateOptions()
	return w.send(ctx, w.rest.Post(), options, loose)
}

func (w unstructuredWriter) Update(ctx context.Context, object ctrlclient.Object, opts ...ctrlclient.UpdateOption) error {
	loose, ok := object.(*unstructured.Unstructured)
	if !ok {
		return w.Client.Update(ctx, object, opts...)
	}
	options := (&ctrlclient.UpdateOptions{}).ApplyOptions(opts).AsUpdateOptions()
	return w.send(ctx, w.rest.Put().Name(loose.GetName()), options, loose)
}

func (w unstructuredWriter) SubResource(name string) ctrlclient.SubResourceClient {
	if name != "status" {
		return w.Client.SubResource(name)
	}
	return unstructuredStatusWriter{w.Client.SubResource(name), w}
}

type unstructuredStatusWriter struct {
	ctrlclient.SubResourceClient
	objects unstructuredWriter
}

func (w unstructuredStatusWriter) Update(ctx context.Context, object ctrlclient.Object, opts ...ctrlclient.SubResourceUpdateOption) error {
	options := (&ctrlclient.SubResourceUpdateOptions{}).ApplyOptions(opts)
	loose, ok := object.(*unstructured.Unstructured)
	if !ok || options.SubResourceBody != nil {
		return w.SubResourceClient.Update(ctx, object, opts...)
	}
	return w.objects.send(ctx, w.objects.rest.Put().Name(loose.GetName()).SubResource("status"), options.AsUpdateOptions(), loose)
}

// send completes a request, and replaces object with the API server's answer.
func (w unstructuredWriter) send(ctx context.Context, request *rest.Request, options runtime.Object, object *unstructured.Unstructured) error {
	body, err := json.Marshal(object.Object)
	if err != nil {
		return err
	}
	doc, err := documentOf(request.NamespaceIfScoped(object.GetNamespace(), w.kind.Namespaced).Resource(w.kind.Resource).
		SpecificallyVersionedParams(options, metav1.ParameterCodec, metav1.SchemeGroupVersion).
		SetHeader("Content-Type", runtime.ContentTypeJSON).SetHeader("Accept", runtime.ContentTypeJSON).Body(body).Do(ctx))
	if err != nil {
		return err
	}
	return objects.Decode(doc, w.kind, object)
}
