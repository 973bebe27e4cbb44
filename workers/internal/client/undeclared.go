package client

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	authorizationclient "k8s.io/client-go/kubernetes/typed/authorization/v1"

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
	reviews authorizationclient.AuthorizationV1Interface

	mu     sync.Mutex
	rights map[schema.GroupResource]*rights.Rights
	// readAt says when each controller last read each kind.
	readAt map[string]map[protocol.Ref]time.Time
}

// admitUndeclared reports whether the watcher may answer a read of a kind that it is not asked for
// otherwise, and has heartbeats ask for the kind. needed are the rights that the API server would ask for.
func (r *reader) admitUndeclared(ctx context.Context, read reading, needed ...rights.Right) bool {
	task := read.who.task
	if r.watcher == nil || task == nil {
		return false // Only a task says how fresh its reads must be.
	}
	u, resource := &r.watcher.undeclared, read.kind.GroupResource()
	held := u.rightsTo(resource)
	if slices.ContainsFunc(needed, func(right rights.Right) bool { return !held.Has(ctx, right) }) {
		return false
	}
	u.note(task.task.Controller, protocol.RefOf(read.kind.GroupVersionKind()))
	// A watch that began after a deletion never recognises it, and would hold the read up in vain.
	mark, _ := task.writes.MarkFor(resource)
	return read.kind.Watch != 0 && len(mark.Gone) == 0
}

// admitUndeclaredList leaves it to the API server to say what is wrong with a selector.
func (r *reader) admitUndeclaredList(ctx context.Context, q *listQuery) bool {
	namespaces := q.filter.Namespaces
	if len(namespaces) == 0 {
		namespaces = []string{""}
	}
	needed := make([]rights.Right, len(namespaces))
	for i, namespace := range namespaces {
		needed[i] = rightToList(namespace, q.filter.Fields)
	}
	return q.unsupportedField == "" && r.admitUndeclared(ctx, q.reading, needed...)
}

func (u *undeclaredKinds) rightsTo(resource schema.GroupResource) *rights.Rights {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.rights[resource] == nil {
		u.rights[resource] = rights.New(u.reviews, resource)
	}
	return u.rights[resource]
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
