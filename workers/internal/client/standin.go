package client

import (
	"context"
	"math"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/cache"
)

// standInLifetime is how long one list of a kind stands in for the watcher.
const standInLifetime = time.Minute

// standIns answers the Lists of tasks that can wait no longer for the watcher. It lists all that the
// worker may see of a kind, once in a standInLifetime however many tasks there are, and whatever they
// select. A task for which that list is too old goes on waiting. It is safe for concurrent use.
type standIns struct {
	lists *serverLists

	mu     sync.Mutex
	byKind map[protocol.KindID]*standIn
}

type standIn struct {
	// turn guards the other fields.
	turn *semaphore.Weighted
	// began is zero until a list has succeeded. That list has every write that fence stands for.
	began time.Time
	fence protocol.Fence
	// uid is that of the kind's CRD.
	uid     types.UID
	items   []cache.Item
	version uint64
}

// find gives a superset of the answer to a task's List, which was called at askedAt. It starts a list
// only if mayList is set.
func (s *standIns) find(ctx context.Context, q *listQuery, askedAt time.Time, mayList bool) (_ []cache.Item, version uint64, found bool, _ error) {
	in := s.of(q.kind.KindID, mayList)
	if in == nil {
		return nil, 0, false, nil
	}
	if err := in.turn.Acquire(ctx, 1); err != nil {
		return nil, 0, false, err
	}
	defer in.turn.Release(1)
	var needs protocol.Read
	q.who.addFreshness(&needs, q.kind.GroupResource())
	if in.began.IsZero() && mayList {
		if err := s.fill(ctx, q, in, needs.Fence); err != nil {
			return nil, 0, false, err
		}
	}
	hasGrant := !in.began.Before(q.who.task.task.ArrivedAt) || (in.version >= needs.Floor.Version && in.fence.Compare(needs.Fence) >= 0)
	hasWrites := !in.began.Before(askedAt) || (in.version >= needs.Mark.Version && len(needs.Mark.Gone) == 0)
	return in.items, in.version, !in.began.IsZero() && in.uid == q.kind.UID && hasGrant && hasWrites, nil
}

func (s *standIns) fill(ctx context.Context, q *listQuery, in *standIn, fence protocol.Fence) error {
	namespaces, err := serverNamespaces(q.kind, q.scoped, q.scoped.Namespaces)
	if err != nil {
		return err
	}
	began, version := time.Now(), uint64(math.MaxUint64)
	var items []cache.Item
	for _, namespace := range namespaces {
		list, err := s.lists.list(ctx, q.kind, namespace, q.scoped)
		if err != nil {
			return err
		}
		items, version = append(items, list.items...), min(version, protocol.ParseVersion(list.version))
	}
	in.began, in.fence, in.uid, in.items, in.version = began, fence, q.kind.UID, items, version
	kind := q.kind.KindID
	time.AfterFunc(standInLifetime, func() { s.expire(kind, in) })
	return nil
}

// of gives nil if the kind has no stand-in, unless add is set.
func (s *standIns) of(kind protocol.KindID, add bool) *standIn {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byKind[kind] == nil && add {
		s.byKind[kind] = &standIn{turn: semaphore.NewWeighted(1)}
	}
	return s.byKind[kind]
}

// drop is for when the watcher has answered again, so that a later outage shows nothing older than that answer.
func (s *standIns) drop(kind protocol.KindID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.byKind, kind)
}

func (s *standIns) expire(kind protocol.KindID, in *standIn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byKind[kind] == in {
		delete(s.byKind, kind)
	}
}
