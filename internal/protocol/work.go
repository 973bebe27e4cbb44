package protocol

import (
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
)

// Grants leases tasks to a worker.
type Grants struct {
	// Heartbeat is the sequence of the worker's last heartbeat. The leases are timed from it.
	Heartbeat uint64 `json:"beat"`
	// Catalog is the revision that the worker's kind records must have reached.
	Catalog CatalogRevision `json:"catalog"`
	// Floors cover the changes that woke the tasks, and the marks of their keys' earlier runs.
	Floors Floors `json:"floors,omitempty"`
	Tasks  []Task `json:"tasks"`
}

// Task is a key to reconcile or, with Route set, events to turn into keys.
type Task struct {
	Lease
	// Attempts is how often in a row the key has failed.
	Attempts int `json:"attempts,omitempty"`
	// Deleting says that the key's object is gone, or has a deletionTimestamp.
	Deleting bool `json:"deleting,omitempty"`
	// Fence goes with each of the task's reads, so that they see writes which left no mark.
	// ResourceFences do the same where it is known what was written.
	Fence          Fence           `json:"fence,omitzero"`
	ResourceFences []ResourceFence `json:"fences,omitempty"`
	Route          *RoutingTask    `json:"route,omitempty"`
	Trace          string          `json:"traceparent,omitempty"`
}

// Outcome is how a task ended.
type Outcome string

// The outcomes of a task.
const (
	Done     Outcome = ""
	Requeued Outcome = "requeued" // It had no error, but asked to be tried again after a back-off.
	Failed   Outcome = "failed"   // It is tried again after a back-off.
	Parked   Outcome = "parked"   // It failed on a missing kind, and is tried again when that arrives.
	Terminal Outcome = "terminal" // It failed, and is not tried again until something wakes it.
	Returned Outcome = "returned" // It never started, and goes back in line.
	Died     Outcome = "died"     // Its worker died, maybe of it. The dispatcher says so in the worker's place.
)

// Reports ends tasks. A worker repeats it until it is acknowledged.
type Reports struct {
	Worker  string   `json:"worker"`
	Reports []Report `json:"reports,omitempty"`
	// Prefetch is how many more leases than its concurrency each controller can take.
	Prefetch map[string]int `json:"extra,omitempty"`
}

// Report ends one task.
type Report struct {
	Lease
	Outcome Outcome `json:"outcome,omitempty"`
	Error   string  `json:"error,omitempty"`
	// After sets a timer when the task is Done, and replaces the back-off when it Failed.
	After time.Duration `json:"after,omitempty"`
	// BackoffCap is the longest back-off of the key from now on. A task that is Done without one lifts it.
	BackoffCap time.Duration `json:"backoffCap,omitempty"`
	// Floors cover the task's marks, and maybe those of tasks that the worker reports after it.
	Floors Floors `json:"floors,omitempty"`
	// Unmarked lists the resources to which the task may have made writes that no floor covers.
	Unmarked []schema.GroupResource `json:"unmarked,omitempty"`
	// NeedsFence says that nobody knows what the task wrote, because its worker never reported it.
	NeedsFence bool `json:"unsure,omitempty"`
	// Missing lists the kinds that the task tried to use and that do not exist.
	Missing []Ref `json:"missing,omitempty"`
	// Interests replace those of the key's last run.
	Interests []Interest `json:"interests,omitempty"`
	// Finalizers are those that the reconcile added to its object.
	Finalizers []string `json:"finalizers,omitempty"`
	Routed     *Routed  `json:"routed,omitempty"`
	Trace      string   `json:"traceparent,omitempty"`
}

// Verdict answers a request that can be turned down.
type Verdict struct {
	Error string `json:"error,omitempty"`
}

// Forget retires a controller that no worker runs.
type Forget struct {
	Controller string `json:"controller"`
}

// Forgotten answers a Forget with the finalizers that the controller may have left on its kind.
type Forgotten struct {
	Verdict
	// Running says that a worker still runs the controller.
	Running    bool     `json:"running,omitempty"`
	Kind       Kind     `json:"kind,omitzero"`
	Finalizers []string `json:"finalizers,omitempty"`
}
