package protocol

import (
	"time"

	"k8s.io/apimachinery/pkg/types"
)

// MaxWatcherWait bounds how long the watcher holds a request while it catches up.
const MaxWatcherWait = 3 * time.Second

// Filter selects objects. Its zero value selects all.
type Filter struct {
	Namespaces []string `json:"namespaces,omitempty"`
	Labels     string   `json:"labels,omitempty"`
	Fields     string   `json:"fields,omitempty"`
	// Owner is the UID of the controlling owner. A pointer to "" selects the objects that have none.
	Owner *types.UID `json:"owner,omitempty"`
}

// Read asks the watcher for a List or, if Keys is set, for a Get of those objects.
//
// A Get is answered with one body for each key, in order, and the body is empty if there is no
// such object. A large answer stops short of the last keys, but always has the first.
type Read struct {
	Kind KindID `json:"kind"`
	// UID is that of the kind's CRD, so that the watcher never answers from another CRD of the same name.
	UID  types.UID `json:"uid,omitempty"`
	Keys []Key     `json:"keys,omitempty"`
	Filter
	// After and Limit select a page, in the order of Key.String.
	After string `json:"after,omitempty"`
	Limit int    `json:"limit,omitempty"`
	// Scan says that the objects will be routed and never written back, so that it does no harm if
	// an older schema has pruned them. A scan's pages are bounded in bytes too.
	Scan bool `json:"scan,omitempty"`
	// Index narrows a list to the objects posted with IndexValue, plus those not yet indexed.
	Index      string `json:"index,omitempty"`
	IndexValue string `json:"indexValue,omitempty"`
	// IndexBytes, unless zero, bounds the size of the objects not yet indexed. At least one is given.
	IndexBytes int `json:"indexBytes,omitempty"`
	// The answer must include the writes in Mark, every change up to Floor, and every write made before
	// Fence was issued.
	Mark   Mark   `json:"mark,omitzero"`
	Floor  Floor  `json:"floor,omitzero"`
	Fence  Fence  `json:"fence,omitzero"`
	Cached Cached `json:"cached,omitzero"`
	Trace  string `json:"traceparent,omitempty"`
}

// IsGet reports whether the read names its objects, as opposed to listing them.
func (r *Read) IsGet() bool { return len(r.Keys) > 0 }

// Answer is the first part of the reply to a Read. The objects follow it as bodies.
type Answer struct {
	// Refused says that the watcher's copy may be stale, so it gives no answer.
	Refused bool `json:"refused,omitempty"`
	// Delay comes with a refusal that the watcher is at work to end, so that it is worth asking again.
	Delay Delay `json:"delay,omitempty"`
	// Version is the resourceVersion up to which the answer has every change.
	Version uint64 `json:"version,omitempty"`
	// Next is the After of the following page, if there is one.
	Next string `json:"next,omitempty"`
	// Remaining counts the objects after this page. It is zero if the read has a selector.
	Remaining int64 `json:"remaining,omitempty"`
	// Unindexed counts the objects that have no index values yet. Their bodies come last in the answer,
	// and were not filtered.
	Unindexed int `json:"unindexed,omitempty"`
	// Backlog counts the unindexed objects that did not fit. If there are any, no matches are given.
	Backlog int `json:"backlog,omitempty"`
	// Watch names the watch whose store answered.
	Watch WatchID `json:"watch,omitzero"`
	CacheNews
}

// Delay is why a read has to wait.
type Delay string

// The delays of a read. Each is also the Reason of the Problem that status shows for it.
const (
	DelayListing    Delay = "KindListing"    // The watcher is listing the kind.
	DelayCatchingUp Delay = "KindCatchingUp" // It is making sure that it has the read's floor or fence.
	DelayNoWatcher  Delay = "WatcherAway"    // It does not answer, or cannot reach the API server. The reader finds this out.
)

// IndexValues posts what a worker's index function gave for some objects. Standbys take them too.
type IndexValues struct {
	// Watch is the one that gave the objects, and its watcher answers. Kind and UID are as in a Read.
	Watch   WatchID      `json:"watch"`
	Kind    KindID       `json:"kind"`
	UID     types.UID    `json:"uid,omitempty"`
	Index   string       `json:"index"`
	Entries []IndexEntry `json:"entries"`
}

// IndexEntry holds the values of one object. ResourceVersion and Checksum are those of the JSON that
// the worker read, so that a watcher can ignore the values if it has another version.
type IndexEntry struct {
	Key             Key      `json:"key"`
	ResourceVersion string   `json:"resourceVersion,omitempty"`
	Checksum        uint64   `json:"checksum"`
	Values          []string `json:"values,omitempty"`
}

// Flush asks the watcher to answer once it has seen some writes.
type Flush struct {
	Marks []Mark `json:"marks"`
	Trace string `json:"traceparent,omitempty"`
}

// Flushed answers a Flush.
type Flushed struct {
	// Floors has, for each mark that the watcher has seen, a version at which every watcher has seen it.
	Floors Floors `json:"floors,omitempty"`
}
