package client

import (
	"cmp"
	"slices"
	"sync"
	"time"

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

// admit notes a task's read of an undeclared kind, and reports whether the watcher may answer it.
func (u *undeclaredKinds) admit(controller string, kind protocol.Kind, read *protocol.Read) bool {
	if !u.permitted(kind, read) {
		return false
	}
	u.note(controller, protocol.RefOf(kind.GroupVersionKind()))
	// A watch that began after a deletion never recognises it, and would hold the read up in vain.
	return kind.Watch != 0 && len(read.Mark.Gone) == 0
}

// permitted reports whether the API server is known to allow this worker the same read.
func (u *undeclaredKinds) permitted(kind protocol.Kind, read *protocol.Read) bool {
	resource := kind.GroupResource()
	if read.IsGet() {
		return !slices.ContainsFunc(read.Keys, func(key protocol.Key) bool { return !u.rights.Allow("get", resource, key.Namespace) })
	}
	if len(read.Namespaces) == 0 {
		return u.rights.Allow("list", resource, "")
	}
	allowed := true
	for _, namespace := range read.Namespaces {
		// Every namespace is asked about, so that one round of reviews settles them all.
		allowed = u.rights.Allow("list", resource, namespace) && allowed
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
