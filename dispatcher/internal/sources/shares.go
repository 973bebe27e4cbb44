package sources

import (
	"slices"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	// With fewer than minShare changes, a routing task costs more than the changes do.
	minShare = 4
	// maxShare leaves room for an uneven division, so that most shares fit one answer of the watcher.
	maxShare = 192
)

// stretch is a run of changes that several replicas route at once, each its own share of the objects.
//
// The route's cursor stays at the start until every share has reached the end. So a checkpoint never
// passes a change that has not been routed, and the next stretch may be divided in another way
// without reordering any object's changes.
type stretch struct {
	// shares has those that have not reached the end.
	shares []*share
	// result is what the shares have come to so far, as if they were one task.
	result protocol.Routed
}

type share struct {
	protocol.Share
	// after is the sequence up to which the share has been routed.
	after uint64
	// task is zero unless a worker has the share. failures is the route's count when that was granted.
	task     protocol.Token
	failures int
}

// divide gives nil unless the route is far enough behind to keep several replicas busy. A route that
// fails is not divided, since its Go code may kill each worker that runs it. Nor is one that has yet to
// pass its position in a new watch, since the sequences then do not tell how much there is to do.
func (r *route) divide(b *Build, requester Requester) *stretch {
	link := &r.link
	if link.earlier.version > 0 || r.trouble.failures > 0 {
		return nil
	}
	backlog := link.feed.sequence - link.sequence
	count := min(backlog/minShare, uint64(requester.Routers(b))) //nolint:gosec // A count is not negative.
	if count < 2 {
		return nil
	}
	until := link.sequence + min(backlog, count*maxShare)
	divided := &stretch{result: protocol.Routed{Through: until}}
	for index := range uint32(count) { //nolint:gosec // It is at most the number of replicas.
		divided.shares = append(divided.shares, &share{
			Share: protocol.Share{Index: index, Of: uint32(count), Until: until}, after: link.sequence, //nolint:gosec // As above.
		})
	}
	return divided
}

// withTask gives the share that a routing task is for, or nil. It accepts a nil stretch.
func (s *stretch) withTask(token protocol.Token) *share {
	if s == nil {
		return nil
	}
	if i := slices.IndexFunc(s.shares, func(sh *share) bool { return sh.task == token }); i >= 0 {
		return s.shares[i]
	}
	return nil
}

// grantShares finds a replica for each share that has none. After a failure they go out one at a time.
func (r *route) grantShares(b *Build, requester Requester) {
	var out []protocol.Token
	for _, sh := range r.pending.stretch.shares {
		if sh.task != (protocol.Token{}) {
			out = append(out, sh.task)
		}
	}
	for _, sh := range r.pending.stretch.shares {
		if sh.task != (protocol.Token{}) || (r.trouble.failures > 0 && len(out) > 0) {
			continue
		}
		task := r.task(b)
		task.Share, task.AfterSequence = sh.Share, sh.after
		token, granted := requester.GrantRouting(b, task, r.scan.trace, out)
		if !granted {
			return
		}
		sh.task, sh.failures = token, r.trouble.failures
		out = append(out, token)
	}
}

// shareRouted takes the report of a share's task, and moves the route past the stretch if that was the last.
func (r *route) shareRouted(sh *share, report *protocol.Report, now time.Time) (resync bool) {
	divided := r.pending.stretch
	sh.task = protocol.Token{}
	if !r.trouble.mayMovePast(report) {
		// Shares that fail together count as one failure, or the loss of a node would look like a source that kills workers.
		if r.trouble.failures <= sh.failures {
			r.tryAgain(report, false, now)
		}
		return false
	}
	r.trouble.movedPast(report, now)
	sh.after = report.Routed.Through
	divided.add(report.Routed)
	if report.Routed.Expired || sh.EndsBy(sh.after) {
		divided.shares = slices.DeleteFunc(divided.shares, func(other *share) bool { return other == sh })
	}
	if len(divided.shares) > 0 {
		return false
	}
	r.pending.answered()
	return r.passChanges(&divided.result)
}

// add takes one task's result. Once the history has expired, only that answer's position holds, since
// etcd may have been restored to a lower one.
func (s *stretch) add(routed *protocol.Routed) {
	s.result.DeletionsMissed = s.result.DeletionsMissed || routed.DeletionsMissed
	switch {
	case routed.Expired:
		s.result.Expired, s.result.Through, s.result.Version, s.result.Checksum = true, routed.Through, routed.Version, routed.Checksum
	case !s.result.Expired && routed.Version > s.result.Version:
		s.result.Version, s.result.Checksum = routed.Version, routed.Checksum
	}
}
