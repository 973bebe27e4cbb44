package workers

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	// maxGone and maxMissing keep messages small. Past maxGone, reads go to the API server.
	maxGone    = 2000
	maxMissing = 32
	// ambientDoubt is how long reads outside a task avoid the watcher after a write that it may lack.
	ambientDoubt = 10 * time.Second
)

type sessionKey struct{}

// session is what the client has done for one task, or outside any.
type session struct {
	task  *task // nil outside any task
	began time.Time
	// requests counts the client's reads, and all that goes to the API server.
	requests atomic.Int64

	mu     sync.Mutex
	closed bool
	// writing counts the requests whose outcome is not in marks or unsure yet.
	writing int
	marks   map[schema.GroupResource]protocol.Mark
	// unsure has the time of the last write that left no usable mark.
	unsure   map[schema.GroupResource]time.Time
	flushing bool

	missing       []protocol.Ref
	interests     []protocol.Interest
	interestBytes int
	// failedReads counts errors other than NotFound and a missing kind. A map function cannot return them.
	failedReads int
	readError   error

	// ownFinalizers are those last seen on the task's object; added, those that the task gave it.
	ownRead, ownMissing  bool
	ownFinalizers, added []string

	touchedSecret bool
	secrets       []document.Document

	// Outside any task, these say when a Secret was last touched, and when the mapper last missed each kind.
	secretAt   time.Time
	unmappedAt map[protocol.Ref]time.Time
}

func (w *Worker) sessionOf(ctx context.Context) *session {
	// Another worker in this process knows nothing of the task's lease.
	if s, ok := ctx.Value(sessionKey{}).(*session); ok && s.task.controller.worker == w {
		return s
	}
	return w.ambient
}

func (s *session) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

// freshness gives what the watcher must have seen to answer a read; ok is false if nothing would do.
func (s *session) freshness(resource schema.GroupResource) (mark protocol.Mark, fence protocol.Fence, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	at, unsure := s.unsure[resource]
	if s.task == nil {
		return s.marks[resource], fence, !unsure || time.Since(at) > ambientDoubt
	}
	return s.marks[resource], s.task.Fence, !unsure
}

// startWrite fails once the task has been reported on, since nothing would flush the write.
func (s *session) startWrite() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return errTaskEnded
	}
	s.writing++
	return nil
}

func (s *session) endWrite(resource schema.GroupResource, e effect) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.writing--
	mark := s.marks[resource]
	if e.unknown || (e.gone != "" && len(mark.Gone) == maxGone) {
		s.doubt(resource)
		return
	}
	if e.version == 0 && e.gone == "" {
		return
	}
	mark.Group, mark.Resource, mark.Version = resource.Group, resource.Resource, max(mark.Version, e.version)
	if e.gone != "" {
		mark.Gone = append(mark.Gone, e.gone)
	}
	if s.marks == nil {
		s.marks = map[schema.GroupResource]protocol.Mark{}
	}
	s.marks[resource] = mark
}

// doubt needs mu.
func (s *session) doubt(resource schema.GroupResource) {
	if s.unsure == nil {
		s.unsure = map[schema.GroupResource]time.Time{}
	}
	s.unsure[resource] = time.Now()
}

func (s *session) unflushed() []protocol.Mark {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.marks))
}

// flushAmbient drops the marks of writes made outside any task, once the watcher has seen them.
func (w *Worker) flushAmbient(ctx context.Context) {
	s := w.ambient
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.flushing {
		return
	}
	s.flushing = true
	go func() {
		for more := true; more; {
			marks := s.unflushed()
			seen := len(marks) == 0 || w.flush(ctx, marks, "")
			s.locked(func() {
				for _, flushed := range marks {
					resource := schema.GroupResource{Group: flushed.Group, Resource: flushed.Resource}
					mark := s.marks[resource]
					mark.Gone = mark.Gone[len(flushed.Gone):]
					if s.marks[resource] = mark; mark.Version == flushed.Version && len(mark.Gone) == 0 {
						delete(s.marks, resource)
					}
					if !seen {
						s.doubt(resource)
					}
				}
				more = len(s.marks) > 0
				s.flushing = more
			})
		}
	}()
}

func (s *session) noteMissing(ref protocol.Ref) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.task != nil && len(s.missing) < maxMissing && !slices.Contains(s.missing, ref) {
		s.missing = append(s.missing, ref)
	}
}

// noteUnmapped is noteMissing for the RESTMapper, whose calls have no context.
func (s *session) noteUnmapped(ref protocol.Ref) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.unmappedAt == nil || (len(s.unmappedAt) == maxMissing && s.unmappedAt[ref].IsZero()) {
		s.unmappedAt = map[protocol.Ref]time.Time{}
	}
	s.unmappedAt[ref] = time.Now()
}

// absorb takes as the task's own what was done without a context while it ran, since it may have
// been. A wake-up too many, or an error's text withheld, does less harm than the opposite.
func (s *session) absorb(ambient *session) {
	ambient.mu.Lock()
	defer ambient.mu.Unlock()
	if ambient.secretAt.After(s.began) {
		s.locked(func() { s.touchedSecret, s.secrets = true, append(s.secrets, ambient.secrets...) })
	}
	for ref, at := range ambient.unmappedAt {
		if at.After(s.began) {
			s.noteMissing(ref)
		}
	}
}

func (s *session) follows(kind protocol.Kind) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.interests, func(i protocol.Interest) bool { return names(i.Ref, kind) })
}

// isOwn reports whether an object is the one that the task reconciles.
func (s *session) isOwn(resource schema.GroupResource, key protocol.Key) bool {
	if s.task == nil || s.task.Route != nil || s.task.Key != key {
		return false
	}
	c := s.task.controller
	kind, _ := c.worker.kinds.lookup(c.spec.Sources[0].Ref)
	return kind.GroupResource() == resource
}

// close ends the task's writes, and gives the part of its report that the client knows.
func (s *session) close() protocol.Report {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	return protocol.Report{NeedsFence: len(s.unsure) > 0 || s.writing > 0, Missing: s.missing, Interests: s.interests, Finalizers: s.added}
}
