// Package watches runs a store and a mirror for each watched kind, and answers requests for their
// objects. It knows nothing of elections or of the bus. It guarantees:
//
//   - A request waits only for the kinds that it names.
//   - A read is answered only by a store of the very CRD that it names.
//   - After a Flush that reports its marks as seen, no read is answered without those writes.
//   - The last changes of a stopped watch can be fetched for as long as any others.
package watches

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/watcher/internal/mirror"
	"github.com/crdbus/crdbus/watcher/internal/store"
)

// Options describes a Set.
type Options struct {
	// MaxKindBytes bounds the JSON that is kept of one kind.
	MaxKindBytes int64
	// Source gives a kind's objects on the API server.
	Source func(protocol.KindID) mirror.Source
	// Publisher gives the function that sends a kind's events, and returns each one's trace context.
	Publisher func(protocol.KindID) func(protocol.Event) (trace string)
}

// Set holds the watches. It is safe for concurrent use.
type Set struct {
	opts    Options
	fence   mirror.LatestFence
	mirrors sync.WaitGroup
	// epoch is the first part of every WatchID. While it is zero, no event is published.
	epoch atomic.Uint64

	// mu guards only the maps. Nothing waits for a store while holding it.
	mu sync.RWMutex
	// running holds, for each resource, the watches of its versions. A slice is never changed in
	// place, so it can be read after mu is released.
	running map[schema.GroupResource][]*watch
	// byNumber also holds the stopped watches whose history has not yet expired.
	byNumber map[uint64]*watch
	// removed has those of the stopped watches whose kinds are gone.
	removed map[uint64]*watch
}

// watch is one run of a mirror with its store. Its fields never change.
type watch struct {
	number uint64
	kind   protocol.Kind
	store  *store.Store
	mirror *mirror.Mirror
	cancel context.CancelFunc
}

// New makes an empty Set.
func New(opts Options) *Set {
	return &Set{opts: opts, running: map[schema.GroupResource][]*watch{}, byNumber: map[uint64]*watch{}, removed: map[uint64]*watch{}}
}

// SetEpoch publishes events and answers requests under an epoch from now on. With zero, which is how a
// Set starts, the watches only fill their stores and histories. They keep their numbers either way.
func (s *Set) SetEpoch(epoch uint64) { s.epoch.Store(epoch) }

// Spec describes a watch.
type Spec struct {
	Number uint64
	Kind   protocol.Kind
	// These two are passed to the store.
	Paths             []string
	AnnounceFirstList bool
	// These two are passed to the mirror.
	Since  uint64
	Report func(protocol.Condition)
}

// Start runs a watch until it is stopped or ctx ends. The kind must have no other running watch.
func (s *Set) Start(ctx context.Context, spec Spec) {
	ctx, cancel := context.WithCancel(ctx)
	w := &watch{number: spec.Number, kind: spec.Kind, cancel: cancel}
	publish := s.opts.Publisher(spec.Kind.KindID)
	w.store = store.New(store.Options{
		Kind: spec.Kind.KindID, Custom: spec.Kind.UID != "", AnnounceFirstList: spec.AnnounceFirstList, Paths: spec.Paths,
		Announce: func(event protocol.Event, _ document.Document) string {
			event.Epoch = s.epoch.Load()
			if event.Epoch == 0 {
				return ""
			}
			event.Watch = w.number
			return publish(event)
		},
	})
	w.mirror = mirror.New(mirror.Options{
		Source: s.opts.Source(spec.Kind.KindID), Store: w.store, Fence: &s.fence, Since: spec.Since, MaxBytes: s.opts.MaxKindBytes, Report: spec.Report,
	})

	// Flush does not wait for a watch that it cannot find, so the watch is entered before it lists.
	resource := spec.Kind.GroupResource()
	s.mu.Lock()
	s.running[resource] = append(slices.Clone(s.running[resource]), w)
	s.byNumber[spec.Number] = w
	s.mu.Unlock()
	s.mirrors.Go(func() { w.mirror.Run(ctx) })
}

// Stop ends a running watch. If the kind is gone, it first publishes the deletion of its objects.
func (s *Set) Stop(number uint64, kindGone bool) {
	w := s.numbered(number)
	w.cancel()
	w.store.Stop(kindGone)

	resource := w.kind.GroupResource()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.running[resource] = slices.DeleteFunc(slices.Clone(s.running[resource]), func(other *watch) bool { return other == w })
	if len(s.running[resource]) == 0 {
		delete(s.running, resource)
	}
	if kindGone {
		s.removed[number] = w
	}
}

// Removed describes the kinds that are gone, and whose last deletions can still be fetched.
func (s *Set) Removed() []protocol.Kind {
	s.mu.RLock()
	defer s.mu.RUnlock()
	var kinds []protocol.Kind
	for number, w := range s.removed {
		kind := w.kind
		kind.Watch = number
		kinds = append(kinds, kind)
	}
	return kinds
}

// EndOf gives the watch that was stopped because a kind is gone, and the sequence of its last event, or zeros.
func (s *Set) EndOf(kind protocol.Kind) (watch, sequence uint64) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	for number, w := range s.removed {
		if w.kind.KindID == kind.KindID && w.kind.UID == kind.UID && number > watch {
			watch, sequence = number, w.store.Progress().Sequence
		}
	}
	return watch, sequence
}

// SetPaths changes the fields that a running watch's events carry.
func (s *Set) SetPaths(number uint64, paths []string) { s.numbered(number).store.SetPaths(paths) }

// SchemaChanged tells a running watch that its CRD has a new spec.
func (s *Set) SchemaChanged(number uint64) { s.numbered(number).mirror.SchemaChanged() }

// HearFence lets every list that starts from now on pass a fence.
func (s *Set) HearFence(fence protocol.Fence) { s.fence.Hear(fence) }

// Wait returns when every mirror has ended. Once it is called, only a Report may call Start.
func (s *Set) Wait() { s.mirrors.Wait() }

// Tidy drops what the stores need no longer keep, and forgets the watches that stopped long ago.
func (s *Set) Tidy() {
	s.mu.RLock()
	all := slices.Collect(maps.Values(s.byNumber))
	s.mu.RUnlock()
	for _, w := range all {
		if w.store.Tidy() {
			s.mu.Lock()
			delete(s.byNumber, w.number)
			delete(s.removed, w.number)
			s.mu.Unlock()
		}
	}
}

// Progress gives the part of a pulse that says how far each watch has come. It includes stopped watches,
// and waits for no store.
func (s *Set) Progress() protocol.Pulse {
	s.mu.RLock()
	defer s.mu.RUnlock()
	count := len(s.byNumber)
	pulse := protocol.Pulse{
		Sequences: make(map[uint64]uint64, count), Versions: make(map[uint64]uint64, count), Checksums: make(map[uint64]protocol.Checksum, count),
	}
	for number, w := range s.byNumber {
		progress := w.store.Progress()
		pulse.Sequences[number], pulse.Versions[number], pulse.Checksums[number] = progress.Sequence, progress.Version, progress.Checksum
	}
	return pulse
}

// Size is how much is stored of one kind.
type Size struct {
	Kind           protocol.KindID
	Objects, Bytes int64
}

// Sizes describes each running watch.
func (s *Set) Sizes() []Size {
	s.mu.RLock()
	defer s.mu.RUnlock()
	var sizes []Size
	for _, versions := range s.running {
		for _, w := range versions {
			sizes = append(sizes, Size{Kind: w.kind.KindID, Objects: w.store.Len(), Bytes: w.store.Bytes()})
		}
	}
	return sizes
}

// numbered returns nil if there is no such watch.
func (s *Set) numbered(number uint64) *watch {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.byNumber[number]
}

// versionsOf returns the running watches of a resource.
func (s *Set) versionsOf(resource schema.GroupResource) []*watch {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.running[resource]
}
