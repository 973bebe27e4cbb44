package protocol

import (
	"errors"
	"time"
)

// Revision numbers the rules by which workers and dispatchers talk. They work together only if theirs
// are equal. The first release sent no number, which reads as zero.
const Revision = 1

// More ways in which a heartbeat fails.
var (
	// ErrNoDispatcher says that NATS knows of no dispatcher, as opposed to one that is silent.
	ErrNoDispatcher = errors.New("no dispatcher leads")
	// ErrTooLarge says that the heartbeat was not sent because of its size.
	ErrTooLarge = errors.New("the worker's controllers are too large to declare")
)

// Hello asks every worker for a heartbeat with all its controllers in it.
type Hello struct {
	Epoch uint64 `json:"epoch"`
}

// Heartbeat renews a worker's leases, and says all that a new dispatcher needs to know of it.
type Heartbeat struct {
	Worker   string `json:"worker"`
	Sequence uint64 `json:"sequence"`
	// Protocol is the worker's Revision.
	Protocol int `json:"protocol,omitempty"`
	// Epoch is the latest that the worker has accepted. It ignores the grants and renewals of earlier
	// ones, so Leases has all that it will ever hold from them.
	Epoch uint64 `json:"epoch,omitempty"`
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
	// Undeclared has, by controller, the kinds that its tasks have read lately without declaring them.
	Undeclared map[string][]Ref `json:"undeclared,omitempty"`
	// Prefetch is how many more leases than its concurrency each controller can take.
	Prefetch map[string]int `json:"extra,omitempty"`
	Leases   []HeldLease    `json:"leases,omitempty"`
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
	// EmptyKey tells a lease on the empty key from one on a routing task.
	EmptyKey bool `json:"emptyKey,omitempty"`
}

// LeaseOn names a controller's lease on a key, before it has a token.
func LeaseOn(controller string, key Key) Lease {
	return Lease{Controller: controller, Key: key, EmptyKey: key == Key{}}
}

// Routing reports whether the lease is on a routing task, and not on Key.
func (l Lease) Routing() bool { return l.Key == Key{} && !l.EmptyKey }

// HeldLease is a lease as its worker lists it, from the grant until the report is acknowledged.
type HeldLease struct {
	Lease
	// Length is the controller's lease length, and Age the time since the grant arrived.
	Length time.Duration `json:"length,omitempty"`
	Age    time.Duration `json:"age,omitempty"`
	// Cancelled says that the task may never write again, but has yet to return. Its key must wait for that.
	Cancelled bool `json:"cancelled,omitempty"`
	// Hung says that the task's context ended a while ago, and that the task goes on regardless.
	Hung bool `json:"hung,omitempty"`
}

// HeartbeatReply renews each of the heartbeat's leases, except those in Refused and Pending.
type HeartbeatReply struct {
	Epoch uint64 `json:"epoch"`
	// Protocol is the dispatcher's Revision.
	Protocol int `json:"protocol,omitempty"`
	// Declaration is the last of the worker's declarations that the dispatcher has.
	Declaration uint64 `json:"revision"`
	// Refused leases are lost, and the worker must cancel their tasks.
	Refused []Token `json:"refused,omitempty"`
	// Pending leases stay with the worker, but permit no write until a later reply renews them.
	Pending []Token `json:"pending,omitempty"`
	// Drained lists controllers whose kind is gone and whose work is done.
	Drained []string `json:"drained,omitempty"`
	// Resynced says when each singleton controller that the worker serves was last resynced.
	Resynced map[string]time.Time `json:"resynced,omitempty"`
	// Rejected says, by controller, why it will get no work.
	Rejected map[string]string `json:"rejected,omitempty"`
}
