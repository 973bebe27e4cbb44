package queue

import (
	"container/heap"
	"slices"
	"time"
)

// NextDue is when the next timer or back-off runs out, or zero if there is none.
func (q *Queue) NextDue() time.Time {
	if len(q.timers) == 0 {
		return time.Time{}
	}
	return q.timers[0].due()
}

// FireDue wakes the keys whose timers or back-offs have run out, and reports whether there were any.
func (q *Queue) FireDue(now time.Time) (fired bool) {
	for len(q.timers) > 0 && !q.timers[0].due().After(now) {
		e := q.timers[0]
		if !e.timerAt.After(now) {
			e.timerAt = time.Time{}
		}
		q.markDirty(e, urgent, "", now)
		q.settle(e)
		fired = true
	}
	return fired
}

// RetryNow ends every back-off, also in the records yet to be restored. The keys keep their counts of attempts.
func (q *Queue) RetryNow(now time.Time) { q.retry(retryAll, now) }

// RetryAllButKillers is RetryNow for when the code is the same, so that a key which has killed workers would kill again.
func (q *Queue) RetryAllButKillers(now time.Time) { q.retry(retryAllButKillers, now) }

// retryScope says which back-offs to end. Each includes the ones before it.
type retryScope uint8

const (
	retryNone retryScope = iota
	retryAllButKillers
	retryAll
)

func (s retryScope) includes(e *entry) bool {
	return s != retryNone && !e.retryAt.IsZero() && (s == retryAll || !e.kills())
}

func (q *Queue) retry(scope retryScope, now time.Time) {
	if q.restoring != nil {
		q.restoring.retry = max(q.restoring.retry, scope)
	}
	for _, e := range slices.Clone(q.timers) {
		if scope.includes(e) {
			q.markDirty(e, routine, "", now)
			q.settle(e)
		}
	}
}

func (e *entry) due() time.Time { return earliest(e.retryAt, e.timerAt) }

// timers is a heap of the entries that have a timer or a back-off.
type timers []*entry

func (t *timers) update(e *entry) {
	switch due := !e.due().IsZero(); {
	case due && e.timerSlot == 0:
		heap.Push(t, e)
	case due:
		heap.Fix(t, e.timerSlot-1)
	case e.timerSlot != 0:
		heap.Remove(t, e.timerSlot-1)
	}
}

func (t *timers) Len() int           { return len(*t) }
func (t *timers) Less(i, j int) bool { return (*t)[i].due().Before((*t)[j].due()) }

func (t *timers) Swap(i, j int) {
	s := *t
	s[i], s[j] = s[j], s[i]
	s[i].timerSlot, s[j].timerSlot = i+1, j+1
}

func (t *timers) Push(x any) {
	e := x.(*entry)
	*t = append(*t, e)
	e.timerSlot = len(*t)
}

func (t *timers) Pop() any {
	last := len(*t) - 1
	e := (*t)[last]
	e.timerSlot = 0
	*t = slices.Delete(*t, last, last+1)
	return e
}
