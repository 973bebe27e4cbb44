package client

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/json"
	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/document"
)

// isWholeSecret is false for any Go type that may have lost some of a Secret's fields.
func isWholeSecret(object ctrlclient.Object) bool {
	switch object := object.(type) {
	case *corev1.Secret:
		return true
	case *unstructured.Unstructured:
		return object.GetKind() == "Secret" && object.GetAPIVersion() == "v1"
	}
	return false
}

// keepWritten spares the next read of a Secret that the API server has just stored and returned.
func (b *secretBodies) keepWritten(object ctrlclient.Object, dryRun []string) {
	// A dry run, and an update that ends a deletion, return what was never stored under that resourceVersion.
	if len(dryRun) > 0 || object.GetDeletionTimestamp() != nil {
		return
	}
	if data, err := json.Marshal(object); err == nil {
		b.cache.KeepSecret(document.Document(data))
	}
}
