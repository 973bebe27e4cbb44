// Package wrapper defines the Deferred kind, which wraps one object whose own kind may not exist
// yet. The schema that the API server enforces is in package install.
package wrapper

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
)

// The names of the Deferred kind.
var (
	GroupVersion = schema.GroupVersion{Group: "crdbus.dev", Version: "v1alpha1"}
	Kind         = GroupVersion.WithKind("Deferred")
	Resource     = GroupVersion.WithResource("deferreds")
)

// The condition types. Exactly one is true once a worker has seen the wrapper.
const (
	Waiting  = "Waiting"
	Applied  = "Applied"
	Rejected = "Rejected"
)

// ApplyManager is the field manager of `crdbus apply`, whether it writes an object now or through
// a wrapper, so that a later apply removes the fields that it no longer lists.
const ApplyManager = "crdbus"

// SubmitManager is the field manager with which `crdbus apply` writes a wrapper. The admission
// policy admits Once.ByCommand only from it: a manifest chooses an object's content, but not the
// options of the request that carries it.
const SubmitManager = "crdbus-defer"

// SubmittedAnnotation dates an object that a wrapper of `crdbus apply` wrote. A direct apply removes it.
const SubmittedAnnotation = "crdbus.dev/submitted-at"

// Deferred is the wrapper.
type Deferred struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              Spec   `json:"spec"`
	Status            Status `json:"status,omitzero"`
}

// Spec says what to write, and as whom.
type Spec struct {
	Object             map[string]any             `json:"object"`
	ServiceAccountName string                     `json:"serviceAccountName,omitempty"`
	Submitter          *authenticationv1.UserInfo `json:"submitter,omitempty"`
	Once               *Once                      `json:"once,omitempty"`
}

// Once makes a wrapper stand for a single apply: it yields to any later write of the object,
// removes itself when done, and leaves the object.
type Once struct {
	SubmittedAt metav1.MicroTime `json:"submittedAt"`
	// Replaces is the object as the submitter saw it, if it existed but could not be written.
	Replaces *Revision `json:"replaces,omitempty"`
	// ByCommand shows that the submitter ran `crdbus apply` on the object itself, rather than
	// passing on a wrapper that someone else wrote.
	ByCommand bool `json:"byCommand,omitempty"`
}

// Revision identifies one state of an object's spec.
type Revision struct {
	UID        types.UID `json:"uid"`
	Generation int64     `json:"generation"`
	// Digest covers all but the apiVersion, metadata and status. An older CLI or CRD leaves it empty.
	Digest string `json:"digest,omitempty"`
}

// RevisionOf returns the revision of an object that was read from the API server.
func RevisionOf(object *unstructured.Unstructured) *Revision {
	content := maps.Clone(object.Object)
	delete(content, "apiVersion")
	delete(content, "metadata")
	delete(content, "status")
	text, _ := json.Marshal(content) // It was decoded from JSON.
	return &Revision{UID: object.GetUID(), Generation: object.GetGeneration(), Digest: fmt.Sprintf("%x", sha256.Sum256(text))}
}

// Matches reports whether the object's spec is still at this revision. Either sign is enough: without
// a status subresource a new status raises the generation, and a conversion or a new default changes the digest.
func (r Revision) Matches(object *unstructured.Unstructured) bool {
	now := RevisionOf(object)
	return r.UID == now.UID && (r.Generation == now.Generation || r.Digest == now.Digest)
}

// Status is written by the worker.
type Status struct {
	ObservedGeneration int64 `json:"observedGeneration,omitempty"`
	// Object is recorded before it is first written, so that a crash cannot lose track of it.
	Object     *Reference         `json:"object,omitempty"`
	Conditions []metav1.Condition `json:"conditions,omitempty"`
}

// Reference names the wrapped object.
type Reference struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	// Namespace counts only if the kind turns out to be namespaced.
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	// UID is set only if this wrapper created the object.
	UID types.UID `json:"uid,omitempty"`
	// Released is true once the object is known to have no owner reference to the wrapper, so
	// that the garbage collector cannot take it.
	Released bool `json:"released,omitempty"`
}

// GroupVersionKind returns the kind of the object.
func (r Reference) GroupVersionKind() schema.GroupVersionKind {
	return schema.FromAPIVersionAndKind(r.APIVersion, r.Kind)
}

// Same reports whether both name one object, under whichever API version.
func (r Reference) Same(other Reference) bool {
	return r.GroupVersionKind().GroupKind() == other.GroupVersionKind().GroupKind() &&
		r.Namespace == other.Namespace && r.Name == other.Name
}

// Empty returns an object of the Deferred kind to read into.
func Empty() *unstructured.Unstructured {
	u := &unstructured.Unstructured{}
	u.SetGroupVersionKind(Kind)
	return u
}

// From decodes a wrapper.
func From(u *unstructured.Unstructured) (*Deferred, error) {
	d := &Deferred{}
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(u.Object, d); err != nil {
		return nil, fmt.Errorf("decoding Deferred %s/%s: %w", u.GetNamespace(), u.GetName(), err)
	}
	return d, nil
}

// Unstructured encodes the wrapper.
func (d *Deferred) Unstructured() (*unstructured.Unstructured, error) {
	fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(d)
	if err != nil {
		return nil, fmt.Errorf("encoding Deferred %s/%s: %w", d.Namespace, d.Name, err)
	}
	u := &unstructured.Unstructured{Object: fields}
	u.SetGroupVersionKind(Kind)
	return u, nil
}

// Wrapped returns a copy of the wrapped object, ready to apply. Its namespace defaults to the
// wrapper's.
func (d *Deferred) Wrapped() *unstructured.Unstructured {
	object := ForApply(&unstructured.Unstructured{Object: d.Spec.Object})
	if object.GetNamespace() == "" {
		object.SetNamespace(d.Namespace)
	}
	return object
}

// ForApply returns a copy without the metadata that an exported manifest carries from its last
// cluster, which server-side apply would refuse or take for a precondition.
func ForApply(object *unstructured.Unstructured) *unstructured.Unstructured {
	object = object.DeepCopy()
	object.SetUID("")
	object.SetResourceVersion("")
	object.SetGeneration(0)
	object.SetManagedFields(nil)
	object.SetCreationTimestamp(metav1.Time{})
	object.SetDeletionTimestamp(nil)
	object.SetDeletionGracePeriodSeconds(nil)
	unstructured.RemoveNestedField(object.Object, "metadata", "annotations", SubmittedAnnotation)
	unstructured.RemoveNestedField(object.Object, "metadata", "annotations", corev1.LastAppliedConfigAnnotation)
	return object
}

// Current returns the condition that is true of the present spec, or nil if no worker has seen it.
func (d *Deferred) Current() *metav1.Condition {
	for i, c := range d.Status.Conditions {
		if c.Status == metav1.ConditionTrue && c.ObservedGeneration == d.Generation {
			return &d.Status.Conditions[i]
		}
	}
	return nil
}
