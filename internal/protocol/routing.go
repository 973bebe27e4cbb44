package protocol

import (
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// RoutingTask asks a worker to put changes, or a page of current objects, through a source's Go code.
type RoutingTask struct {
	// Digest names the build, and Source is an index into its Sources.
	Digest string  `json:"digest"`
	Source int     `json:"source"`
	Kind   Kind    `json:"kind"`
	Watch  WatchID `json:"watch"`
	// Scan selects the objects after AfterKey; otherwise it is the changes after AfterSequence and AfterVersion.
	Scan          bool     `json:"scan,omitempty"`
	AfterKey      string   `json:"afterKey,omitempty"`
	AfterSequence uint64   `json:"afterSequence,omitempty"`
	AfterVersion  uint64   `json:"afterVersion,omitempty"`
	AfterChecksum Checksum `json:"afterChecksum,omitempty"`
	// Share narrows the changes to those of some objects.
	Share Share `json:"share,omitzero"`
	// Finalizers are those by which a claimant keeps an object that it no longer claims.
	Finalizers []string `json:"finalizers,omitempty"`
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
	// These are as in the Changes that were routed.
	Version         uint64   `json:"version,omitempty"`
	Checksum        Checksum `json:"checksum,omitempty"`
	Expired         bool     `json:"expired,omitempty"`
	DeletionsMissed bool     `json:"deletionsMissed,omitempty"`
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

// Equal reports whether two interests are the same.
func (i Interest) Equal(other Interest) bool {
	return i.Ref == other.Ref && i.Namespace == other.Namespace && slices.Equal(i.Names, other.Names) &&
		i.Labels == other.Labels && i.Uncontrolled == other.Uncontrolled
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
	Trace   string  `json:"traceparent,omitempty"`
}

// Wakes wakes keys of one controller from outside a report.
type Wakes struct {
	Controller string `json:"controller"`
	Wakes      []Wake `json:"wakes"`
	// Floors cover the changes that woke the keys, of which the dispatcher may not have heard yet.
	Floors Floors `json:"floors,omitempty"`
	// Keep is set for keys from outside the watch. They have records until they have run, since no replay
	// would bring them back, and they get a fence, since the watcher may not have seen their cause.
	Keep bool `json:"keep,omitempty"`
}
