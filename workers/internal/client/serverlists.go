package client

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	serverPageSize = 500
	// maxListsOfKind bounds the lists of one kind that a worker has under way on the API server.
	maxListsOfKind = 8
)

// serverLists makes the lists that the watcher cannot answer. Each is paged, and those who ask for the
// same list while it is under way share the next, which is as fresh as one of their own would be.
type serverLists struct {
	api *apiServer

	mu     sync.Mutex
	shared map[listRequest]*sharedList
	limits map[protocol.KindID]*semaphore.Weighted
}

// listRequest is what one list asks of the API server.
type listRequest struct {
	kind                      protocol.KindID
	namespace, labels, fields string
}

// sharedList lasts as long as somebody waits for it.
type sharedList struct {
	// The mu of serverLists guards these two. started counts the lists.
	callers int
	started uint64

	// turn guards the outcome of the last list that ran its course, and that list's number.
	turn   *semaphore.Weighted
	number uint64
	result page
	err    error
}

func newServerLists(api *apiServer) *serverLists {
	return &serverLists{api: api, shared: map[listRequest]*sharedList{}, limits: map[protocol.KindID]*semaphore.Weighted{}}
}

// list gives the whole of a consistent list that started after the call. The caller must not change its items.
func (s *serverLists) list(ctx context.Context, kind protocol.Kind, namespace string, filter protocol.Filter) (page, error) {
	selected := listRequest{kind.KindID, namespace, filter.Labels, filter.Fields}
	shared, startedBefore, limit := s.join(selected)
	defer s.leave(selected, shared)
	if err := shared.turn.Acquire(ctx, 1); err != nil {
		return page{}, err
	}
	defer shared.turn.Release(1)
	if shared.number > startedBefore {
		return shared.result, shared.err
	}
	if err := limit.Acquire(ctx, 1); err != nil {
		return page{}, err
	}
	defer limit.Release(1)

	s.mu.Lock()
	shared.started++
	number := shared.started
	s.mu.Unlock()
	result, err := s.fetchPages(ctx, kind, selected)
	if ctx.Err() == nil { // The end of this caller's time is no failure of the others.
		shared.number, shared.result, shared.err = number, result, err
	}
	return result, err
}

func (s *serverLists) join(selected listRequest) (_ *sharedList, startedBefore uint64, limit *semaphore.Weighted) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.shared[selected] == nil {
		s.shared[selected] = &sharedList{turn: semaphore.NewWeighted(1)}
	}
	if s.limits[selected.kind] == nil {
		s.limits[selected.kind] = semaphore.NewWeighted(maxListsOfKind)
	}
	shared := s.shared[selected]
	shared.callers++
	return shared, shared.started, s.limits[selected.kind]
}

func (s *serverLists) leave(selected listRequest, shared *sharedList) {
	s.mu.Lock()
	defer s.mu.Unlock()
	shared.callers--
	if shared.callers == 0 {
		delete(s.shared, selected)
	}
}

func (s *serverLists) fetchPages(ctx context.Context, kind protocol.Kind, selected listRequest) (result page, _ error) {
	options := metav1.ListOptions{LabelSelector: selected.labels, FieldSelector: selected.fields, Limit: serverPageSize}
	for {
		list, err := fetch(ctx, s.api.getRequest(kind, selected.namespace, &options))
		if err != nil {
			return page{}, err
		}
		result.add(list)
		if result.next == "" {
			return result, nil
		}
		options.Continue = result.next
	}
}
