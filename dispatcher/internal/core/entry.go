package core

import (
	"container/heap"
	"container/list"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/routing"
)

// class is a queue of one controller.
type class int

const (
	deletions class = iota // these pass every gate, or finalizers would strand
	changes
	resyncs
	classes
)

// maxCauses bounds the span links of a key that is woken over and over.
const maxCauses = 16

// entry is a key that has something going on. An idle key has none.
type entry struct {
	ctl *controller
	key protocol.Key

	uid        types.UID
	generation int64
	gone       bool

	// dirty says that a reconcile must start after now. A dirty key with no lease is in a queue,
	// unless it is blocked by another claimant's lease.
	dirty, fresh, blocked bool
	lease                 *lease
	since, releasedAt     time.Time
	causes                []string

	// kept says that the key needs a record in HELD for as long as it is queued or running.
	kept bool

	attempts  int
	lastError string
	terminal  bool
	// backoffCap, unless zero, bounds the back-off.
	backoffCap time.Duration
	// A wake-up cancels retryAt, but never timerAt.
	retryAt, timerAt time.Time
	missing          []protocol.Ref
	interests        []*interest

	// settle alone writes these, from the fields above.
	state   protocol.KeyState
	place   *list.Element
	class   class
	slot    int // in timers, plus one
	saved   savedState
	unsaved bool
}

func (ctl *controller) entry(key protocol.Key) *entry {
	e := ctl.entries[key]
	if e == nil {
		e = &entry{ctl: ctl, key: key}
		ctl.entries[key] = e
	}
	return e
}

func (e *entry) deleting() bool { return e.gone || e.ctl.deleting.has(e.key) }
func (e *entry) due() time.Time { return earliest(e.retryAt, e.timerAt) }

// Wake takes keys from outside the watch.
func (c *Core) Wake(wakes protocol.Wakes) protocol.Verdict {
	ctl := c.controllers[wakes.Controller]
	if ctl == nil || ctl.newest() == nil {
		return protocol.Verdict{Error: "the dispatcher knows no such controller"}
	}
	for _, w := range wakes.Wakes {
		if wakes.Keep && routing.ValidKey(w.Key) {
			// The caller may know of a write that the watcher has yet to see. That holds even if no claim
			// admits the key now, since the write may be what brings the object into one.
			c.requireFence(ctl, w.Key)
		}
		if v := ctl.newest(); v.admits(w) {
			e := ctl.entry(w.Key)
			e.kept = e.kept || wakes.Keep
			c.wake(ctl, w)
		}
	}
	return protocol.Verdict{}
}

func (c *Core) wake(ctl *controller, w protocol.Wake) {
	e := ctl.entry(w.Key)
	if w.UID != "" {
		c.identify(e, w.UID, w.Generation, w.Gone)
	}
	_, ran := ctl.ranSinceResync[w.Key]
	switch {
	case w.After > 0:
		e.timerAt = earliest(e.timerAt, c.now.Add(w.After))
	case !w.Resync || (e.retryAt.IsZero() && !ran):
		c.markDirty(e, !w.Resync, w.Trace)
		ctl.recent.add(e, w.Version)
	}
	c.settle(e)
}

// identify notes which object a key stands for. A new one inherits nothing from the old.
func (c *Core) identify(e *entry, uid types.UID, generation int64, gone bool) {
	replaced := e.uid != "" && e.uid != uid
	if edited := e.uid != "" && e.generation != generation; (replaced || edited) && !e.retryAt.IsZero() {
		e.retryAt = c.now
	}
	if replaced {
		e.attempts, e.lastError, e.terminal = 0, "", false
		if e.lease != nil {
			e.lease.superseded = true
		}
	}
	if replaced || (gone && !e.gone) {
		e.timerAt = time.Time{}
	}
	e.uid, e.generation, e.gone = uid, generation, gone
}

func (c *Core) markDirty(e *entry, fresh bool, trace string) {
	if !e.dirty {
		e.dirty, e.fresh, e.since = true, false, c.now
		e.ctl.tally.Adds++
	}
	e.fresh, e.retryAt, e.terminal = e.fresh || fresh, time.Time{}, false
	if trace != "" && len(e.causes) < maxCauses && (len(e.causes) == 0 || e.causes[len(e.causes)-1] != trace) {
		e.causes = append(e.causes, trace)
	}
}

func (c *Core) fire(e *entry) {
	if !e.timerAt.After(c.now) {
		e.timerAt = time.Time{}
	}
	c.markDirty(e, true, "")
	c.settle(e)
}

// settle puts an entry wherever its fields say that it belongs.
func (c *Core) settle(e *entry) {
	ctl := e.ctl
	e.kept = e.kept && (e.dirty || e.lease != nil)
	c.place(e)
	c.timers.update(e)
	if state := e.currentState(); state != e.state {
		ctl.counts[e.state]--
		ctl.counts[state]++
		e.state = state
	}
	if e.lastError != "" {
		ctl.failing[e] = struct{}{}
	} else {
		delete(ctl.failing, e)
	}
	c.noteUnsaved(e)
	if e.state == protocol.KeyIdle && len(e.interests) == 0 && !e.unsaved {
		ctl.counts[e.state]--
		e.state = ""
		delete(ctl.entries, e.key)
	}
}

// place keeps a key's position when it is dirtied again, unless it moves to another class.
func (c *Core) place(e *entry) {
	queued, class := e.dirty && e.lease == nil && !e.blocked, resyncs
	if e.deleting() {
		class = deletions
	} else if e.fresh {
		class = changes
	}
	if e.place != nil && (!queued || class != e.class) {
		e.ctl.queues[e.class].Remove(e.place)
		e.place = nil
	}
	if queued && e.place == nil {
		e.place, e.class = e.ctl.queues[class].PushBack(e), class
		c.activate(e.ctl)
	}
}

func (e *entry) currentState() protocol.KeyState {
	switch {
	case e.lease != nil:
		return protocol.KeyRunning
	case e.dirty:
		return protocol.KeyQueued
	case !e.retryAt.IsZero():
		return protocol.KeyRetrying
	case len(e.missing) > 0:
		return protocol.KeyParked
	case e.terminal:
		return protocol.KeyFailed
	case !e.timerAt.IsZero():
		return protocol.KeyTimed
	}
	return protocol.KeyIdle
}

// resyncShare is one in how many picks looks at resyncs first.
const resyncShare = 8

// next returns the key whose turn it is, or nil.
func (ctl *controller) next(deletionsOnly bool) *entry {
	order := [...]class{deletions, changes, resyncs}
	switch {
	case deletionsOnly:
		order = [...]class{deletions, deletions, deletions}
	case ctl.picks%resyncShare == resyncShare-1:
		order = [...]class{resyncs, changes, deletions}
	case ctl.picks%2 == 1:
		order = [...]class{changes, deletions, resyncs}
	}
	for _, class := range order {
		if front := ctl.queues[class].Front(); front != nil {
			ctl.picks++
			if class == resyncs {
				return ctl.recent.takeOr(front.Value.(*entry))
			}
			return front.Value.(*entry)
		}
	}
	return nil
}

// timers is a heap of the entries that have a due time.
type timers []*entry

func (t *timers) update(e *entry) {
	switch due := !e.due().IsZero(); {
	case due && e.slot == 0:
		heap.Push(t, e)
	case due:
		heap.Fix(t, e.slot-1)
	case e.slot != 0:
		heap.Remove(t, e.slot-1)
	}
}

func (t *timers) Len() int           { return len(*t) }
func (t *timers) Less(i, j int) bool { return (*t)[i].due().Before((*t)[j].due()) }

func (t *timers) Swap(i, j int) {
	s := *t
	s[i], s[j] = s[j], s[i]
	s[i].slot, s[j].slot = i+1, j+1
}

func (t *timers) Push(x any) {
	e := x.(*entry)
	*t = append(*t, e)
	e.slot = len(*t)
}

func (t *timers) Pop() any {
	last := len(*t) - 1
	e := (*t)[last]
	(*t)[last], *t, e.slot = nil, (*t)[:last], 0
	return e
}
