package client

import (
	"context"
	"unsafe"

	"github.com/goccy/go-json"
	"github.com/tidwall/gjson"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/objects"
)

// unstructuredWriter is controller-runtime's client for one kind, except that it creates and updates
// unstructured objects by itself. The requests are the same, but Kubernetes' codec would go over each
// body and each answer several times.
type unstructuredWriter struct {
	ctrlclient.Client
	rest rest.Interface
	kind protocol.Kind
}

func newUnstructuredWriter(kind protocol.Kind, config *rest.Config, options ctrlclient.Options) (*unstructuredWriter, error) {
	const jsonOnly, isUnstructured = true, true
	restClient, err := apiutil.RESTClientForGVK(kind.GroupVersionKind(), jsonOnly, isUnstructured, config, serializer.NewCodecFactory(options.Scheme), options.HTTPClient)
	if err != nil {
		return nil, err
	}
	config = rest.CopyConfig(config)
	config.RateLimiter = restClient.GetRateLimiter() // The two clients share the kind's allowance.
	others, err := ctrlclient.New(config, options)
	return &unstructuredWriter{others, restClient, kind}, err
}

func (w *unstructuredWriter) Create(ctx context.Context, object ctrlclient.Object, opts ...ctrlclient.CreateOption) error {
	loose, ok := object.(*unstructured.Unstructured)
	if !ok {
		return w.Client.Create(ctx, object, opts...)
	}
	return w.send(ctx, w.rest.Post(), loose, (&ctrlclient.CreateOptions{}).ApplyOptions(opts).AsCreateOptions())
}

func (w *unstructuredWriter) Update(ctx context.Context, object ctrlclient.Object, opts ...ctrlclient.UpdateOption) error {
	loose, ok := object.(*unstructured.Unstructured)
	if !ok {
		return w.Client.Update(ctx, object, opts...)
	}
	return w.send(ctx, w.rest.Put().Name(loose.GetName()), loose, (&ctrlclient.UpdateOptions{}).ApplyOptions(opts).AsUpdateOptions())
}

func (w *unstructuredWriter) Status() ctrlclient.SubResourceWriter { return w.SubResource("status") }

func (w *unstructuredWriter) SubResource(name string) ctrlclient.SubResourceClient {
	if name != "status" {
		return w.Client.SubResource(name) // Its answer may be of another kind, as a Scale is.
	}
	return unstructuredStatusWriter{w.Client.SubResource(name), w}
}

type unstructuredStatusWriter struct {
	ctrlclient.SubResourceClient
	writer *unstructuredWriter
}

func (s unstructuredStatusWriter) Update(ctx context.Context, object ctrlclient.Object, opts ...ctrlclient.SubResourceUpdateOption) error {
	options := (&ctrlclient.SubResourceUpdateOptions{}).ApplyOptions(opts)
	loose, ok := object.(*unstructured.Unstructured)
	if !ok || options.SubResourceBody != nil {
		return s.SubResourceClient.Update(ctx, object, opts...)
	}
	return s.writer.send(ctx, s.writer.rest.Put().Name(loose.GetName()).SubResource("status"), loose, options.AsUpdateOptions())
}

// send replaces object with the server's answer, and leaves it as it is after a failure.
func (w *unstructuredWriter) send(ctx context.Context, request *rest.Request, object *unstructured.Unstructured, options runtime.Object) error {
	body, err := json.Marshal(object.Object)
	if err != nil {
		return err
	}
	result := request.NamespaceIfScoped(object.GetNamespace(), w.kind.Namespaced).Resource(w.kind.Resource).
		SpecificallyVersionedParams(options, metav1.ParameterCodec, metav1.SchemeGroupVersion).
		SetHeader("Content-Type", runtime.ContentTypeJSON).SetHeader("Accept", runtime.ContentTypeJSON).Body(body).Do(ctx)
	if data, err := result.Raw(); err == nil {
		// Nothing writes to data again, so the document can share it.
		answer := document.Document(unsafe.String(unsafe.SliceData(data), len(data)))
		var stored unstructured.Unstructured
		if gjson.Get(string(answer), "kind").Str == w.kind.Kind && objects.Decode(answer, w.kind, &stored) == nil {
			object.Object = stored.Object
			return nil
		}
	}
	// Failures and unusual answers get client-go's own treatment.
	defer object.SetGroupVersionKind(w.kind.GroupVersionKind())
	return result.Into(object)
}
