// Package mirrortest has one kind on an imaginary API server, for tests that run on a fake clock
// and so cannot use the network. The integration tests show that the real one behaves alike.
package mirrortest

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/retry"
	"github.com/crdbus/crdbus/watcher/internal/mirror"
	"github.com/crdbus/crdbus/watcher/internal/store"
)

// PageSize is the number of objects on a page of a list.
const PageSize = 100

// Counts says how many requests of each sort a Server has had, failed ones included.
type Counts struct{ Pages, VersionLists, Watches, CountsAt, MetadataAt int }

// Faults says how a Server misbehaves.
type Faults struct {
	// ListErr fails lists and version lists, and WatchErr fails the opening of a watch.
	ListErr, WatchErr error
	// ListDelay passes between a page being read and being returned.
	ListDelay time.Duration
	// HoldEvents delays every event and bookmark for as long as it is set.
	HoldEvents  bool
	NoBookmarks bool
	// PageErr, if set, decides which pages fail. Its calls do not overlap.
	PageErr func(mirror.PageRequest) error
}

type event struct {
	eventType watch.EventType
	doc       document.Document
	version   uint64
}

// Server is a mirror.Source. Its zero value is an empty kind that works.
type Server struct {
	// VersionPrefix comes before each resourceVersion, which is then no number. Set it before any other use.
	VersionPrefix string

	changed notify.Broadcast

	mu      sync.Mutex
	faults  Faults
	counts  Counts
	version uint64
	objects map[string]document.Document
	events  []event
	// compacted is the oldest version that can be listed or watched from.
	compacted uint64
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

func (s *Server) object(name string, version uint64, spec string) document.Document {
	return document.Document(fmt.Sprintf(`{"metadata":{"name":%q,"uid":%q,"resourceVersion":%q},"spec":%q}`, name, name, s.format(version), spec))
}

func (s *Server) format(version uint64) string {
	return fmt.Sprint(s.VersionPrefix, version)
}

// Put creates or changes an object, whose UID is its name, and returns its new version.
func (s *Server) Put(name, spec string) (version uint64) {
	s.update(func() {
		s.version++
		version = s.version
		s.objects[name] = s.object(name, version, spec)
		s.events = append(s.events, event{watch.Modified, s.objects[name], version})
	})
	return version
}

// Delete removes an object.
func (s *Server) Delete(name string) {
	s.update(func() {
		s.version++
		delete(s.objects, name)
		s.events = append(s.events, event{watch.Deleted, s.object(name, s.version, ""), s.version})
	})
}

// Reshape changes what a list shows of an object, with no event and no new version, as a new schema does.
func (s *Server) Reshape(name, spec string) {
	s.update(func() { s.objects[name] = s.object(name, s.objects[name].Summary().Version(), spec) })
}

// WriteOtherKind raises the cluster's version, with no event for this kind.
func (s *Server) WriteOtherKind() { s.update(func() { s.version++ }) }

// Restore takes the kind back to a version, as restoring etcd does, and breaks the open watches.
func (s *Server) Restore(version uint64) {
	s.update(func() {
		s.version = version
		s.events = slices.DeleteFunc(s.events, func(e event) bool { return e.version > version })
		s.objects = s.objectsAt(version)
		s.ends = append(s.ends, io.EOF)
	})
}

// Compact forgets all versions but the present one.
func (s *Server) Compact() { s.update(func() { s.compacted = s.version }) }

func (s *Server) objectsAt(version uint64) map[string]document.Document {
	objects := map[string]document.Document{}
	for _, e := range s.events {
		switch name := e.doc.Summary().Name; {
		case e.version > version:
		case e.eventType == watch.Deleted:
			delete(objects, name)
		default:
			objects[name] = e.doc
		}
	}
	return objects
}

// checkVersion fails as the real server does for a list at a version that it does not have.
func (s *Server) checkVersion(version uint64) error {
	switch {
	case version < s.compacted:
		return apierrors.NewResourceExpired("too old resource version")
	case version > s.version:
		err := apierrors.NewTimeoutError("Too large resource version", 1)
		err.ErrStatus.Details.Causes = []metav1.StatusCause{{Type: metav1.CauseTypeResourceVersionTooLarge}}
		return err
	}
	return nil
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
func (s *Server) List(ctx context.Context, request mirror.PageRequest) (mirror.Page, error) {
	s.mu.Lock()
	s.counts.Pages++
	faults := s.faults
	version, from := readToken(request.Continue, cmp.Or(request.At, s.version))
	limit := PageSize
	if request.Unpaged {
		limit = math.MaxInt
	}
	page := s.page(version, from, limit)
	err := cmp.Or(faults.ListErr, s.checkVersion(version))
	s.mu.Unlock()
	if err == nil && faults.PageErr != nil {
		err = faults.PageErr(request)
	}
	select {
	case <-time.After(faults.ListDelay):
		return page, err
	case <-ctx.Done():
		return mirror.Page{}, ctx.Err()
	}
}

// CountAt implements mirror.Source.
func (s *Server) CountAt(_ context.Context, version uint64) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.counts.CountsAt++
	return len(s.objectsAt(version)), cmp.Or(s.faults.ListErr, s.checkVersion(version))
}

// Another implements mirror.Source.
func (s *Server) Another() mirror.Source { return s }

// MetadataAt implements mirror.Source.
func (s *Server) MetadataAt(ctx context.Context, version uint64, visit func(protocol.Object)) error {
	s.mu.Lock()
	s.counts.MetadataAt++
	objects, delay, err := s.objectsAt(version), s.faults.ListDelay, cmp.Or(s.faults.ListErr, s.checkVersion(version))
	s.mu.Unlock()
	if !retry.Sleep(ctx, delay) || err != nil {
		return cmp.Or(err, ctx.Err())
	}
	for _, doc := range objects {
		visit(doc.Summary())
	}
	return nil
}

// VersionList implements mirror.Source.
func (s *Server) VersionList(_ context.Context, limit int, next string) (store.VersionList, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.counts.VersionLists++
	version, from := readToken(next, s.version)
	page := s.page(version, from, limit)
	versions := store.VersionList{Version: protocol.ParseVersion(page.ResourceVersion), Objects: map[string]string{}, Complete: next == "" && page.Next == "", Next: page.Next}
	for _, doc := range page.Objects {
		versions.Objects[doc.Summary().Name] = doc.Summary().ResourceVersion
	}
	return versions, s.faults.ListErr
}

// readToken gives the version and the first name of the page that a continue token asks for. With no
// token, that is the first page at fresh.
func readToken(token string, fresh uint64) (version uint64, from string) {
	if _, err := fmt.Sscan(token, &version, &from); err != nil {
		return fresh, ""
	}
	return version, from
}

func (s *Server) page(version uint64, from string, limit int) mirror.Page {
	page := mirror.Page{ResourceVersion: s.format(version)}
	objects := s.objects
	if version != s.version {
		objects = s.objectsAt(version)
	}
	names := slices.Sorted(maps.Keys(objects))
	first, _ := slices.BinarySearch(names, from)
	for _, name := range names[first:] {
		if len(page.Objects) == limit {
			page.Next = fmt.Sprint(version, " ", name)
			break
		}
		page.Objects = append(page.Objects, objects[name])
	}
	return page
}

// Watch implements mirror.Source. Like the real server, it sends a bookmark two seconds before the end.
func (s *Server) Watch(ctx context.Context, from string, length time.Duration) (mirror.Stream, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.counts.Watches++
	if s.faults.WatchErr != nil {
		return nil, s.faults.WatchErr
	}
	after := protocol.ParseVersion(strings.TrimPrefix(from, s.VersionPrefix))
	return &stream{
		expired: after < s.compacted,
		server:  s, cancelled: ctx.Done(), after: after, endsBefore: len(s.ends),
		bookmark: time.After(length - 2*time.Second), timeout: time.After(length),
	}, nil
}

type stream struct {
	server               *Server
	cancelled            <-chan struct{}
	bookmark, timeout    <-chan time.Time
	bookmarkDue, expired bool
	after                uint64
	endsBefore           int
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
	if w.expired {
		return event{}, apierrors.NewResourceExpired("too old resource version")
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
		return event{eventType: watch.Bookmark, doc: s.object("", s.version, "")}, nil
	}
	return event{}, nil
}

func (w *stream) Close() {}
