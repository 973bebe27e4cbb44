package leases

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// overdueAfter is the silence after which a worker gets no more grants, and is probed. It is one and a
// half times the longest time between heartbeats.
const overdueAfter = 750 * time.Millisecond

// Worker is one worker process, as its heartbeats describe it.
type Worker struct {
	ID string
	// Heartbeat is the sequence of its last heartbeat.
	Heartbeat uint64
	// Declaration is the number of the last declaration that was taken from it, or zero before the first.
	Declaration uint64
	// These are as in its last heartbeat. Reports renew Prefetch too.
	Serving, Draining bool
	Offers            map[string]protocol.KindID
	Prefetch          map[string]int
	Problems          map[string][]protocol.Problem

	heardAt time.Time
	// following says that it has accepted this term's epoch.
	following bool
	// unreachable says that there is reason to think that messages do not reach it.
	unreachable bool
	// probe names the probes of its present silence, and disconnectedAt is when one last found no
	// subscriber. Both are zero until then. An excused worker is not probed.
	probe          protocol.Token
	disconnectedAt time.Time
	excused        bool

	leases map[protocol.Token]*Lease
	// keyCounts counts, by controller, its leases on keys that take up its room.
	keyCounts map[string]int

	enrolment
}

// Worker gives the worker with an ID, or nil.
func (t *Table) Worker(id string) *Worker { return t.workers[id] }

// Meet gives the worker with an ID, and adds it if it is new.
func (t *Table) Meet(id string, now time.Time) *Worker {
	w := t.workers[id]
	if w == nil {
		w = &Worker{ID: id, heardAt: now, unreachable: true, leases: map[protocol.Token]*Lease{}, keyCounts: map[string]int{}}
		t.workers[id] = w
	}
	return w
}

// Workers lists the workers in order of ID.
func (t *Table) Workers() []*Worker {
	return slices.SortedFunc(maps.Values(t.workers), func(a, b *Worker) int { return strings.Compare(a.ID, b.ID) })
}

// Remove forgets a worker whose leases have all ended.
func (t *Table) Remove(w *Worker) {
	delete(t.workers, w.ID)
	t.rosterChanged = true
}

// Hear takes a worker's heartbeat, and reports false if a later one has overtaken it.
func (t *Table) Hear(w *Worker, heartbeat *protocol.Heartbeat, now time.Time) bool {
	if heartbeat.Sequence <= w.Heartbeat {
		return false
	}
	w.Heartbeat, w.heardAt, w.following = heartbeat.Sequence, now, heartbeat.Epoch == t.last.Epoch
	w.unreachable, w.excused, w.probe, w.disconnectedAt = false, false, protocol.Token{}, time.Time{}
	w.Serving, w.Draining, w.Offers, w.Prefetch = heartbeat.Serving, heartbeat.Draining, heartbeat.Offers, heartbeat.Prefetch
	w.Problems = heartbeat.Problems
	return true
}

// Renew takes what the worker's last heartbeat says of one of its leases.
func (w *Worker) Renew(l *Lease, listed protocol.HeldLease) {
	w.count(l, -1)
	l.heardAt, l.heartbeat = w.heardAt, w.Heartbeat
	l.Age, l.Cancelled, l.Hung = listed.Age, listed.Cancelled, listed.Hung
	w.count(l, 1)
}

// count leaves out a cancelled lease, because the worker lowers its prefetch for that task already.
func (w *Worker) count(l *Lease, change int) {
	if l.Routing() || l.Cancelled {
		return
	}
	w.keyCounts[l.Controller] += change
	if w.keyCounts[l.Controller] == 0 {
		delete(w.keyCounts, l.Controller)
	}
}

// Probe reports whether to find out if a worker is still connected, and names the message that does so.
func (t *Table) Probe(w *Worker, now time.Time) (message protocol.Token, due bool) {
	if w.excused || (!w.unreachable && w.Silence(now) < overdueAfter) {
		return message, false
	}
	if w.probe == (protocol.Token{}) {
		w.probe = t.nextToken()
	}
	return w.probe, true
}

// Following reports whether the worker has accepted this term's epoch, and so ignores earlier leaders.
func (w *Worker) Following() bool { return w.following }

// Silence is how long the worker has not been heard, without the times when the dispatcher could not listen.
func (w *Worker) Silence(now time.Time) time.Duration { return now.Sub(w.heardAt) }

// Disconnected reports whether the worker's connection has been found closed since its last heartbeat.
func (w *Worker) Disconnected() bool { return !w.disconnectedAt.IsZero() }

// Alive reports whether the worker would still keep a young lease of this length. A paused one would.
func (w *Worker) Alive(length time.Duration, now time.Time) bool {
	return w.keeps(w.heardAt, length, 0, now)
}

// keeps reports whether a lease that was last heard of at heardAt is still the worker's. A closed
// connection counts only if it was found closed when the time was up, since the worker may have come back.
func (w *Worker) keeps(heardAt time.Time, length, age time.Duration, now time.Time) bool {
	return now.Sub(heardAt) < protocol.KeptIfSilent(length) &&
		(!w.Disconnected() || w.disconnectedAt.Sub(heardAt) < protocol.KeptIfDisconnected(length, age))
}

// Responsive reports whether the worker should be given a lease of this length. A lease is timed from
// the worker's last heartbeat, so at least half of it must be left.
func (w *Worker) Responsive(length time.Duration, now time.Time) bool {
	return w.following && !w.Draining && !w.unreachable && w.Silence(now) < min(length/2, overdueAfter)
}

// Gone reports whether the worker holds nothing, and is dead as far as any of its controllers can tell.
func (w *Worker) Gone(now time.Time) bool { return w.Idle() && !w.Alive(w.entry.Lease, now) }

// Idle reports whether the worker holds no lease.
func (w *Worker) Idle() bool { return len(w.leases) == 0 }

// Load is how many of a controller's keys the worker holds.
func (w *Worker) Load(controller string) int { return w.keyCounts[controller] }

// HasRoom reports whether the worker takes a controller's keys, and could hold one more.
func (w *Worker) HasRoom(controller string, concurrency int) bool {
	_, offered := w.Offers[controller]
	return offered && w.keyCounts[controller] < concurrency+w.Prefetch[controller] && w.Enrolled(controller)
}

// Lease gives the worker's lease with a token, or nil.
func (w *Worker) Lease(token protocol.Token) *Lease { return w.leases[token] }

// Leases lists the worker's leases, oldest first, as do Unlisted and Expired.
func (w *Worker) Leases() []*Lease { return w.leasesWhere(func(*Lease) bool { return true }) }

// Unlisted gives the worker's leases that a heartbeat does not list.
func (w *Worker) Unlisted(listed []protocol.HeldLease) []*Lease {
	tokens := make(map[protocol.Token]bool, len(listed))
	for _, l := range listed {
		tokens[l.Token] = true
	}
	return w.leasesWhere(func(l *Lease) bool { return !tokens[l.Token] })
}

// Expired gives the worker's leases that have run out. A routing task gets no patience: it holds up every
// change of its source, and doing it twice is harmless.
func (w *Worker) Expired(now time.Time) []*Lease {
	return w.leasesWhere(func(l *Lease) bool {
		neverArrived := !w.FellSilentWith(l) && w.heardAt.Sub(l.heardAt) >= l.Length
		return neverArrived || !w.keeps(l.heardAt, l.Length, l.Age, now) || (l.Routing() && now.Sub(l.heardAt) >= l.Length)
	})
}

// FellSilentWith reports whether the worker had a lease when it was last heard, or was given it afterwards.
// Otherwise its later heartbeats left the lease out, so the grant was lost on its way. The first of them
// shows nothing however late it comes, since it may have crossed the grant. Nor do those right behind it.
func (w *Worker) FellSilentWith(l *Lease) bool {
	return w.Heartbeat <= l.heartbeat+1 || w.heardAt.Sub(l.heardAt) < overdueAfter
}

func (w *Worker) leasesWhere(match func(*Lease) bool) (found []*Lease) {
	for _, l := range w.leases {
		if match(l) {
			found = append(found, l)
		}
	}
	slices.SortFunc(found, func(a, b *Lease) int { return a.Token.Compare(b.Token) })
	return found
}
