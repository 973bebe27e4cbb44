// Package load is what the benchmarks and the operator that they measure agree on.
package load

import (
	"maps"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// Engine is what runs the reconciler.
type Engine string

// The engines. The names are those of the sides in the results.
const (
	Crdbus       Engine = "crdbus"
	Standalone   Engine = "crdbus, in one process"
	Typed        Engine = "controller-runtime, typed"
	Unstructured Engine = "controller-runtime, unstructured"
)

// Work is what the reconciler does after it has read its object.
type Work string

// The kinds of work.
const (
	Read        Work = "read"
	WriteStatus Work = "write"
	Sleep       Work = "sleep"
	// Follow carries out each new Edit: it lists a second kind, and writes the status. Every
	// reconcile is recorded in Spec.Journal.
	Follow Work = "follow"
)

// SleepFor is how long Sleep takes.
const SleepFor = 200 * time.Millisecond

// Spec is the operator's one argument, as JSON.
type Spec struct {
	Engine      Engine
	Work        Work
	Concurrency int
	// Group has the kind Widget. With Requires, keys wait for that group's kind Gate.
	Group    string
	Requires bool
	// IdleGroups each get a controller of their own, on crdbus.
	IdleGroups []string
	// ElectionNamespace turns on controller-runtime's leader election.
	ElectionNamespace string
	// Build tells starts apart: a new one resyncs, and writes a status of its own.
	Build  string
	Listen string
	// Journal is the path of a file to which a Run is appended for each reconcile of Follow.
	Journal string
}

// Stats is what the operator serves.
type Stats struct {
	// Runs counts reconciles. One that only finds its own status write is not counted.
	Runs        int
	First, Last time.Time
	// Delays has, for each edit that was seen, the time from Spec.SentAt to the reconcile's start.
	Delays []time.Duration
}

// Widget is the kind that is reconciled.
type Widget struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Edit     `json:",inline"`
		Settings map[string]string `json:"settings,omitempty"`
	} `json:"spec"`
	Status struct {
		Build string `json:"build,omitempty"`
		// SentAt is that of the last Edit that was carried out.
		SentAt int64 `json:"sentAt,omitempty"`
	} `json:"status"`
}

// WidgetList is a list of Widgets.
type WidgetList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata"`
	Items           []Widget `json:"items"`
}

// NewScheme returns a scheme that has only the Widgets of a group.
func NewScheme(group string) *runtime.Scheme {
	gv, scheme := schema.GroupVersion{Group: group, Version: "v1"}, runtime.NewScheme()
	scheme.AddKnownTypes(gv, &Widget{}, &WidgetList{})
	metav1.AddToGroupVersion(scheme, gv)
	return scheme
}

// DeepCopyObject implements runtime.Object.
func (w *Widget) DeepCopyObject() runtime.Object {
	out := *w
	out.ObjectMeta, out.Spec.Settings = *w.DeepCopy(), maps.Clone(w.Spec.Settings)
	return &out
}

// DeepCopyObject implements runtime.Object.
func (l *WidgetList) DeepCopyObject() runtime.Object {
	out := &WidgetList{TypeMeta: l.TypeMeta, ListMeta: *l.DeepCopy()}
	for i := range l.Items {
		out.Items = append(out.Items, *l.Items[i].DeepCopyObject().(*Widget))
	}
	return out
}
