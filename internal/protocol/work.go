package protocol

import (
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// Heartbeat renews a worker's leases, and says all that a new dispatcher needs to know of it.
type Heartbeat struct {
	Worker   string `json:"worker"`
	Sequence uint64 `json:"sequence"`
	// Declaration numbers the worker's set of controllers, and rises when the set changes.
	// Controllers is sent, with Declares set, only until the dispatcher has confirmed that number.
	Declaration uint64       `json:"revision"`
	Declares    bool         `json:"declares,omitempty"`
	Controllers []Controller `json:"controllers,omitempty"`
	// Offers lists the controllers for which the worker is ready to take keys. Each maps to the kind
	// on whose subject the worker listens for them.
	Offers map[string]KindID `json:"offers,omitempty"`
	// Problems has, by controller, all that the worker has to report at present.
	Problems map[string][]Problem `json:"problems,omitempty"`
	// Prefetch is how many more leases than its concurrency each controller can take.
	Prefetch map[string]int `json:"extra,omitempty"`
	Leases   []Lease        `json:"leases,omitempty"`
	// DisownsUnlisted is set when grants may have been lost on their way. The worker promises not
	// to start a grant that was made before this heartbeat and that Leases does not list, so the
	// dispatcher can give those keys to another worker at once.
	DisownsUnlisted bool `json:"complete,omitempty"`
	// Serving says that the worker has had work, so a singleton should stay with it.
	Serving bool `json:"serving,omitempty"`
	// Draining says that the worker is shutting down. It finishes its tasks, and takes no more.
	Draining bool `json:"draining,omitempty"`
	// Leaving marks the worker's last heartbeat. It starts no further write, so its leases can end at once.
	Leaving bool `json:"leaving,omitempty"`
}

// Lease names a grant. A worker repeats it unchanged in its heartbeats and its report.
type Lease struct {
	Token      Token  `json:"token"`
	Controller string `json:"controller"`
	// Key may be empty, like any request that a handler adds. A routing task has none.
	Key Key `json:"key,omitzero"`
	// EmptyKey tells a lease on the empty key from one on a routing task. It is the key that is marked,
	// because a worker that predates this field does not repeat it, and such workers do route.
	EmptyKey bool `json:"emptyKey,omitempty"`
}

// LeaseOn names a controller's lease on a key, before it has a token.
func LeaseOn(controller string, key Key) Lease {
	return Lease{Controller: controller, Key: key, EmptyKey: key == Key{}}
}

// Routing reports whether the lease is on a routing task, and not on Key.
func (l Lease) Routing() bool { return l.Key == Key{} && !l.EmptyKey }

// HeartbeatReply renews each of the heartbeat's leases, except those in Refused and Pending.
type HeartbeatReply struct {
	Epoch uint64 `json:"epoch"`
	// Declaration is the last of the worker's declarations that the dispatcher has.
	Declaration uint64 `json:"revision"`
	// Refused leases are lost, and the worker must cancel their tasks.
	Refused []Token `json:"refused,omitempty"`
	// Pending leases are neither renewed nor lost: a new leader has yet to adopt them.
	Pending []Token `json:"pending,omitempty"`
	// Drained lists controllers whose kind is gone and whose work is done.
	Drained []string `json:"drained,omitempty"`
	// Resynced says when each singleton controller that the worker serves was last resynced.
	Resynced map[string]time.Time `json:"resynced,omitempty"`
	// Rejected says, by controller, why it will get no work.
	Rejected map[string]string `json:"rejected,omitempty"`
}

// Grants leases tasks to a worker.
type Grants struct {
	// Heartbeat is the sequence of the worker's last heartbeat. The leases are timed from it.
	Heartbeat uint64 `json:"beat"`
	// Catalog is the position that the worker's kind records must have reached.
	Catalog Position `json:"catalog"`
	Tasks   []Task   `json:"tasks"`
}

// Task is a key to reconcile or, with Route set, events to turn into keys.
type Task struct {
	Lease
	// Attempts is how often in a row the key has failed.
	Attempts int `json:"attempts,omitempty"`
	// Deleting says that the key's object is gone, or has a deletionTimestamp.
	Deleting bool `json:"deleting,omitempty"`
	// Fence goes with each of the task's reads, so that they see writes which left no mark.
	Fence Fence        `json:"fence,omitzero"`
	Route *RoutingTask `json:"route,omitempty"`
	Trace string       `json:"traceparent,omitempty"`
}

// RoutingTask asks a worker to put changes, or a page of current objects, through a source's Go code.
type RoutingTask struct {
	// Digest names the build, and Source is an index into its Sources.
	Digest string  `json:"digest"`
	Source int     `json:"source"`
	Kind   Kind    `json:"kind"`
	Watch  WatchID `json:"watch"`
	// Scan selects the objects after AfterKey; otherwise it is the changes after AfterSequence.
	Scan          bool   `json:"scan,omitempty"`
	AfterKey      string `json:"afterKey,omitempty"`
	AfterSequence uint64 `json:"afterSequence,omitempty"`
	// Finalizers are those by which a claimant keeps an object that it no longer claims.
	Finalizers []string `json:"finalizers,omitempty"`
}

// Outcome is how a task ended.
type Outcome string

// The outcomes of a task.
const (
	Done     Outcome = ""
	Requeued Outcome = "requeued" // It had no error, but asked to be tried again after a back-off.
	Failed   Outcome = "failed"   // It is tried again after a back-off.
	Blocked  Outcome = "blocked"  // It failed on a missing kind, and is tried again when that arrives.
	Terminal Outcome = "terminal" // It failed, and is not tried again until something wakes it.
	Returned Outcome = "returned" // It never started, and goes back in line.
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
	// NeedsFence says that the watcher may not have seen all of the task's writes.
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

// Routed is the result of a routing task.
type Routed struct {
	Wakes []Wake `json:"wakes,omitempty"`
	// Through is the sequence of the last change that was routed. After a page of a scan, NextKey is
	// the next task's AfterKey, or empty if the scan is complete.
	Through uint64 `json:"through,omitempty"`
	NextKey string `json:"nextKey,omitempty"`
	// Presented says that the Go code saw every event, so a task that failed can be moved past.
	Presented bool `json:"presented,omitempty"`
	// Resync says that the watcher no longer has the changes that were asked for.
	Resync bool `json:"resync,omitempty"`
}

// Interest is what a reconcile asked for with WakeOn: its key is woken when a matching object changes.
type Interest struct {
	Ref       Ref      `json:"ref"`
	Namespace string   `json:"namespace,omitempty"`
	Names     []string `json:"names,omitempty"`
	// Labels is a label selector.
	Labels string `json:"labels,omitempty"`
	// Uncontrolled matches only objects that have no controlling owner.
	Uncontrolled bool `json:"uncontrolled,omitempty"`
}

// Wake asks for a key to be reconciled. UID is set when the key's own object is the cause.
type Wake struct {
	Key
	// After, unless zero, sets a timer in place of waking the key now.
	After      time.Duration `json:"after,omitempty"`
	UID        types.UID     `json:"uid,omitempty"`
	Generation int64         `json:"generation,omitempty"`
	Gone       bool          `json:"gone,omitempty"`
	// Resync says that nothing is known to have changed, so the key has low priority and keeps its back-off.
	Resync bool `json:"resync,omitempty"`
	// Claimed is set when the key's own object is the cause, and the build has a claim.
	Claimed Claimed `json:"claimed,omitzero"`
	// Version is the resourceVersion of the object that a resync presented.
	Version uint64 `json:"version,omitempty"`
	Trace   string `json:"traceparent,omitempty"`
}

// Wakes wakes keys of one controller from outside a report.
type Wakes struct {
	Controller string `json:"controller"`
	Wakes      []Wake `json:"wakes"`
	// Keep is set for keys from outside the watch. They are stored until they have run, since a resync
	// might not bring them back, and they get a fence, since the watcher may not have seen their cause.
	Keep bool `json:"keep,omitempty"`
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
