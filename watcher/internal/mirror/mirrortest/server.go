// Package mirrortest has one kind on an imaginary API server, for tests that run on a fake clock
// and so cannot use the network. The integration tests show that the real one behaves alike.
package mirrortest

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/watch"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/watcher/internal/mirror"
	"github.com/crdbus/crdbus/watcher/internal/store"
)

// PageSize is the number of objects on a page of a list.
const PageSize = 100

// Counts says how many requests of each sort a Server has had, failed ones included.
type Counts struct{ Pages, VersionLists, Watches int }

// Faults says how a Server misbehaves.
type Faults struct {
	// ListErr fails lists and version lists, and WatchErr fails the opening of a watch.
	ListErr, WatchErr error
	// ListDelay passes between a page being read and being returned.
	ListDelay time.Duration
	// HoldEvents delays every event and bookmark for as long as it is set.
	HoldEvents  bool
	NoBookmarks bool
}

type event struct {
	eventType watch.EventType
	doc       document.Document
	version   uint64
}

// Server is a mirror.Source. Its zero value is an empty kind that works.
type Server struct {
	changed notify.Broadcast

	mu      sync.Mutex
	faults  Faults
	counts  Counts
	version uint64
	objects map[string]document.Document
	events  []event
	// ends holds the error of each call of EndWatches.
	ends []error
}

func (s *Server) update(change func()) {
	defer s.changed.Notify()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.objects == nil {
		s.objects = map[string]document.Document{}
	}
	change()
}

func object(name string, version uint64, spec string) document.Document {
	return document.Document(fmt.Sprintf(`{"metadata":{"name":%q,"uid":%q,"resourceVersion":"%d"},"spec":%q}`, name, name, version, spec))
}

// Put creates or changes an object, whose UID is its name, and returns its new version.
func (s *Server) Put(name, spec string) (version uint64) {
	s.update(func() {
		s.version++
		version = s.version
		s.objects[name] = object(name, version, spec)
		s.events = append(s.events, event{watch.Modified, s.objects[name], version})
	})
	return version
}

// Delete removes an object.
func (s *Server) Delete(name string) {
	s.update(func() {
		s.version++
		delete(s.objects, name)
		s.events = append(s.events, event{watch.Deleted, object(name, s.version, ""), s.version})
	})
}

// Reshape changes what a list shows of an object, with no event and no new version, as a new schema does.
func (s *Server) Reshape(name, spec string) {
	s.update(func() { s.objects[name] = object(name, s.objects[name].Summary().Version(), spec) })
}

// WriteOtherKind raises the cluster's version, with no event for this kind.
func (s *Server) WriteOtherKind() { s.update(func() { s.version++ }) }

// Restore takes the kind back to when it was empty, as restoring etcd does.
func (s *Server) Restore() {
	s.update(func() {
		s.version = 0
		s.events = nil
		clear(s.objects)
		s.ends = append(s.ends, io.EOF)
	})
}

// EndWatches ends the open watches with err, which is io.EOF for an ordinary end.
func (s *Server) EndWatches(err error) { s.update(func() { s.ends = append(s.ends, err) }) }

// SetFaults replaces the faults.
func (s *Server) SetFaults(faults Faults) { s.update(func() { s.faults = faults }) }

// Counts returns the requests since the last call.
func (s *Server) Counts() Counts {
	s.mu.Lock()
	defer s.mu.Unlock()
	counts := s.counts
	s.counts = Counts{}
	return counts
}

// List implements mirror.Source.
func (s *Server) List(ctx context.Context, next string) (mirror.Page, error) {
	s.mu.Lock()
	s.counts.Pages++
	faults := s.faults
	page := s.page(next, PageSize)
	s.mu.Unlock()
	select {
	case <-time.After(faults.ListDelay):
		return page, faults.ListErr
	case <-ctx.Done():
		return mirror.Page{}, ctx.Err()
	}
}

// VersionList implements mirror.Source.
func (s *Server) VersionList(_ context.Context, limit int) (store.VersionList, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.counts.VersionLists++
	page := s.page("", limit)
	versions := store.VersionList{Version: page.Version, Objects: map[string]string{}, Complete: page.Next == ""}
	for _, doc := range page.Objects {
		versions.Objects[doc.Summary().Name] = doc.Summary().ResourceVersion
	}
	return versions, s.faults.ListErr
}

func (s *Server) page(from string, limit int) mirror.Page {
	page := mirror.Page{Version: s.version}
	names := slices.Sorted(maps.Keys(s.objects))
	first, _ := slices.BinarySearch(names, from)
	for _, name := range names[first:] {
		if len(page.Objects) == limit {
			page.Next = name
			break
		}
		page.Objects = append(page.Objects, s.objects[name])
	}
	return page
}

// Watch implements mirror.Source. Like the real server, it sends a bookmark two seconds before the end.
func (s *Server) Watch(ctx context.Context, after uint64, length time.Duration) (mirror.Stream, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.counts.Watches++
	if s.faults.WatchErr != nil {
		return nil, s.faults.WatchErr
	}
	return &stream{
		server: s, cancelled: ctx.Done(), after: after, endsBefore: len(s.ends),
		bookmark: time.After(length - 2*time.Second), timeout: time.After(length),
	}, nil
}

type stream struct {
	server            *Server
	cancelled         <-chan struct{}
	bookmark, timeout <-chan time.Time
	bookmarkDue       bool
	after             uint64
	endsBefore        int
}

func (w *stream) Next() (watch.EventType, document.Document, error) {
	for {
		changed := w.server.changed.Next()
		next, err := w.poll()
		if next.doc != "" || err != nil {
			return next.eventType, next.doc, err
		}
		select {
		case <-changed:
		case <-w.bookmark:
			w.bookmarkDue = true
		case <-w.timeout:
			return "", "", io.EOF
		case <-w.cancelled:
			return "", "", io.EOF
		}
	}
}

// poll returns the zero event if there is nothing to send.
func (w *stream) poll() (event, error) {
	s := w.server
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.ends) > w.endsBefore {
		return event{}, s.ends[w.endsBefore]
	}
	if s.faults.HoldEvents {
		return event{}, nil
	}
	if i := slices.IndexFunc(s.events, func(e event) bool { return e.version > w.after }); i >= 0 {
		w.after = s.events[i].version
		return s.events[i], nil
	}
	if w.bookmarkDue && !s.faults.NoBookmarks {
		w.bookmarkDue = false
		return event{eventType: watch.Bookmark, doc: object("", s.version, "")}, nil
	}
	return event{}, nil
}

func (w *stream) Close() {}
