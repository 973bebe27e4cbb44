package mirror

import (
	"context"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/retry"
	"github.com/crdbus/crdbus/watcher/internal/store"
)

// pagedTries is how many lists in a row may outlive their continue token. The next one asks for the
// whole kind at once, as client-go's does, since it might otherwise never end.
const pagedTries = 2

// pagedList is a list that is under way. It outlives a failed attempt, so that the next one asks
// for the same page.
type pagedList struct {
	next PageRequest
	// fence and schema are as they were before the first page was requested.
	fence  protocol.Fence
	schema uint64
	// past says that the list shows the kind at the mirror's since, and not as it is now.
	past  bool
	bytes int64
}

// list gives the store the pages that it lacks of a list.
func (m *Mirror) list(ctx context.Context) error {
	if m.paging == nil || m.paging.next.Continue == "" {
		m.beginList()
	}
	list := m.paging
	for {
		page, err := m.source.List(ctx, list.next)
		if err != nil {
			return m.pageFailed(err)
		}
		if list.next.Continue != "" && !m.failingSince.IsZero() {
			m.backOff.Reset()
		}
		m.failingSince = time.Time{}
		if err := m.takePage(list, page); err != nil {
			return err
		}
		if page.Next == "" {
			m.finishList(list, page.ResourceVersion)
			return nil
		}
		list.next.Continue = page.Next
		list.next.At = 0
	}
}

func (m *Mirror) beginList() {
	m.store.BeginList()
	m.paging = &pagedList{
		next:  PageRequest{Unpaged: m.expiredLists >= pagedTries, Intern: m.store.Intern},
		fence: m.fence.Get(), schema: m.schema.settled(),
	}
	if m.canRewind {
		m.paging.next.At = m.since
	} else {
		m.requests.takeList() // This list serves whoever has asked for one.
	}
}

func (m *Mirror) takePage(list *pagedList, page Page) error {
	for _, doc := range page.Objects {
		list.bytes += int64(len(doc))
	}
	if list.bytes > m.maxBytes {
		return ErrTooLarge
	}
	version := protocol.ParseVersion(page.ResourceVersion)
	if list.next.At != 0 && version == list.next.At { // An aggregated API may ignore At.
		list.past = true
		list.fence = protocol.Fence{}
	}
	m.store.Replace(store.List{
		Objects: page.Objects, Continued: list.next.Continue != "", More: page.Next != "",
		Version: version, Unordered: version == 0 && page.ResourceVersion != "0",
		Since: m.since, Fence: list.fence, Schema: list.schema,
	})
	return nil
}

func (m *Mirror) finishList(list *pagedList, resourceVersion string) {
	m.paging = nil
	m.expiredLists = 0
	m.since = 0
	m.canRewind = false
	m.place = listedAt(resourceVersion)
	// Only a watch that follows this list lets the store serve.
	m.readiness.update(func(r *readiness) {
		r.watched = false
		r.behind = list.past
	})
	if list.past {
		m.rewound.Send()
	}
}

// pageFailed decides what becomes of the list, and returns err.
func (m *Mirror) pageFailed(err error) error {
	switch next := m.paging.next; {
	case next.Continue != "" && isExpired(err):
		m.paging = nil
		m.expiredLists++
	case next.At != 0 && (rejectsVersion(err) || m.failedFor() > outagePatience):
		m.canRewind = false
		return errListNow
	}
	return err
}

// rejectsVersion reports whether the API server cannot list at a version: it has compacted it, has not
// reached it since a restore, or does not know such lists.
func rejectsVersion(err error) bool {
	return isExpired(err) || apierrors.HasStatusCause(err, metav1.CauseTypeResourceVersionTooLarge) ||
		apierrors.IsBadRequest(err) || apierrors.IsInvalid(err)
}

// reachPresent lets a store that was listed in the past serve, once its watch has replayed the rest.
func (m *Mirror) reachPresent(ctx context.Context) {
	if !m.rewound.Await(ctx) {
		return
	}
	schedule := retry.Schedule(firstRetry, longestRetry)
	for m.readiness.isBehind() {
		fence := m.fence.Get()
		if m.catchUp(ctx) {
			m.store.PassFence(fence)
			m.readiness.update(func(r *readiness) { r.behind = false })
		} else if !retry.Sleep(ctx, schedule.NextBackOff()) {
			return
		}
	}
}
