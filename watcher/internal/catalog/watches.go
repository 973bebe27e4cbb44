package catalog

import (
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/protocol"
)

// watchLinger is how long a watch outlives the demand for it, so that a controller which is removed
// and soon added again costs no list.
const watchLinger = 5 * time.Second

// listingPatience is how long a kind whose first list keeps failing, as it may on a strained API
// server, still counts as being listed. One that fails for longer is taken to be broken.
const listingPatience = time.Minute

// An optional watch that fails is stopped, and the kind rests before it is tried again. A kind that is
// too large rests longest, because each attempt reads as much as the limit allows.
const (
	restAfterFailure  = time.Minute
	restAfterTooLarge = time.Hour
)

// watchState follows the watch's last report.
type watchState int

const (
	// starting means that the watch has reported nothing yet.
	starting watchState = iota
	// serving means that the watch's store answers reads.
	serving
	// stalled means that the watch is failing, or that its first list is slow.
	stalled
)

// watch is what the catalog knows of a watch that it asked for.
type watch struct {
	number uint64
	// uid and generation are those of the kind's CRD, and zero for a kind that has none.
	uid        types.UID
	generation int64
	paths      []string
	// condition is the watch's last report.
	condition protocol.Condition
	startedAt time.Time
	hasServed bool
	// optional says that only optional wants named the kind when it was last wanted.
	optional bool
	// unwantedSince is zero while the demand names the kind.
	unwantedSince time.Time
}

func (w *watch) state() watchState {
	switch w.condition.State {
	case "":
		return starting
	case protocol.Established:
		return serving
	default:
		return stalled
	}
}

func (w *watch) isListing(now time.Time) bool {
	if w.condition.Reason == protocol.ReasonUnreachable {
		return !w.hasServed && now.Sub(w.startedAt) < listingPatience
	}
	return w.state() == starting || w.condition.Reason == protocol.ReasonListing
}

// restNeeded is zero unless the watch is optional, and has failed in a way that is likely to last.
func (w *watch) restNeeded() time.Duration {
	switch {
	case !w.optional:
		return 0
	case w.condition.Reason == protocol.ReasonTooLarge:
		return restAfterTooLarge
	case w.condition.State == protocol.Unavailable, w.condition.Reason == protocol.ReasonUnreachable && !w.hasServed:
		return restAfterFailure
	}
	return 0
}

func (w *watch) setWanted(wanted bool, now time.Time) {
	if wanted {
		w.unwantedSince = time.Time{}
	} else if w.unwantedSince.IsZero() {
		w.unwantedSince = now
	}
}

func (w *watch) isAbandoned(now time.Time) bool {
	return !w.unwantedSince.IsZero() && now.Sub(w.unwantedSince) > watchLinger
}

// watches holds the watches that should be running.
type watches struct {
	byKind     map[protocol.KindID]*watch
	lastNumber uint64
	// restsUntil has the kinds for which no optional watch may start yet.
	restsUntil map[protocol.KindID]time.Time
}

// adjust stops, changes and starts the watches of one group.
func (ws *watches) adjust(change *groupChange, cluster *cluster) {
	for _, old := range change.before {
		if w := ws.byKind[old.KindID]; w != nil {
			ws.review(change, cluster, old.KindID, w)
		}
	}
	for _, record := range change.after {
		need, wanted := change.wanted[record.KindID]
		_, resting := ws.restsUntil[record.KindID]
		if wanted && (need.required || !resting) && ws.byKind[record.KindID] == nil && cluster.isWatchable(record) {
			ws.start(change, record)
		}
	}
}

// review stops a running watch, or tells it what has changed.
func (ws *watches) review(change *groupChange, cluster *cluster, id protocol.KindID, w *watch) {
	need, wanted := change.wanted[id]
	w.setWanted(wanted, change.now)
	if wanted {
		w.optional = !need.required
	}
	rest := w.restNeeded()
	if rest > 0 {
		ws.restsUntil[id] = change.now.Add(rest)
	}
	record, _ := change.after.get(id)
	if rest > 0 || !record.State.Usable() || record.UID != w.uid || w.isAbandoned(change.now) {
		delete(ws.byKind, id)
		kindGone := w.uid != "" && cluster.crdUID(id) != w.uid
		change.actions.Stop = append(change.actions.Stop, Stop{Watch: w.number, KindGone: kindGone})
		return
	}
	if wanted && !slices.Equal(w.paths, need.paths) {
		w.paths = need.paths
		change.actions.SetPaths = append(change.actions.SetPaths, SetPaths{Watch: w.number, Paths: need.paths})
	}
	if record.Generation != w.generation {
		w.generation = record.Generation
		change.actions.SchemaChanged = append(change.actions.SchemaChanged, w.number)
	}
}

func (ws *watches) start(change *groupChange, record protocol.Kind) {
	ws.lastNumber++
	need := change.wanted[record.KindID]
	w := &watch{number: ws.lastNumber, uid: record.UID, generation: record.Generation, paths: need.paths, startedAt: change.now}
	w.optional = !need.required
	ws.byKind[record.KindID] = w
	old, _ := change.before.get(record.KindID)
	change.actions.Start = append(change.actions.Start, Start{
		Watch: w.number, Kind: record, Paths: w.paths, Since: need.since,
		JustInstalled: need.since == 0 && (old.UID != record.UID || old.Reason == protocol.ReasonNotEstablished),
	})
}
