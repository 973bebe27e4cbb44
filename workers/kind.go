package workers

import (
	"context"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/protocol"
	busclient "github.com/crdbus/crdbus/workers/internal/client"
	"github.com/crdbus/crdbus/workers/internal/objects"
)

// KindState is where a kind stands in its lifecycle.
type KindState string

// The states of a kind. Only KindAbsent means that it has no objects.
const (
	KindUnknown     = KindState(protocol.Unknown)
	KindAbsent      = KindState(protocol.Absent)
	KindPending     = KindState(protocol.Pending)
	KindEstablished = KindState(protocol.Established)
	KindTerminating = KindState(protocol.Terminating)
	KindUnavailable = KindState(protocol.Unavailable)
)

// Kind is what the watcher knows of a kind. While it is absent, a Resource that the caller did not
// give is a guess, and a Kind that the caller did not give is empty.
type Kind struct {
	schema.GroupVersionKind
	Resource              string
	Namespaced, HasStatus bool
	State                 KindState
	Reason, Message       string
	// Generation is that of the kind's CRD, if it has one. It changes with the schema.
	Generation int64
}

// Usable reports whether objects of the kind can be read.
func (k Kind) Usable() bool { return protocol.State(k.State).Usable() }

// Kind gives the state of an object's kind. In a reconcile, asking about a kind that is not usable
// wakes the key when it arrives.
func (w *Worker) Kind(ctx context.Context, object client.Object) (Kind, error) {
	return publicKind(w.client.Kind(ctx, object))
}

// PeekKind is Kind for a reconcile that can do without the kind: its key is neither held nor woken.
func (w *Worker) PeekKind(ctx context.Context, object client.Object) (Kind, error) {
	return publicKind(w.client.PeekKind(ctx, object))
}

func publicKind(kind protocol.Kind, err error) (Kind, error) {
	if err != nil {
		return Kind{}, err
	}
	return Kind{
		GroupVersionKind: kind.GroupVersionKind(), Resource: kind.Resource, Namespaced: kind.Namespaced, HasStatus: kind.HasStatus,
		State: KindState(kind.State), Reason: string(kind.Reason), Message: kind.Message, Generation: kind.Generation,
	}, nil
}

// KindsChanged is closed when any kind's state next changes. Take it before calling Kind.
func (w *Worker) KindsChanged() <-chan struct{} { return w.kinds.Changed() }

// Resource names a kind by its plural, wherever a Builder, Kind or WakeOn takes an object.
// Predicates and handlers get its objects as *unstructured.Unstructured.
func Resource(apiVersion, plural string) client.Object {
	return objects.ByPlural(apiVersion, plural)
}

// Match selects objects for WakeOn. Its zero value selects all.
type Match struct {
	Namespace string
	Names     []string
	Labels    labels.Selector
	// Uncontrolled selects only objects that have no controlling owner.
	Uncontrolled bool
}

// WakeOn wakes the key that is being reconciled whenever a matching object changes, until the
// key's next reconcile ends. The kind need not be declared, or exist; the client reads it from the
// watcher for the rest of this reconcile.
func WakeOn(ctx context.Context, object client.Object, match Match) error {
	return busclient.WakeOn(ctx, object, busclient.Match(match))
}
