package sources

import (
	"fmt"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/retry"
)

const (
	minRequestBackoff = 20 * time.Millisecond
	maxRequestBackoff = 5 * time.Second
	// After routingTries, events whose Go code fails are skipped, so that one object cannot hold up all
	// the others. A resync presents them again later, after a wait that doubles while it fails too.
	routingTries   = 3
	minRepairDelay = time.Second
	maxRepairDelay = 5 * time.Minute
	// Missed changes wait for the watcher's history, so it is asked again sooner than anything else.
	maxHistoryBackoff = 500 * time.Millisecond
	// After killerDeaths in a row, a source's Go code is taken to be what kills its workers. Each further
	// try costs one.
	killerDeaths     = 3
	minKillerBackoff = 2 * time.Minute
	maxKillerBackoff = time.Hour
)

// trouble is what has gone wrong with a route's requests. Its zero value means nothing.
type trouble struct {
	// failures counts the requests that have failed in a row. The next is not sent before retryAt.
	failures int
	retryAt  time.Time
	message  string
	// deaths counts the routing tasks in a row during which the worker died. None is granted before sparedUntil.
	deaths      int
	sparedUntil time.Time
	// missing lists the kinds that the source's Go code tried to read. The arrival of one causes a resync.
	missing []protocol.Ref
	// repairAt is when a resync is due for events that were skipped, or zero if none is.
	// repairs counts such resyncs since the last scan that skipped nothing.
	repairAt time.Time
	repairs  int
}

func (t *trouble) backOff(message string, now time.Time) {
	t.failures++
	t.retryAt = now.Add(retry.Doubling(minRequestBackoff, maxRequestBackoff, t.failures))
	t.message = message
}

func (t *trouble) askAgain(now time.Time) {
	t.failures++
	t.retryAt = now.Add(retry.Doubling(minRequestBackoff, maxHistoryBackoff, t.failures))
}

// countDeath follows the back-off of a task whose worker died.
func (t *trouble) countDeath(now time.Time) {
	t.deaths++
	if t.deaths >= killerDeaths {
		t.sparedUntil = now.Add(retry.Doubling(minKillerBackoff, maxKillerBackoff, t.deaths-killerDeaths+1))
		t.message = fmt.Sprintf("its predicates or handler kill the worker: %d have died while running them", t.deaths)
	}
}

// mayMovePast reports whether a task need not be repeated. One that failed can be skipped if its Go code
// saw every event, and it has been tried often enough or the code is already known to fail.
func (t *trouble) mayMovePast(report *protocol.Report) bool {
	switch {
	case report.Routed == nil || report.Outcome == protocol.Returned:
		return false
	case report.Outcome == protocol.Done:
		return true
	}
	return report.Routed.Presented && (t.repairs > 0 || t.failures+1 >= routingTries)
}

// movedPast follows a task that will not be repeated.
func (t *trouble) movedPast(report *protocol.Report, now time.Time) {
	t.failures, t.deaths = 0, 0
	if report.Outcome != protocol.Done {
		t.skip(report.Error, now)
	}
	if t.repairs == 0 {
		t.message = ""
	}
}

// skip notes that a route moves past events that it failed on.
func (t *trouble) skip(message string, now time.Time) {
	t.message = message
	if t.repairAt.IsZero() {
		t.repairs++
		t.repairAt = now.Add(retry.Doubling(minRepairDelay, maxRepairDelay, t.repairs))
	}
}

func (t *trouble) scanCompleted() {
	if t.repairAt.IsZero() {
		t.repairs, t.message = 0, ""
	}
}

// TakeRepairs reports whether a resync is now due for events that were skipped.
func (s *Set) TakeRepairs(now time.Time) (resync bool) {
	for _, b := range s.builds {
		for _, r := range b.routes {
			if at := r.trouble.repairAt; !at.IsZero() && !now.Before(at) && r.scan.owed() == noScan {
				r.trouble.repairAt = time.Time{}
				resync = true
			}
		}
	}
	return resync
}
