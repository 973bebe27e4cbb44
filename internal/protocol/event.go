package protocol

import (
	"cmp"
	"strconv"

	"k8s.io/apimachinery/pkg/types"
)

// EventType says what an event on the feed reports. It is also the last token of the event's subject.
type EventType string

// The types of event on the feed. Lifecycle carries a KindEvent, the others an Event.
const (
	Lifecycle EventType = "kind"
	Added     EventType = "added"
	Modified  EventType = "modified"
	Deleted   EventType = "deleted"
)

// Key names an object within its kind.
type Key struct {
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name"`
}

// MaxKeyBytes bounds a key's namespace and name together.
const MaxKeyBytes = 1024

func (k Key) String() string {
	if k.Namespace == "" {
		return k.Name
	}
	return k.Namespace + "/" + k.Name
}

// Compare orders keys by namespace, and then by name.
func (k Key) Compare(other Key) int {
	return cmp.Or(cmp.Compare(k.Namespace, other.Namespace), cmp.Compare(k.Name, other.Name))
}

// Owner is an object's controlling owner.
type Owner struct {
	Group string    `json:"group,omitempty"`
	Kind  string    `json:"kind"`
	Name  string    `json:"name"`
	UID   types.UID `json:"uid"`
}

// Object is what routing needs to know of an object. It never holds a body.
type Object struct {
	Key
	UID             types.UID         `json:"uid"`
	ResourceVersion string            `json:"resourceVersion,omitempty"`
	Generation      int64             `json:"generation,omitempty"`
	Deleting        bool              `json:"deleting,omitempty"`
	Finalizers      []string          `json:"finalizers,omitempty"`
	Labels          map[string]string `json:"labels,omitempty"`
	Owner           Owner             `json:"owner,omitzero"`
	// Fields holds the value at each path that some controller's Claims names.
	Fields map[string]string `json:"fields,omitempty"`
}

// Version is the resourceVersion, or zero if that is not a number.
func (o Object) Version() uint64 {
	return ParseVersion(o.ResourceVersion)
}

// ParseVersion reads a resourceVersion. It gives zero for one that is not a number, which an
// aggregated API may send, and which cannot be ordered.
func ParseVersion(resourceVersion string) uint64 {
	version, err := strconv.ParseUint(resourceVersion, 10, 64)
	if err != nil {
		return 0
	}
	return version
}

// Event says that an object changed. The watcher has stored the change by then.
type Event struct {
	Type EventType `json:"type"`
	KindID
	// Epoch and Watch together name the watch that saw the change.
	Epoch uint64 `json:"epoch"`
	Watch uint64 `json:"watch"`
	// Sequence rises by one within an epoch and watch. A jump means that changes may be missing.
	Sequence uint64 `json:"sequence"`
	// Through, unless zero, is a resourceVersion up to which every change has now been published. The
	// differences that a list finds have none, since they come in the order of their keys.
	Through uint64 `json:"through,omitempty"`
	// Checksum is the kind's at Through.
	Checksum Checksum `json:"checksum,omitempty"`
	Object   Object   `json:"object"`
	// Old describes the object before the change, if its labels, owner, finalizers or fields differed.
	Old   *Object `json:"old,omitempty"`
	Trace string  `json:"traceparent,omitempty"`
	// StatusOnly tells the feed that the change is no edit, and so is less urgent. It is not sent.
	StatusOnly bool `json:"-"`
}

// WatchID names the watch that saw the change.
func (e *Event) WatchID() WatchID { return WatchID{Epoch: e.Epoch, Count: e.Watch} }
