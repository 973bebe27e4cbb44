package workers

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/crdbus/crdbus/internal/protocol"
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
	ref, err := w.refOf(object)
	if err != nil {
		return Kind{}, err
	}
	kind, current := w.kinds.lookup(ref)
	if kind.Missing() {
		w.kinds.awaitExpected(ctx, ref.Group)
		kind, current = w.kinds.lookup(ref)
	}
	if !current && kind.State == protocol.Absent {
		kind.Condition = protocol.Condition{State: protocol.Unknown, Reason: protocol.ReasonNoWatcher, Message: "the watcher has stopped answering"}
	}
	if !kind.State.Usable() {
		w.sessionOf(ctx).noteMissing(ref)
	}
	return Kind{
		GroupVersionKind: kind.GroupVersionKind(), Resource: kind.Resource, Namespaced: kind.Namespaced, HasStatus: kind.HasStatus,
		State: KindState(kind.State), Reason: string(kind.Reason), Message: kind.Message, Generation: kind.Generation,
	}, nil
}

// KindsChanged is closed when any kind's state next changes. Take it before calling Kind.
func (w *Worker) KindsChanged() <-chan struct{} { return w.kinds.changed.next() }

// Resource names a kind by its plural, wherever a Builder, Kind or WakeOn takes an object.
// Predicates and handlers get its objects as *unstructured.Unstructured.
func Resource(apiVersion, plural string) client.Object {
	named := &namedResource{plural: plural}
	named.SetAPIVersion(apiVersion)
	return named
}

type namedResource struct {
	unstructured.Unstructured
	plural string
}

func (w *Worker) refOf(object runtime.Object) (protocol.Ref, error) {
	if value := reflect.ValueOf(object); value.Kind() != reflect.Pointer || value.IsNil() {
		return protocol.Ref{}, fmt.Errorf("need a pointer to an object, not %T(%v)", object, object)
	}
	if named, ok := object.(*namedResource); ok {
		gv, err := schema.ParseGroupVersion(named.GetAPIVersion())
		if err != nil || gv.Version == "" || named.plural == "" {
			return protocol.Ref{}, fmt.Errorf("resource %q of %q: need a plural and an apiVersion such as apps/v1", named.plural, named.GetAPIVersion())
		}
		return protocol.Ref{Group: gv.Group, Version: gv.Version, Resource: named.plural}, nil
	}
	gvk, err := apiutil.GVKForObject(object, w.scheme)
	if runtime.IsNotRegisteredError(err) {
		return protocol.Ref{}, fmt.Errorf("%T is not in the scheme: call its package's AddToScheme on the scheme in workers.Options: %w", object, err)
	} else if err != nil {
		return protocol.Ref{}, err
	}
	if _, single := object.(client.Object); !single && meta.IsListType(object) {
		gvk.Kind = strings.TrimSuffix(gvk.Kind, "List")
	}
	return protocol.RefOf(gvk), nil
}

// names reports whether ref refers to kind.
func names(ref protocol.Ref, kind protocol.Kind) bool {
	return ref.Group == kind.Group && ref.Version == kind.Version &&
		((ref.Kind != "" && ref.Kind == kind.Kind) || (ref.Resource != "" && ref.Resource == kind.Resource))
}

// Match selects objects for WakeOn. Its zero value selects all.
type Match struct {
	Namespace string
	Names     []string
	Labels    labels.Selector
	// Uncontrolled selects only objects that have no controlling owner.
	Uncontrolled bool
}

// maxInterestBytes keeps a report under the bus's payload limit.
const maxInterestBytes = 256 << 10

// WakeOn wakes the key that is being reconciled whenever a matching object changes, until the
// key's next reconcile ends. The kind need not be declared, or exist; the client reads it from the
// watcher for the rest of this reconcile.
func WakeOn(ctx context.Context, object client.Object, match Match) error {
	s, ok := ctx.Value(sessionKey{}).(*session)
	if !ok || s.task.Route != nil {
		return errors.New("WakeOn needs the context of a reconcile")
	}
	ref, err := s.task.controller.worker.refOf(object)
	if err != nil {
		return err
	}
	interest := protocol.Interest{Ref: ref, Namespace: match.Namespace, Names: slices.Sorted(slices.Values(match.Names)), Uncontrolled: match.Uncontrolled}
	if match.Labels != nil {
		if selectsNothing(match.Labels, nil) {
			return nil
		}
		if interest.Labels, err = labelText(match.Labels); err != nil {
			return err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if slices.ContainsFunc(s.interests, func(known protocol.Interest) bool { return reflect.DeepEqual(known, interest) }) {
		return nil
	}
	if s.interestBytes += len(protocol.Encode(interest)); s.interestBytes > maxInterestBytes {
		return fmt.Errorf("WakeOn: one reconcile's matches exceed %d bytes; select by label instead of by name", maxInterestBytes)
	}
	s.interests = append(s.interests, interest)
	return nil
}
