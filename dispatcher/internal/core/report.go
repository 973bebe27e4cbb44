package core

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Reports ends tasks, and says whether to acknowledge. A report that comes twice, or after its
// lease has ended, changes nothing.
func (c *Core) Reports(reports protocol.Reports) bool {
	w := c.workers[reports.Worker]
	if w == nil || (w.revision == 0 && c.unknownLeases) {
		return false // its heartbeat comes first, and may get the leases adopted
	}
	w.extra = reports.Prefetch
	for name := range w.extra {
		if s := w.seats[name]; s != nil {
			c.activate(s.variant.ctl)
		}
	}
	for _, report := range reports.Reports {
		if l := w.leases[report.Token]; l != nil {
			c.conclude(l, report)
		} else if ctl := c.controllers[report.Controller]; ctl != nil && report.NeedsFence {
			c.doubt(ctl, report.Key)
		}
	}
	return true
}

func (c *Core) conclude(l *lease, report protocol.Report) {
	c.release(l)
	if l.route != nil {
		c.routed(l, report)
		return
	}
	e := l.entry
	if report.NeedsFence {
		c.doubt(l.ctl, l.Key)
	}
	c.learn(l.ctl, report.Finalizers)
	switch {
	case report.Outcome == protocol.Returned || l.ctl.newest() == nil:
		c.markDirty(e, l.fresh, l.trace)
	case l.superseded:
		// How the old object fared says nothing of the new one, but this run may have been its only one.
		c.markDirty(e, true, "")
	default:
		c.recordOutcome(e, report)
		if report.After > 0 || report.Outcome == protocol.Failed || report.Outcome == protocol.Requeued {
			l.ctl.tally.Retries++
		}
		c.setInterests(e, report.Interests, l.eventsSeen)
		if !e.dirty && len(e.causes) == 0 && l.trace != "" && (!e.retryAt.IsZero() || len(e.missing) > 0) {
			e.causes = []string{l.trace}
		}
	}
	c.settle(e)
}

func (c *Core) recordOutcome(e *entry, report protocol.Report) {
	v := e.ctl.newest()
	if !e.dirty {
		e.since = c.now
	}
	e.lastError, e.terminal = report.Error, report.Outcome == protocol.Terminal && !e.gone
	if report.Outcome == protocol.Done || report.BackoffCap > 0 {
		e.backoffCap = report.BackoffCap
	}
	arrived := c.park(e, report.Missing)
	retry := arrived
	switch report.Outcome {
	case protocol.Done:
		if report.After > 0 && (v.Claim == nil || e.key.Name == "" || v.mine.has(e.key) || v.routes[0].scanning) {
			e.timerAt = earliest(e.timerAt, c.now.Add(report.After))
		}
	case protocol.Blocked:
		retry = arrived || len(e.missing) == 0
	case protocol.Terminal:
		if e.gone {
			e.lastError = ""
		}
	default:
		retry = true
	}
	if !retry {
		e.attempts = 0
		return
	}
	e.attempts++
	if e.dirty && e.fresh {
		return // it changed again, which is worth a try at once
	}
	delay := backoff(v.MinBackoff, v.MaxBackoff, e.attempts)
	if e.backoffCap > 0 {
		delay = min(delay, e.backoffCap)
	}
	if report.Outcome == protocol.Failed && report.After > 0 {
		delay = report.After
	}
	e.dirty, e.retryAt = false, c.now.Add(delay)
}

// backoff follows from the attempts alone, so that it carries on from a record in HELD.
func backoff(least, most time.Duration, attempts int) time.Duration {
	if doublings := max(attempts-1, 0); doublings < 62 && least <= most>>doublings {
		return least << doublings
	}
	return most
}

// park makes an entry wait for the kinds that are still missing, and reports whether any is not.
func (c *Core) park(e *entry, missing []protocol.Ref) (arrived bool) {
	parked := e.ctl.parked
	for _, ref := range e.missing {
		if delete(parked[ref], e); len(parked[ref]) == 0 {
			delete(parked, ref)
			delete(e.ctl.parkedAs, ref)
		}
	}
	e.missing = nil
	for _, ref := range missing {
		if kind := c.catalog.Lookup(ref); kind.State.Usable() {
			arrived = true
		} else if !e.gone || e.lastError != "" {
			if parked[ref] == nil {
				parked[ref] = map[*entry]struct{}{}
			}
			parked[ref][e], e.ctl.parkedAs[ref], e.missing = struct{}{}, kind.Reason, append(e.missing, ref)
		}
	}
	return arrived
}

func (c *Core) unpark(ctl *controller, trace string) {
	for ref, entries := range ctl.parked {
		// A kind that the watcher may not read can still be of use to a worker.
		if kind := c.catalog.Lookup(ref); !kind.State.Usable() && (!kind.Served() || kind.Reason == ctl.parkedAs[ref]) {
			continue
		}
		for _, e := range inKeyOrder(entries) {
			since := e.since
			c.park(e, nil)
			c.markDirty(e, true, trace)
			e.since, e.releasedAt = since, c.now
			c.settle(e)
		}
	}
}

func inKeyOrder(entries map[*entry]struct{}) []*entry {
	return slices.SortedFunc(maps.Keys(entries), func(a, b *entry) int {
		if a.key.Namespace != b.key.Namespace {
			return strings.Compare(a.key.Namespace, b.key.Namespace)
		}
		return strings.Compare(a.key.Name, b.key.Name)
	})
}
