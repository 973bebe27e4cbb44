package client

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/rights"
)

const (
	// undeclaredLifetime is how long the watcher is asked to follow an undeclared kind after its last read.
	undeclaredLifetime = time.Hour
	// maxUndeclared bounds the undeclared kinds of one controller, which every heartbeat names.
	maxUndeclared = 64
)

// undeclaredKinds has the kinds that tasks read although no controller names them. Heartbeats ask for
// a watch of each. It is safe for concurrent use.
type undeclaredKinds struct {
	rights *rights.Reviews

	mu sync.Mutex
	// readAt says when each controller last read each kind.
	readAt map[string]map[protocol.Ref]time.Time
}

// admitUndeclared reports whether the watcher may answer a read of a kind that it is not asked for
// otherwise, and has heartbeats ask for the kind. With no namespaces, the read concerns all.
func (r *reader) admitUndeclared(read reading, verb string, namespaces ...string) bool {
	task := read.who.task
	if r.watcher == nil || task == nil {
		return false // Only a task says how fresh its reads must be.
	}
	u, resource := &r.watcher.undeclared, read.kind.GroupResource()
	if !u.permitted(verb, resource, namespaces) {
		return false
	}
	u.note(task.task.Controller, protocol.RefOf(read.kind.GroupVersionKind()))
	// A watch that began after a deletion never recognises it, and would hold the read up in vain.
	mark, _ := task.writes.MarkFor(resource)
	return read.kind.Watch != 0 && len(mark.Gone) == 0
}

// permitted reports whether the API server is known to allow this worker the same read.
func (u *undeclaredKinds) permitted(verb string, resource schema.GroupResource, namespaces []string) bool {
	if len(namespaces) == 0 {
		return u.rights.Allow(verb, resource, "")
	}
	allowed := true
	for _, namespace := range namespaces {
		// Every namespace is asked about, so that one round of reviews settles them all.
		allowed = u.rights.Allow(verb, resource, namespace) && allowed
	}
	return allowed
}

func (u *undeclaredKinds) note(controller string, ref protocol.Ref) {
	u.mu.Lock()
	defer u.mu.Unlock()
	kinds := u.readAt[controller]
	if kinds == nil {
		kinds = map[protocol.Ref]time.Time{}
		u.readAt[controller] = kinds
	}
	if _, known := kinds[ref]; known || len(kinds) < maxUndeclared {
		kinds[ref] = time.Now()
	}
}

// UndeclaredKinds gives the kinds that each controller's tasks have read lately without declaring them.
func (c *Client) UndeclaredKinds() (byController map[string][]protocol.Ref) {
	u := &c.watcher.undeclared
	u.mu.Lock()
	defer u.mu.Unlock()
	for controller, kinds := range u.readAt {
		var refs []protocol.Ref
		for ref, at := range kinds {
			if time.Since(at) > undeclaredLifetime {
				delete(kinds, ref)
			} else {
				refs = append(refs, ref)
			}
		}
		if len(refs) == 0 {
			delete(u.readAt, controller)
			continue
		}
		if byController == nil {
			byController = map[string][]protocol.Ref{}
		}
		byController[controller] = slices.SortedFunc(slices.Values(refs), func(a, b protocol.Ref) int { return cmp.Compare(a.String(), b.String()) })
	}
	return byController
}
