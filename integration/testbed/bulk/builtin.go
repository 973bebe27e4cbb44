package bulk

import (
	"path"

	clientv3 "go.etcd.io/etcd/client/v3"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/integration/testbed"
)

// Writer stores built-in objects as the API server would, and spares it the work of a write.
type Writer struct {
	etcd    *clientv3.Client
	encoder runtime.Encoder
}

// NewWriter returns a Writer that lasts as long as t.
func NewWriter(t testbed.T, cluster *testbed.Cluster) *Writer {
	w := &Writer{etcd: connect(t, cluster), encoder: protobuf.NewSerializer(nil, nil)}
	t.Cleanup(func() { _ = w.etcd.Close() })
	return w
}

// Put creates or replaces an object, which must have its apiVersion and kind, and no resourceVersion.
func (w *Writer) Put(t testbed.T, resource string, object client.Object) {
	body, err := runtime.Encode(w.encoder, object)
	testbed.Must(t, err)
	_, err = w.etcd.Put(t.Context(), path.Join("/registry", resource, object.GetNamespace(), object.GetName()), string(body))
	testbed.Must(t, err)
}
