package leases

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// workerMemory is how long a silent worker is remembered. Its build counts as live for that long, so
// that a pause causes no resync and sends none of its keys to another build.
const workerMemory = 10 * time.Second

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

	heardAt, rememberUntil time.Time
	// unreachable says that a message to it has found no subscriber since its last heartbeat.
	unreachable bool
	leases      map[protocol.Token]*Lease
	// keyCounts counts its leases on keys, by controller.
	keyCounts map[string]int
}

// Worker gives the worker with an ID, or nil.
func (t *Table) Worker(id string) *Worker { return t.workers[id] }

// Meet gives the worker with an ID, and adds it if it is new.
func (t *Table) Meet(id string, now time.Time) *Worker {
	w := t.workers[id]
	if w == nil {
		w = &Worker{ID: id, heardAt: now, rememberUntil: now.Add(workerMemory), leases: map[protocol.Token]*Lease{}, keyCounts: map[string]int{}}
		t.workers[id] = w
	}
	return w
}

// Workers lists the workers in order of ID.
func (t *Table) Workers() []*Worker {
	return slices.SortedFunc(maps.Values(t.workers), func(a, b *Worker) int { return strings.Compare(a.ID, b.ID) })
}

// Remove forgets a worker whose leases have all ended.
func (t *Table) Remove(w *Worker) { delete(t.workers, w.ID) }

// Hear takes a heartbeat, and reports false if a later one has overtaken it.
func (w *Worker) Hear(heartbeat *protocol.Heartbeat, now time.Time) bool {
	if heartbeat.Sequence <= w.Heartbeat {
		return false
	}
	w.Heartbeat, w.heardAt, w.rememberUntil, w.unreachable = heartbeat.Sequence, now, now.Add(workerMemory), false
	w.Serving, w.Draining, w.Offers, w.Prefetch = heartbeat.Serving, heartbeat.Draining, heartbeat.Offers, heartbeat.Prefetch
	w.Problems = heartbeat.Problems
	return true
}

// Alive reports whether the worker was heard from within one length of a lease.
func (w *Worker) Alive(length time.Duration, now time.Time) bool { return now.Sub(w.heardAt) < length }

// Responsive reports whether the worker should be given a lease of this length. A lease is timed from
// the worker's last heartbeat, so at least half of it must be left.
func (w *Worker) Responsive(length time.Duration, now time.Time) bool {
	return !w.Draining && !w.unreachable && w.Alive(length/2, now)
}

// Gone reports whether the worker holds nothing and has been silent for long enough to be forgotten.
func (w *Worker) Gone(now time.Time) bool { return w.Idle() && now.After(w.rememberUntil) }

// Idle reports whether the worker holds no lease.
func (w *Worker) Idle() bool { return len(w.leases) == 0 }

// Load is how many of a controller's keys the worker holds.
func (w *Worker) Load(controller string) int { return w.keyCounts[controller] }

// HasRoom reports whether the worker takes a controller's keys, and could hold one more.
func (w *Worker) HasRoom(controller string, concurrency int) bool {
	_, offered := w.Offers[controller]
	return offered && w.keyCounts[controller] < concurrency+w.Prefetch[controller]
}

// Lease gives the worker's lease with a token, or nil.
func (w *Worker) Lease(token protocol.Token) *Lease { return w.leases[token] }

// Leases lists the worker's leases, oldest first, as do Unlisted and Expired.
func (w *Worker) Leases() []*Lease { return w.leasesWhere(func(*Lease) bool { return true }) }

// Unlisted gives the worker's leases that a heartbeat does not list.
func (w *Worker) Unlisted(listed []protocol.Lease) []*Lease {
	tokens := make(map[protocol.Token]bool, len(listed))
	for _, l := range listed {
		tokens[l.Token] = true
	}
	return w.leasesWhere(func(l *Lease) bool { return !tokens[l.Token] })
}

// Expired gives the worker's leases that have run out.
func (w *Worker) Expired(now time.Time) []*Lease {
	return w.leasesWhere(func(l *Lease) bool { return !now.Before(l.expires) })
}

// MayHaveStarted reports whether the worker may have begun the task of an expired lease. It has not
// if it has sent heartbeats since the grant and none of them listed it: the grant was lost on its way.
func (w *Worker) MayHaveStarted(l *Lease) bool {
	timedFrom := l.expires.Add(-l.length)
	return l.state != sent || !w.heardAt.After(timedFrom)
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
