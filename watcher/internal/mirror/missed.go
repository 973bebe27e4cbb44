package mirror

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"sync"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/notify"
	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/retry"
)

// search looks for the objects that the kind had at a version which the store's lists jumped over, and
// that the store never saw. Another watcher has published them, so their deletions are still owed.
type search struct {
	version uint64
	done    chan struct{}
}

// searches holds those that have not ended, in order.
type searches struct {
	added notify.Signal

	mu      sync.Mutex
	waiting []search
}

// add asks for a search, and gives a channel that is closed when it has ended.
func (s *searches) add(version uint64) <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := slices.IndexFunc(s.waiting, func(other search) bool { return other.version == version }); i >= 0 {
		return s.waiting[i].done
	}
	added := search{version, make(chan struct{})}
	s.waiting = append(s.waiting, added)
	s.added.Send()
	return added.done
}

func (s *searches) first() (version uint64, found bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.waiting) == 0 {
		return 0, false
	}
	return s.waiting[0].version, true
}

func (s *searches) endFirst() {
	s.mu.Lock()
	defer s.mu.Unlock()
	close(s.waiting[0].done)
	s.waiting = s.waiting[1:]
}

// runSearches runs one at a time, until ctx ends.
func (m *Mirror) runSearches(ctx context.Context) {
	for m.searches.added.Await(ctx) {
		for version, found := m.searches.first(); found; version, found = m.searches.first() {
			m.announceMissed(ctx, version)
			m.searches.endFirst()
		}
	}
}

// announceMissed lists the kind at a version, with the bodies that handlers of a deletion expect. It
// gives up only if the API server cannot, or will not, show that version.
func (m *Mirror) announceMissed(ctx context.Context, version uint64) {
	source, schedule := m.source.Another(), retry.Schedule(firstRetry, longestRetry)
	// The store copies the few documents that it keeps.
	request := PageRequest{At: version, Intern: func(doc document.Document) document.Document { return doc }}
	for {
		page, err := source.List(ctx, request)
		if err != nil {
			if !mayPass(err) || !retry.Sleep(ctx, max(schedule.NextBackOff(), suggestedDelay(err))) {
				return
			}
			continue
		}
		if protocol.ParseVersion(page.ResourceVersion) != version {
			return
		}
		for _, doc := range page.Objects {
			m.store.AnnounceIfMissed(version, doc)
		}
		if page.Next == "" {
			return
		}
		request.At, request.Continue = 0, page.Next
		schedule.Reset()
	}
}

// mayPass reports whether a list at a past version could succeed if it were tried again.
func mayPass(err error) bool {
	return isBusy(err) || (statusCode(err) == 0 && !errors.Is(err, ErrTooLarge))
}

// isBusy reports whether the API server has put a list at a past version off.
func isBusy(err error) bool {
	code := statusCode(err)
	return (code == http.StatusTooManyRequests || code >= http.StatusInternalServerError) && !rejectsVersion(err)
}
