package sources

import (
	"maps"
	"slices"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Requester sends what the routes ask for.
type Requester interface {
	// AskForPage asks the watcher for a page of keys. The answer goes to Scanned, with the returned ID.
	AskForPage(request protocol.KeysRequest) (id uint64)
	// AskForHistory asks the watcher for changes. The answer goes to Replayed, with the returned ID.
	AskForHistory(request protocol.HistoryRequest) (id uint64)
	// GrantRouting gives a routing task to a worker of the build, if one can take it. The report goes
	// to Routed, with the returned token. A worker that has one of the tasks in beside does not get it,
	// since a source's Go code need not be safe for concurrent use.
	GrantRouting(build *Build, task protocol.RoutingTask, trace string, beside []protocol.Token) (_ protocol.Token, granted bool)
	// Routers counts the build's workers that can take a routing task.
	Routers(build *Build) int
}

// pending is the one request that a route may have out.
type pending struct {
	state pendingState
	page  uint64
	task  protocol.Token
	// stretch stands in for task while the changes are divided between replicas.
	stretch *stretch
	// overtaken has the keys that have had an event since the page was asked for. What the page says of
	// them may be older than that event.
	overtaken map[protocol.Key]struct{}
	// scannedLast says that the last request was for a scan. Scans and other requests take turns.
	scannedLast bool
}

type pendingState uint8

const (
	awaitingNothing pendingState = iota
	awaitingPage
	awaitingLookup
	awaitingHistory
	awaitingScanTask
	awaitingChangesTask
	awaitingShares
)

func (p *pending) noteEvent(key protocol.Key) {
	if p.overtaken != nil {
		p.overtaken[key] = struct{}{}
	}
}

// answered gives the request that was out, and makes room for the next.
func (p *pending) answered() pending {
	was := *p
	*p = pending{scannedLast: was.state == awaitingScanTask || was.state == awaitingPage}
	return was
}

// Advance sends the next request of every route and followed kind that has one to make.
func (s *Set) Advance(requester Requester, now time.Time) {
	for _, b := range s.builds {
		for _, r := range b.routes {
			switch {
			case r.link.state() == detached || s.feeds.isFormer(r.link.feed):
			case now.Before(r.trouble.retryAt) || now.Before(r.trouble.sparedUntil):
			case r.pending.state == awaitingNothing:
				s.advance(b, r, requester, now)
			case r.pending.state == awaitingShares:
				r.grantShares(b, requester)
			}
		}
	}
	for _, kind := range s.follows.kinds {
		if kind.behind() && kind.asked == 0 && !kind.awaitsInterests && !now.Before(kind.trouble.retryAt) {
			kind.asked = requester.AskForHistory(kind.askHistory(now))
		}
	}
}

// advance replays a route's missed changes before it reads any object.
func (s *Set) advance(b *Build, r *route, requester Requester, now time.Time) {
	mayRead := r.link.state() == following && !r.link.resuming
	mayScan := mayRead && r.scan.owed() != noScan && b.gate != settling && !s.feeds.scansHeld
	changesFirst := r.behind() && (!mayScan || r.pending.scannedLast)
	switch {
	case changesFirst && r.RoutedByWorker:
		s.routeChanges(b, r, requester)
	case changesFirst:
		r.pending = pending{state: awaitingHistory, page: requester.AskForHistory(r.link.askHistory(now))}
	case mayRead && len(r.lookups) > 0 && (!mayScan || r.pending.scannedLast):
		r.askForPage(awaitingLookup, protocol.KeysRequest{Keys: slices.SortedFunc(maps.Keys(r.lookups), protocol.Key.Compare)}, requester)
		r.lookups = nil
	case mayScan && r.RoutedByWorker:
		s.grantRouting(b, r, awaitingScanTask, requester)
	case mayScan:
		r.scan.askPage(&s.feeds.lastScan)
		r.askForPage(awaitingPage, protocol.KeysRequest{After: r.scan.after}, requester)
	}
}

func (r *route) askForPage(state pendingState, request protocol.KeysRequest, requester Requester) {
	request.Watch = r.link.feed.watch
	r.pending = pending{state: state, page: requester.AskForPage(request), overtaken: map[protocol.Key]struct{}{}}
}

func (s *Set) routeChanges(b *Build, r *route, requester Requester) {
	divided := r.divide(b, requester)
	if divided == nil {
		s.grantRouting(b, r, awaitingChangesTask, requester)
		return
	}
	r.pending = pending{state: awaitingShares, stretch: divided}
	r.grantShares(b, requester)
}

// task gives the routing task for all the changes that come next.
func (r *route) task(b *Build) protocol.RoutingTask {
	return protocol.RoutingTask{
		Digest: b.Digest, Source: r.index, Kind: r.link.kind, Watch: r.link.feed.watch, Finalizers: b.rules.Finalizers,
		AfterKey: r.scan.after, AfterSequence: r.link.sequence, AfterVersion: r.link.earlier.version, AfterChecksum: r.link.earlier.checksum,
	}
}

func (s *Set) grantRouting(b *Build, r *route, state pendingState, requester Requester) {
	task := r.task(b)
	task.Scan = state == awaitingScanTask
	token, granted := requester.GrantRouting(b, task, r.scan.trace, nil)
	if !granted {
		return
	}
	r.pending = pending{state: state, task: token}
	if state == awaitingScanTask {
		r.scan.askPage(&s.feeds.lastScan)
	}
}

// awaiting finds the route whose request matches. It gives nil if that route has since left its feed.
func (s *Set) awaiting(matches func(*pending) bool) (*Build, *route) {
	for _, b := range s.builds {
		for _, r := range b.routes {
			if r.pending.state != awaitingNothing && matches(&r.pending) {
				return b, r
			}
		}
	}
	return nil, nil
}

// Scanned takes a page of keys. One that could not be had is passed as refused. It gives the
// page's kind, unless it did not use the page.
func (s *Set) Scanned(id uint64, page protocol.KeysPage, keys Keys, now time.Time) (kind protocol.KindID, used bool) {
	b, r := s.awaiting(func(p *pending) bool { return p.overtaken != nil && p.page == id })
	if r == nil {
		return kind, false
	}
	request := r.pending.answered()
	if page.Refused {
		if request.state == awaitingPage {
			r.scan.pageFailed()
		}
		r.trouble.askAgain(now)
		return kind, false
	}
	r.trouble.failures = 0
	purpose := r.scan.underWay
	for i := range page.Objects {
		object := &page.Objects[i]
		switch _, stale := request.overtaken[object.Key]; {
		case stale:
		case request.state == awaitingPage && purpose == resyncScan:
			s.present(b, r, changeTo(object), protocol.Wake{Resync: true, Trace: r.scan.trace}, keys, now)
		default:
			s.presentQuietly(b, object, keys, now)
		}
	}
	completed := request.state == awaitingPage && r.scan.pageDone(page.Next)
	if completed && r.Role == protocol.For {
		r.lookups = nil
		s.sweep(b, r.scan.number, purpose, keys, now)
		keys.ReconsiderAll()
	}
	return r.link.kind.KindID, true
}

// Routed takes the report of a routing task. The keys that it found count even if it failed.
func (s *Set) Routed(report *protocol.Report, keys Keys, now time.Time) (resync bool) {
	if report.Routed != nil {
		for _, wake := range report.Routed.Wakes {
			s.wake(wake, keys, now)
		}
	}
	_, r := s.awaiting(func(p *pending) bool { return p.task == report.Token || p.stretch.withTask(report.Token) != nil })
	if r == nil {
		return false // The route has changed feeds, and takes the same changes or page from the new one.
	}
	r.yields = r.yields || (report.Routed != nil && len(report.Routed.Wakes) > 0)
	for _, ref := range report.Missing {
		if !slices.Contains(r.trouble.missing, ref) {
			r.trouble.missing = append(r.trouble.missing, ref)
		}
	}
	if sh := r.pending.stretch.withTask(report.Token); sh != nil {
		resync = r.shareRouted(sh, report, now)
	} else {
		resync = r.taskRouted(report, now)
	}
	// A route that lingered for the sake of this task may now be free to move.
	moved := s.connect(r, r.link.next)
	return resync || moved
}

func (r *route) tryAgain(report *protocol.Report, wasScan bool, now time.Time) {
	if wasScan {
		r.scan.pageFailed()
	}
	if report.Outcome != protocol.Returned {
		r.trouble.backOff(report.Error, now)
	}
	if report.Outcome == protocol.Died {
		r.trouble.countDeath(now)
	}
}

// taskRouted takes a route past the events or the page of its one task, unless that must be repeated.
func (r *route) taskRouted(report *protocol.Report, now time.Time) (resync bool) {
	wasScan := r.pending.answered().state == awaitingScanTask
	if !r.trouble.mayMovePast(report) {
		r.tryAgain(report, wasScan, now)
		return false
	}
	r.trouble.movedPast(report, now)
	if !wasScan {
		return r.passChanges(report.Routed)
	}
	completed := r.scan.pageDone(report.Routed.NextKey)
	if completed {
		r.trouble.scanCompleted()
	}
	return false
}

func (r *route) passChanges(result *protocol.Routed) (resync bool) {
	r.link.pass(result.Through, position{result.Version, result.Checksum}, result.Expired)
	return r.makeUpFor(result.Expired, result.DeletionsMissed)
}
