package writes

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/protocol"
)

// maxGone bounds the UIDs in one mark, which every read carries. Further deletions need a fence.
const maxGone = 2000

// ErrTaskEnded refuses a write that comes after its task's report, since nothing would flush it.
var ErrTaskEnded = errors.New("the reconcile that this context belongs to has ended")

// Log is one task's writes. Its zero value is ready for concurrent use.
type Log struct {
	mu     sync.Mutex
	closed bool
	// inFlight has the resource of each write that has started, and whose effect is not known yet.
	inFlight []schema.GroupResource
	effects
}

// Start counts a write that is about to be sent, and fails once the log is closed.
func (l *Log) Start(resource schema.GroupResource) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return ErrTaskEnded
	}
	l.inFlight = append(l.inFlight, resource)
	return nil
}

// End takes the effect of a write that was started.
func (l *Log) End(resource schema.GroupResource, effect Effect) {
	l.mu.Lock()
	defer l.mu.Unlock()
	i := slices.Index(l.inFlight, resource)
	l.inFlight = slices.Delete(l.inFlight, i, i+1)
	l.add(resource, effect)
}

// MarkFor gives what the watcher must have seen before it answers a read of a resource. ok is false
// after a write that needs a fence. Only the key's next task gets one, so the API server must answer.
func (l *Log) MarkFor(resource schema.GroupResource) (_ protocol.Mark, ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	_, unmarked := l.unmarkedAt[resource]
	return l.marks[resource], !unmarked
}

// Marks gives one mark for each resource that was written.
func (l *Log) Marks() []protocol.Mark {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Values(l.marks))
}

// Close refuses further writes. It gives the resources of those that left no mark, or have yet to be answered.
func (l *Log) Close() (unmarked []schema.GroupResource) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	for _, resource := range l.inFlight {
		l.addUnmarked(resource)
	}
	for resource := range l.unmarkedAt {
		unmarked = append(unmarked, resource)
	}
	return unmarked
}

// effects adds up writes by resource. Its maps are made on demand, since most tasks write nothing.
type effects struct {
	marks map[schema.GroupResource]protocol.Mark
	// unmarkedAt has the time of each resource's last write that needs a fence.
	unmarkedAt map[schema.GroupResource]time.Time
}

func (e *effects) add(resource schema.GroupResource, effect Effect) {
	if effect == (Effect{}) {
		return
	}
	mark := e.marks[resource]
	if effect.NeedsFence || (effect.Gone != "" && len(mark.Gone) == maxGone) {
		e.addUnmarked(resource)
		return
	}
	mark.Group, mark.Resource = resource.Group, resource.Resource
	mark.Version = max(mark.Version, effect.Version)
	if effect.Gone != "" {
		mark.Gone = append(mark.Gone, effect.Gone)
	}
	if e.marks == nil {
		e.marks = map[schema.GroupResource]protocol.Mark{}
	}
	e.marks[resource] = mark
}

func (e *effects) addUnmarked(resource schema.GroupResource) {
	if e.unmarkedAt == nil {
		e.unmarkedAt = map[schema.GroupResource]time.Time{}
	}
	e.unmarkedAt[resource] = time.Now()
}

// Merge adds more marks to a list that has one for each resource. It does not change more.
func Merge(into, more []protocol.Mark) []protocol.Mark {
	for _, mark := range more {
		i := slices.IndexFunc(into, func(m protocol.Mark) bool { return m.Group == mark.Group && m.Resource == mark.Resource })
		if i < 0 {
			i = len(into)
			into = append(into, protocol.Mark{Group: mark.Group, Resource: mark.Resource})
		}
		into[i].Version = max(into[i].Version, mark.Version)
		into[i].Gone = append(into[i].Gone, mark.Gone...)
	}
	return into
}
