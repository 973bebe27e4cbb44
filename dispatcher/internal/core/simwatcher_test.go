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
	lastUID                  int
}

type simKind struct {
	record  protocol.Kind
	objects map[string]protocol.Object
	// history has the events of the current watch. The first has sequence 1.
	history []protocol.Event
}

func (s *simWatcher) catalog() protocol.Catalog {
	catalog := protocol.Catalog{Pulse: protocol.Pulse{Catalog: protocol.Position{Epoch: s.epoch, Count: s.revision}, Sequences: map[uint64]uint64{}}}
	for _, name := range slices.Sorted(maps.Keys(s.kinds)) {
		kind := s.kinds[name]
		catalog.Sequences[kind.record.Watch] = uint64(len(kind.history))
		catalog.Kinds = append(catalog.Kinds, kind.record)
	}
	return catalog
}

// watched is nil if the watch has ended.
func (s *simWatcher) watched(watch protocol.WatchID) *simKind {
	for _, kind := range s.kinds {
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
	for _, key := range slices.Sorted(maps.Keys(kind.objects)) {
		if len(page.Objects) == 2 {
			page.Next = page.Objects[1].String()
			break
		}
		if key > request.After {
			page.Objects = append(page.Objects, kind.objects[key])
		}
	}
	return page
}

// watchAgain gives a kind a new watch, which knows nothing of earlier events.
func (s *simWatcher) watchAgain(kind *simKind) {
	s.watches++
	kind.record.Watch, kind.history = s.watches, nil
}

// replace starts a new watcher's term. The dispatcher learns of it from the next pulse.
func (s *simWatcher) replace() {
	s.epoch++
	s.revision, s.watches = 1, 0
	for _, name := range slices.Sorted(maps.Keys(s.kinds)) {
		s.watchAgain(s.kinds[name])
	}
}

func (w *world) pulse() {
	catalog := w.watcher.catalog()
	if w.planted == pulseWithoutSequences {
		catalog.Sequences = nil
	}
	w.core.Pulse(catalog.Pulse)
	if w.core.NeedsCatalog() {
		w.core.Catalog(catalog)
	}
}

func (w *world) setKind(name string, state protocol.State) {
	kind := w.watcher.kinds[name]
	if kind == nil {
		kind = &simKind{objects: map[string]protocol.Object{}, record: protocol.Kind{
			KindID: protocol.KindID{Group: "example.com", Version: "v1", Resource: strings.ToLower(name) + "s"},
			Kind:   name, Paths: []string{claimPath},
		}}
		w.watcher.kinds[name] = kind
		w.watcher.watchAgain(kind)
	}
	kind.record.State = state
	if state == protocol.Absent {
		for _, key := range slices.Sorted(maps.Keys(kind.objects)) {
			w.change(name, key, nil, false)
		}
		delete(w.watcher.kinds, name)
	}
	w.watcher.revision++
	w.core.KindChanged(protocol.KindEvent{Kind: kind.record, Epoch: w.watcher.epoch, Revision: w.watcher.revision, Removed: state == protocol.Absent})
}

// change edits or creates an object, or deletes it if edit is nil.
func (w *world) change(kindName, key string, edit func(*protocol.Object), lost bool) {
	kind := w.watcher.kinds[kindName]
	object, exists := kind.objects[key]
	old := object
	event := protocol.Event{Type: protocol.Modified, Epoch: w.watcher.epoch, Watch: kind.record.Watch, Sequence: uint64(len(kind.history) + 1), Old: &old}
	if !exists {
		w.watcher.lastUID++
		object = protocol.Object{Key: keyOf(key), UID: types.UID(fmt.Sprint("uid", w.watcher.lastUID))}
		event.Type, event.Old = protocol.Added, nil
	}
	if edit == nil {
		event.Type = protocol.Deleted
		delete(kind.objects, key)
	} else {
		object.Generation++
		edit(&object)
		kind.objects[key] = object
	}
	event.Object = object
	kind.history = append(kind.history, event)
	if !lost {
		w.core.Event(event)
	}
}
