package core_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/protocol"
)

// simWatcher is the cluster's objects, and the watcher that serves them.
type simWatcher struct {
	epoch, revision, watches uint64
	kinds                    map[string]*simKind
	// stopped has the watches of this epoch that have been replaced. Their history can still be read.
	stopped []simKind
	// removed has the kinds whose CRDs were deleted. A watcher that is warm has their history too.
	removed []*simKind
	lastUID int
	// version is the cluster's resourceVersion, less one.
	version uint64
}

type simKind struct {
	record protocol.Kind
	// objects and changes are the cluster's, whatever the watcher has seen of them.
	objects map[string]protocol.Object
	changes []protocol.Event

	// The rest belongs to the current watch. The first event of its history has sequence 1.
	served  map[string]protocol.Object
	history []protocol.Event
	// unseen has the changes that a watcher which lags has yet to get.
	unseen []protocol.Event
	// The history has expired for positions below expiredBelow, and lacks deletions for those below inexactBelow.
	expiredBelow, inexactBelow uint64
}

// watchStart is how a watch begins.
type watchStart string

const (
	warm    watchStart = "warm"    // It has the whole history, as a standby does.
	lagging watchStart = "lagging" // It is warm, but has yet to see the last changes.
	listed  watchStart = "listed"  // It knows only which objects exist, and when each last changed.
	blank   watchStart = "blank"   // It has no history.
)

// reached is the version up to which a kind's watch has every change.
func (s *simWatcher) reached(kind *simKind) uint64 {
	if len(kind.unseen) > 0 {
		return kind.unseen[0].Through - 1
	}
	return s.version + 1
}

// checksumAt differs for each state of the kind, as a real checksum does.
func (k *simKind) checksumAt(version uint64) (checksum protocol.Checksum) {
	for _, change := range k.changes {
		if change.Through <= version {
			checksum = change.Checksum
		}
	}
	return checksum
}

func (s *simWatcher) catalog() protocol.Catalog {
	catalog := protocol.Catalog{Pulse: protocol.Pulse{
		Catalog: protocol.CatalogRevision{Epoch: s.epoch, Count: s.revision}, Sequences: map[uint64]uint64{}, Versions: map[uint64]uint64{},
		Checksums: map[uint64]protocol.Checksum{},
	}}
	for _, name := range slices.Sorted(maps.Keys(s.kinds)) {
		kind := s.kinds[name]
		catalog.Sequences[kind.record.Watch], catalog.Versions[kind.record.Watch] = uint64(len(kind.history)), s.reached(kind)
		catalog.Checksums[kind.record.Watch] = kind.checksumAt(s.reached(kind))
		catalog.Kinds = append(catalog.Kinds, kind.record)
	}
	for _, kind := range s.removed {
		catalog.Sequences[kind.record.Watch] = uint64(len(kind.history))
		catalog.Removed = append(catalog.Removed, kind.record)
	}
	return catalog
}

// watched is nil if the watch has ended.
func (s *simWatcher) watched(watch protocol.WatchID) *simKind {
	for _, kind := range slices.AppendSeq(slices.Clone(s.removed), maps.Values(s.kinds)) {
		if watch == (protocol.WatchID{Epoch: s.epoch, Count: kind.record.Watch}) {
			return kind
		}
	}
	return nil
}

// page is small, so that scans take several.
func (s *simWatcher) page(request protocol.KeysRequest) (page protocol.KeysPage) {
	kind := s.watched(request.Watch)
	if kind == nil {
		return protocol.KeysPage{Refused: true}
	}
	for _, key := range slices.Sorted(maps.Keys(kind.served)) {
		if len(page.Objects) == 2 && request.Keys == nil {
			page.Next = page.Objects[1].String()
			break
		}
		if key > request.After && (request.Keys == nil || slices.Contains(request.Keys, keyOf(key))) {
			page.Objects = append(page.Objects, kind.served[key])
		}
	}
	return page
}

// replay gives small pages too. It is nil for a watch of an earlier watcher, and for a position that a watcher
// which lags has yet to reach. A position that comes with the wrong checksum expires.
func (s *simWatcher) replay(request protocol.HistoryRequest) *protocol.History {
	kind := s.watched(request.Watch)
	if i := slices.IndexFunc(s.stopped, func(k simKind) bool { return k.record.Watch == request.Watch.Count }); i >= 0 {
		kind = &s.stopped[i]
	}
	switch {
	case request.Watch.Epoch != s.epoch:
		return nil
	case kind == nil:
		return &protocol.History{Expired: true}
	}
	page := &protocol.History{Sequence: uint64(len(kind.history)), Version: s.reached(kind), Checksum: kind.checksumAt(s.reached(kind))}
	ahead := request.AfterVersion > page.Version && request.AfterChecksum != page.Checksum
	if ahead && s.watched(request.Watch) != nil {
		return nil
	}
	if request.AfterVersion > 0 {
		page.Expired, page.DeletionsMissed = request.AfterVersion < kind.expiredBelow, request.AfterVersion < kind.inexactBelow
		page.Expired = page.Expired || request.AfterChecksum != kind.checksumAt(request.AfterVersion)
	}
	for _, event := range kind.history[request.AfterSequence:] {
		if len(page.Events) == 3 {
			last := page.Events[2]
			page.Sequence, page.Version, page.Checksum, page.More = last.Sequence, last.Through, last.Checksum, true
			break
		}
		if event.Through > request.AfterVersion && !page.Expired {
			page.Events = append(page.Events, event)
		}
	}
	return page
}

// watchAgain gives a kind a new watch.
func (s *simWatcher) watchAgain(kind *simKind, how watchStart) {
	s.watches++
	last := *kind
	last.unseen = append(slices.Clip(last.unseen), protocol.Event{Through: s.version + 2}) // It sees nothing more.
	s.stopped = append(s.stopped, last)
	*kind = simKind{record: kind.record, objects: kind.objects, changes: kind.changes, served: map[string]protocol.Object{}}
	kind.record.Watch = s.watches
	seen := kind.changes
	switch how {
	case lagging:
		seen = seen[:max(0, len(seen)-2)]
		kind.unseen = slices.Clone(kind.changes[len(seen):])
	case listed:
		kind.inexactBelow = s.reached(kind)
	case blank:
		kind.expiredBelow = s.reached(kind)
	case warm:
	}
	for _, event := range seen {
		if how == listed {
			if event.Type == protocol.Deleted || kind.objects[event.Object.String()].ResourceVersion != event.Object.ResourceVersion {
				continue
			}
			event.Type, event.Old = protocol.Added, nil
		}
		s.see(kind, event)
	}
	if how == blank {
		kind.history = nil
	}
}

// see stores a change, and gives the event that tells of it.
func (s *simWatcher) see(kind *simKind, event protocol.Event) protocol.Event {
	event.Epoch, event.Watch, event.Sequence = s.epoch, kind.record.Watch, uint64(len(kind.history)+1)
	kind.history = append(kind.history, event)
	kind.served[event.Object.String()] = event.Object
	if event.Type == protocol.Deleted {
		delete(kind.served, event.Object.String())
	}
	return event
}

// replace starts a new watcher's term. The dispatcher learns of it from the next pulse.
func (s *simWatcher) replace(how watchStart) {
	s.epoch++
	s.revision, s.watches = 1, 0
	for _, name := range slices.Sorted(maps.Keys(s.kinds)) {
		s.watchAgain(s.kinds[name], how)
	}
	if how != warm {
		s.removed = nil
	}
	for _, kind := range s.removed {
		s.watchAgain(kind, how)
	}
	s.stopped = nil
}

// catchUp has a watcher that lags see, and publish, what it has missed.
func (w *world) catchUp() {
	for _, name := range slices.Sorted(maps.Keys(w.watcher.kinds)) {
		kind := w.watcher.kinds[name]
		for _, event := range kind.unseen {
			w.core.Event(w.watcher.see(kind, event))
		}
		kind.unseen = nil
	}
}

func (w *world) pulse() {
	catalog := w.watcher.catalog()
	if w.planted == pulseWithoutSequences && w.now.Sub(start) > lease {
		catalog.Sequences = nil
	}
	w.core.Pulse(catalog.Pulse)
	if w.core.NeedsCatalog() {
		w.core.Catalog(catalog)
	}
}

func (w *world) setKind(name string, state protocol.State) { w.changeKind(name, state, false) }

// changeKind gives a kind a state. With lost set, the dispatcher hears nothing of that.
func (w *world) changeKind(name string, state protocol.State, lost bool) {
	kind := w.watcher.kinds[name]
	if kind == nil {
		kind = &simKind{objects: map[string]protocol.Object{}, record: protocol.Kind{
			KindID: protocol.KindID{Group: "example.com", Version: "v1", Resource: strings.ToLower(name) + "s"},
			Kind:   name, Paths: []string{claimPath}, UID: types.UID(fmt.Sprint(name, w.watcher.version, w.watcher.revision)),
		}}
		if name == crdKind {
			kind.record.KindID = protocol.CRDs
		}
		w.watcher.kinds[name] = kind
		w.watcher.watchAgain(kind, warm)
	}
	kind.record.State = state
	if state == protocol.Absent {
		w.catchUp()
		for _, key := range slices.Sorted(maps.Keys(kind.objects)) {
			w.change(name, key, nil, lost)
		}
		delete(w.watcher.kinds, name)
		w.watcher.removed = append(w.watcher.removed, kind)
	}
	w.watcher.revision++
	if !lost {
		w.core.KindChanged(protocol.KindEvent{Kind: kind.record, Epoch: w.watcher.epoch, Revision: w.watcher.revision, Removed: state == protocol.Absent})
	}
}

// change edits or creates an object, or deletes it if edit is nil.
func (w *world) change(kindName, key string, edit func(*protocol.Object), lost bool) {
	kind := w.watcher.kinds[kindName]
	object, exists := kind.objects[key]
	old := object
	w.watcher.version++
	event := protocol.Event{Type: protocol.Modified, KindID: kind.record.KindID, Through: w.watcher.version + 1, Old: &old}
	if !exists {
		w.watcher.lastUID++
		object = protocol.Object{Key: keyOf(key), UID: types.UID(fmt.Sprint("uid", w.watcher.lastUID))}
		event.Type, event.Old = protocol.Added, nil
	}
	object.ResourceVersion = fmt.Sprint(event.Through)
	if edit == nil {
		event.Type = protocol.Deleted
		delete(kind.objects, key)
	} else {
		object.Generation++
		edit(&object)
		kind.objects[key] = object
	}
	event.Object, event.Checksum = object, protocol.Checksum(len(kind.changes)+1)
	kind.changes = append(kind.changes, event)
	if len(kind.unseen) > 0 {
		kind.unseen = append(kind.unseen, event)
	} else if event = w.watcher.see(kind, event); !lost {
		w.core.Event(event)
	}
}
