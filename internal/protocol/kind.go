package protocol

import (
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
)

// Ref names a kind as a controller does, whether or not it exists. It has a Kind or a Resource, not both.
type Ref struct {
	Group    string `json:"group,omitempty"`
	Version  string `json:"version"`
	Kind     string `json:"kind,omitempty"`
	Resource string `json:"resource,omitempty"`
}

// RefOf names a kind by its GroupVersionKind.
func RefOf(gvk schema.GroupVersionKind) Ref {
	return Ref{Group: gvk.Group, Version: gvk.Version, Kind: gvk.Kind}
}

func (r Ref) String() string {
	return schema.GroupVersion{Group: r.Group, Version: r.Version}.String() + " " + r.Kind + r.Resource
}

// CRDs is the kind of the CustomResourceDefinitions themselves.
var CRDs = KindID{Group: "apiextensions.k8s.io", Version: "v1", Resource: "customresourcedefinitions"}

// KindID is one version of a resource.
type KindID struct {
	Group    string `json:"group"`
	Version  string `json:"version"`
	Resource string `json:"resource"`
}

// GroupResource drops the version. Its String is plural.group.
func (k KindID) GroupResource() schema.GroupResource {
	return schema.GroupResource{Group: k.Group, Resource: k.Resource}
}

// Ref names the kind by its plural.
func (k KindID) Ref() Ref { return Ref{Group: k.Group, Version: k.Version, Resource: k.Resource} }

// IsSecret reports whether the kind's bodies must stay off the bus.
func (k KindID) IsSecret() bool { return k.Group == "" && k.Resource == "secrets" }

// State is where a kind stands in its lifecycle.
type State string

// The states of a kind.
const (
	Unknown     State = "Unknown"
	Absent      State = "Absent"
	Pending     State = "Pending"
	Established State = "Established"
	Terminating State = "Terminating"
	Unavailable State = "Unavailable"
)

// Usable reports whether objects of the kind can be read.
func (s State) Usable() bool { return s == Established || s == Terminating }

// Reason says why a kind is in its state.
type Reason string

// The reasons of a kind's state.
const (
	ReasonNoWatcher         Reason = "NoWatcher"
	ReasonUnreachable       Reason = "Unreachable"
	ReasonNotInstalled      Reason = "NotInstalled"
	ReasonMisnamed          Reason = "Misnamed" // it was asked for by a word that is neither its plural nor its Kind
	ReasonNotEstablished    Reason = "NotEstablished"
	ReasonListing           Reason = "Listing"
	ReasonForbidden         Reason = "Forbidden"
	ReasonVersionNotServed  Reason = "VersionNotServed"
	ReasonConversionFailing Reason = "ConversionFailing"
	ReasonTooLarge          Reason = "TooLarge"
	ReasonNotWatchable      Reason = "NotWatchable"
)

// Condition is a state with its explanation.
type Condition struct {
	State   State  `json:"state"`
	Reason  Reason `json:"reason,omitempty"`
	Message string `json:"message,omitempty"`
}

// Missing reports whether the API server is known not to serve the kind.
func (c Condition) Missing() bool {
	return c.State == Absent || c.Reason == ReasonNotEstablished || c.Reason == ReasonVersionNotServed
}

// Served reports whether the API server is known to serve the kind, even if the watcher cannot use it.
func (c Condition) Served() bool {
	return c.State.Usable() || (c.State == Unavailable && c.Reason != ReasonVersionNotServed)
}

// Kind is the record of one version of a resource.
//
// Two sorts of record stand for a failure instead. One with no Resource says that discovery failed
// for its group and version. One with no Version either says that the CRDs cannot be watched.
type Kind struct {
	KindID
	Kind       string `json:"kind,omitempty"`
	Namespaced bool   `json:"namespaced,omitempty"`
	HasStatus  bool   `json:"hasStatus,omitempty"`
	// Selectable lists the fields, besides name and namespace, that the CRD lets selectors use.
	Selectable []string `json:"selectable,omitempty"`
	// UID is the CRD's. It is empty for built-in and aggregated kinds.
	UID types.UID `json:"uid,omitempty"`
	// Generation is the CRD's, so it changes when the schema does.
	Generation int64 `json:"generation,omitempty"`
	Condition
	// Since is when the state or the reason last changed.
	Since time.Time `json:"since,omitzero"`
	// Watch numbers the watch within its epoch. It is zero unless the watcher serves the kind now.
	Watch uint64 `json:"watch,omitempty"`
	// Paths are the fields that the kind's events carry.
	Paths []string `json:"paths,omitempty"`
}

// Is reports whether ref names this version of the kind.
func (k Kind) Is(ref Ref) bool {
	return ref.Group == k.Group && ref.Version == k.Version &&
		((ref.Kind != "" && ref.Kind == k.Kind) || (ref.Resource != "" && ref.Resource == k.Resource))
}

// IsCalled reports whether a word is the kind's plural or Kind, in any case, with or without its group.
func (k Kind) IsCalled(word string) bool {
	word = strings.TrimSuffix(word, "."+k.Group)
	return word != "" && (strings.EqualFold(word, k.Kind) || strings.EqualFold(word, k.Resource))
}

// GroupVersionKind names the kind as a scheme does.
func (k Kind) GroupVersionKind() schema.GroupVersionKind {
	return schema.GroupVersionKind{Group: k.Group, Version: k.Version, Kind: k.Kind}
}

// KindEvent publishes a kind's record.
type KindEvent struct {
	Type EventType `json:"type"`
	Kind
	Epoch uint64 `json:"epoch"`
	// Revision counts the catalog's changes within the epoch. It is zero when the event changes
	// nothing in the catalog, and only repeats a record for readers of the feed.
	Revision uint64 `json:"revision,omitempty"`
	// Removed says that the record leaves the catalog.
	Removed bool `json:"removed,omitempty"`
	// LastWatch is the watch that ended with a removed kind, if any, and LastSequence that of its last event.
	LastWatch    uint64 `json:"lastWatch,omitempty"`
	LastSequence uint64 `json:"lastSequence,omitempty"`
	Trace        string `json:"traceparent,omitempty"`
}

// Pulse is the watcher's sign of life. It says how far the catalog and each watch have come, so
// that a subscriber notices a lost message even if no other message follows it.
type Pulse struct {
	Catalog CatalogRevision `json:"catalog"`
	// Demand names the last Demand that the watcher took. The dispatcher repeats a later one.
	Demand DemandID `json:"demand"`
	// Reconnects rises whenever requests to the watcher may have been lost.
	Reconnects uint64 `json:"reconnects,omitempty"`
	// Sequences maps the number of each watch to the sequence of its last event.
	Sequences map[uint64]uint64 `json:"sequences,omitempty"`
	// Versions maps the number of each watch to a resourceVersion. Every change up to that version
	// has a sequence no higher than the one in Sequences.
	Versions map[uint64]uint64 `json:"versions,omitempty"`
	// Checksums has each watch's at that version.
	Checksums map[uint64]Checksum `json:"checksums,omitempty"`
}

// The watcher's pulse comes every PulseInterval. After PulseSilence without one it counts as down.
const (
	PulseInterval = 500 * time.Millisecond
	PulseSilence  = 3 * time.Second
)

// Catalog is every kind record at one revision.
type Catalog struct {
	Pulse
	Kinds []Kind `json:"kinds"`
	// Removed has the last records of the watched kinds whose CRDs were deleted lately. The histories
	// of their watches still tell of the objects that went with them.
	Removed []Kind `json:"removed,omitempty"`
	// Provisional says that the watcher is a new leader, and may lag behind the last. Until it has
	// checked with the API server it sends no KindEvent, so each change makes a copy fetch the catalog.
	Provisional bool `json:"provisional,omitempty"`
}

// Demand is every kind that some controller needs watched. Every watcher follows it, whether it leads
// or stands by. A demand that is repeated keeps its ID, even if a Since has moved.
type Demand struct {
	ID DemandID `json:"stamp"`
	// Partial says that the dispatcher may not know of every controller yet. A watcher then adds
	// these wants to those that it has, and drops none.
	Partial bool `json:"partial,omitempty"`
	// Fence is the dispatcher's latest, which the first list of a new watch then passes at no cost.
	Fence Fence  `json:"fence"`
	Wants []Want `json:"wants"`
}

// DemandInterval is how often the dispatcher repeats its Demand, for watchers that start later.
const DemandInterval = time.Second

// Want asks for a watch whose events carry the fields at Paths.
type Want struct {
	Ref   Ref      `json:"ref"`
	Paths []string `json:"paths,omitempty"`
	// Since is the oldest resourceVersion from which the dispatcher may ask for the kind's history, or
	// zero. A watch that starts now fills its history from there.
	Since uint64 `json:"since,omitempty"`
	// UID is that of the CRD to which Since applies, and empty for a kind that has none.
	UID types.UID `json:"uid,omitempty"`
	// Optional says that the kind is only read, by tasks that can ask the API server instead. If its
	// watch fails, the kind's record does not say so, and the watcher seldom tries again.
	Optional bool `json:"optional,omitempty"`
}
