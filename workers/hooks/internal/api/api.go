// Package api holds the Go form of the metacontroller.k8s.io/v1alpha1 objects, and the labels and
// annotations that crdbus shares with Metacontroller. Changing a name here breaks takeover.
package api

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// GroupVersion is the API of the three kinds.
var GroupVersion = schema.GroupVersion{Group: "metacontroller.k8s.io", Version: "v1alpha1"}

const (
	// LastAppliedAnnotation holds a child as its hook last asked for it.
	LastAppliedAnnotation = "metacontroller.k8s.io/last-applied-configuration"
	// DecoratorAnnotation names the DecoratorController that an attachment belongs to.
	DecoratorAnnotation = "metacontroller.k8s.io/decorator-controller"
	// ControllerUIDLabel selects a parent's children under generateSelector.
	ControllerUIDLabel = "controller-uid"
)

// Spec is the spec of a CompositeController or of a DecoratorController.
type Spec struct {
	// CompositeController only.
	ParentResource   ParentRule  `json:"parentResource"`
	ChildResources   []ChildRule `json:"childResources"`
	GenerateSelector bool        `json:"generateSelector"`

	// DecoratorController only.
	Resources   []ParentRule `json:"resources"`
	Attachments []ChildRule  `json:"attachments"`

	ResyncPeriodSeconds *int32           `json:"resyncPeriodSeconds"`
	Hooks               *Hooks           `json:"hooks"`
	EndpointConfigs     []EndpointConfig `json:"endpointConfigs"`
}

// Resource names a kind by its lowercase plural.
type Resource struct {
	APIVersion string `json:"apiVersion"`
	Resource   string `json:"resource"`
}

// GroupVersionResource is r in client-go's form.
func (r Resource) GroupVersionResource() schema.GroupVersionResource {
	return schema.FromAPIVersionAndKind(r.APIVersion, "").GroupVersion().WithResource(r.Resource)
}

// String gives plural.group.
func (r Resource) String() string { return r.GroupVersionResource().GroupResource().String() }

// ParentRule selects a composite's parents or a decorator's targets.
type ParentRule struct {
	Resource            `json:",inline"`
	LabelSelector       *metav1.LabelSelector `json:"labelSelector"`
	AnnotationSelector  *AnnotationSelector   `json:"annotationSelector"`
	IgnoreStatusChanges bool                  `json:"ignoreStatusChanges"`
	RevisionHistory     RevisionHistory       `json:"revisionHistory"`
}

// RevisionHistory says which fields of a parent are rolled out gradually.
type RevisionHistory struct {
	FieldPaths []string `json:"fieldPaths"`
}

// AnnotationSelector is a label selector over annotations.
type AnnotationSelector struct {
	MatchAnnotations map[string]string                 `json:"matchAnnotations"`
	MatchExpressions []metav1.LabelSelectorRequirement `json:"matchExpressions"`
}

// ChildRule declares a kind of child or attachment.
type ChildRule struct {
	Resource       `json:",inline"`
	UpdateStrategy UpdateStrategy `json:"updateStrategy"`
}

// UpdateStrategy says what happens to a child that is out of date.
type UpdateStrategy struct {
	Method       Method       `json:"method"`
	StatusChecks StatusChecks `json:"statusChecks"`
}

// StatusChecks hold a rollout back until updated children report these conditions.
type StatusChecks struct {
	Conditions []ConditionCheck `json:"conditions"`
}

// ConditionCheck requires a condition of a type and, where given, its status and reason.
type ConditionCheck struct {
	Type   string  `json:"type"`
	Status *string `json:"status"`
	Reason *string `json:"reason"`
}

// Method is an update method. The empty one is OnDelete.
type Method string

// The update methods.
const (
	OnDelete        Method = "OnDelete"
	Recreate        Method = "Recreate"
	InPlace         Method = "InPlace"
	RollingRecreate Method = "RollingRecreate"
	RollingInPlace  Method = "RollingInPlace"
)

// Recreates reports whether an out-of-date child is deleted.
func (m Method) Recreates() bool { return m == Recreate || m == RollingRecreate }

// Updates reports whether an out-of-date child is changed in place.
func (m Method) Updates() bool { return m == InPlace || m == RollingInPlace }

// Rolls reports whether children are brought up to date one at a time.
func (m Method) Rolls() bool { return m == RollingRecreate || m == RollingInPlace }

// RelatedRule is one entry of a customize hook's answer.
type RelatedRule struct {
	Resource          `json:",inline"`
	LabelSelector     *metav1.LabelSelector `json:"labelSelector"`
	NamespaceSelector *metav1.LabelSelector `json:"namespaceSelector"`
	Namespace         string                `json:"namespace"`
	Names             []string              `json:"names"`
}
