package scheduler

import (
	batchv1 "k8s.io/api/batch/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// GroupVersion is that of crd.yaml.
var GroupVersion = schema.GroupVersion{Group: "batch.example.com", Version: "v1"}

// AddToScheme registers Schedule.
func AddToScheme(scheme *runtime.Scheme) error {
	scheme.AddKnownTypes(GroupVersion, &Schedule{}, &ScheduleList{})
	metav1.AddToGroupVersion(scheme, GroupVersion)
	return nil
}

// Schedule runs a Job at a fixed interval.
type Schedule struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitzero"`

	Spec   ScheduleSpec   `json:"spec"`
	Status ScheduleStatus `json:"status,omitzero"`
}

// ScheduleSpec says what to run, and when.
type ScheduleSpec struct {
	EverySeconds int64 `json:"everySeconds"`
	// Keep is how many finished Jobs stay.
	Keep int `json:"keep"`
	// PausedBy names a ConfigMap. No Job starts while its "paused" is "true".
	PausedBy string          `json:"pausedBy,omitempty"`
	Job      batchv1.JobSpec `json:"job"`
}

// ScheduleStatus says what has run.
type ScheduleStatus struct {
	LastRun metav1.Time `json:"lastRun,omitzero"`
	Active  int         `json:"active,omitempty"`
	Paused  bool        `json:"paused,omitempty"`
}

// ScheduleList is a list of Schedules.
type ScheduleList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitzero"`

	Items []Schedule `json:"items"`
}

// DeepCopyObject implements runtime.Object.
func (s *Schedule) DeepCopyObject() runtime.Object {
	out := *s
	s.DeepCopyInto(&out.ObjectMeta)
	s.Spec.Job.DeepCopyInto(&out.Spec.Job)
	return &out
}

// DeepCopyObject implements runtime.Object.
func (l *ScheduleList) DeepCopyObject() runtime.Object {
	out := &ScheduleList{TypeMeta: l.TypeMeta, ListMeta: *l.DeepCopy()}
	for i := range l.Items {
		out.Items = append(out.Items, *l.Items[i].DeepCopyObject().(*Schedule))
	}
	return out
}
