package sources

import (
	"slices"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Requester sends what the routes ask for.
type Requester interface {
	// AskForPage asks the watcher for a page of keys. The answer goes to Scanned, with the returned ID.
	AskForPage(request protocol.KeysRequest) (id uint64)
	// GrantRouting gives a routing task to a worker of the build, if one can take it. The report goes
	// to Routed, with the returned token.
	GrantRouting(build *Build, task protocol.RoutingTask, trace string) (_ protocol.Token, granted bool)
}

// pending is the one request that a route may have out.
type pending struct {
	state pendingState
	page  uint64
	task  protocol.Token
	// overtaken has the keys that have had an event since the page was asked for. What the page says of
	// them may be older than that event.
	overtaken map[protocol.Key]struct{}
	// scannedLast says that the last task was for a scan. Scans and changes take turns.
	scannedLast bool
}

type pendingState uint8

const (
	awaitingNothing pendingState = iota
	awaitingPage
	awaitingScanTask
	awaitingChangesTask
)

func (p *pending) noteEvent(key protocol.Key) {
	if p.state == awaitingPage {
		p.overtaken[key] = struct{}{}
	}
}

// answered gives the request that was out, and makes room for the next.
func (p *pending) answered() pending {
	was := *p
	*p = pending{scannedLast: was.state == awaitingScanTask}
	return was
}

// Advance sends the next request of every route that has one to make.
func (s *Set) Advance(requester Requester, now time.Time) {
	for _, b := range s.builds {
		for _, r := range b.routes {
			if r.link.state() == detached || r.pending.state != awaitingNothing || now.Before(r.trouble.retryAt) {
				continue
			}
			mayScan := r.scan.state != scanIdle && b.gate != settling
			switch {
			case mayScan && !r.RoutedByWorker:
				r.scan.askPage(&s.feeds.lastScan)
				id := requester.AskForPage(protocol.KeysRequest{Watch: r.link.feed.watch, After: r.scan.after})
				r.pending = pending{state: awaitingPage, page: id, overtaken: map[protocol.Key]struct{}{}}
			case mayScan && (!r.behind() || !r.pending.scannedLast):
				s.grantRouting(b, r, awaitingScanTask, requester)
			case r.behind():
				s.grantRouting(b, r, awaitingChangesTask, requester)
			}
		}
	}
}

func (s *Set) grantRouting(b *Build, r *route, state pendingState, requester Requester) {
	token, granted := requester.GrantRouting(b, protocol.RoutingTask{
		Digest: b.Digest, Source: r.index, Kind: r.link.kind, Watch: r.link.feed.watch,
		Scan: state == awaitingScanTask, AfterKey: r.scan.after, AfterSequence: r.link.routedThrough, Finalizers: b.rules.Finalizers,
	}, r.scan.trace)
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

// Scanned takes a page of keys. One that could not be had is passed as refused.
func (s *Set) Scanned(id uint64, page protocol.KeysPage, keys Keys, now time.Time) {
	b, r := s.awaiting(func(p *pending) bool { return p.state == awaitingPage && p.page == id })
	if r == nil {
		return
	}
	request := r.pending.answered()
	if page.Refused {
		r.scan.pageFailed()
		r.trouble.backOff("", now)
		return
	}
	r.trouble.failures = 0
	for i := range page.Objects {
		object := &page.Objects[i]
		if _, stale := request.overtaken[object.Key]; !stale {
			s.present(b, r, changeTo(object), protocol.Wake{Resync: true, Version: object.Version(), Trace: r.scan.trace}, keys, now)
		}
	}
	completed := r.scan.pageDone(page.Next)
	if completed && r.Role == protocol.For {
		s.sweep(b, r.scan.number)
		keys.ReconsiderAll()
	}
}

// Routed takes the report of a routing task. The keys that it found count even if it failed.
func (s *Set) Routed(report *protocol.Report, keys Keys, now time.Time) (resync bool) {
	if report.Routed != nil {
		for _, wake := range report.Routed.Wakes {
			s.wake(wake, keys, now)
		}
	}
	_, r := s.awaiting(func(p *pending) bool { return p.state != awaitingPage && p.task == report.Token })
	if r == nil {
		return false // Joining its next feed causes a resync, which covers whatever this task did not.
	}
	wasScan := r.pending.answered().state == awaitingScanTask
	for _, ref := range report.Missing {
		if !slices.Contains(r.trouble.missing, ref) {
			r.trouble.missing = append(r.trouble.missing, ref)
		}
	}
	if report.Outcome != protocol.Returned && r.trouble.mayMovePast(report) {
		resync = r.movePast(report, wasScan, now)
	} else {
		r.tryAgain(report, wasScan, now)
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
}

// movePast takes a route past the events or the page of a task.
func (r *route) movePast(report *protocol.Report, wasScan bool, now time.Time) (resync bool) {
	result := report.Routed
	r.trouble.failures = 0
	if report.Outcome != protocol.Done {
		r.trouble.skip(report.Error, now)
	}
	switch {
	case wasScan:
		if r.scan.pageDone(result.NextKey) {
			r.trouble.scanCompleted()
		}
	case result.Resync:
		// The watcher no longer has the events that come next, so a resync stands in for all of them.
		r.link.routedThrough = max(r.link.routedThrough, result.Through, r.link.feed.sequence)
		resync = true
	default:
		r.link.routedThrough = max(r.link.routedThrough, result.Through)
	}
	if r.trouble.repairs == 0 {
		r.trouble.message = ""
	}
	return resync
}
