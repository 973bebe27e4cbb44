package run

import (
	"slices"
	"sync"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// A controller whose reconciles are quick prefetches keys: it holds more leases than it has slots,
// so that no slot is idle during the round trip to the dispatcher.
const (
	// quickReconcile is the typical length below which a controller prefetches.
	quickReconcile = 50 * time.Millisecond
	// prefetchWork is how much work it prefetches for each slot, but never fewer than two keys.
	prefetchWork = 24 * time.Millisecond
	maxPrefetch  = 512
	// prefetchPatience is how long a key may wait for a slot before it is given back, so that a
	// reconcile that turns out slow does not hold up keys that another worker could run.
	prefetchPatience = 200 * time.Millisecond
	// reportLinger is how long a report may wait for others while there are keys to go on with.
	// Under load, that makes one flush, one report, one grant and one read serve many keys.
	reportLinger = 25 * time.Millisecond
)

// maxHung bounds the hung reconciles that give up their slots. If many hang, the cause is not in their
// keys, and more reconciles would only pile up.
const maxHung = 16

// slots decides when each of a controller's keys runs and when it is reported. A task is waiting,
// then running, then ended, and then in a batch that is being flushed. It holds its lease all the
// while, and a slot only while it is running.
type slots struct {
	concurrency int
	// mayPrefetch is false under a Limit, where a prefetched key would use up another worker's turn.
	mayPrefetch bool

	mu      sync.Mutex
	waiting []*task // They are in order of arrival.
	// running may have a key whose lease is lost. It keeps its key until it returns.
	running map[protocol.Key]*task
	// hung has those of the running keys that have given up their slots.
	hung []protocol.Key
	// ended is the open batch, and batchNumber counts the batches that were taken before it.
	ended       []endedTask
	batchNumber uint64
	// unreported counts the tasks that have ended or are being flushed.
	unreported int
	// fenced counts the tasks that wait for a fence, and have yet to be added.
	fenced int

	// loops counts the goroutines that call next.
	// watched says that another goroutine is calling takeOverdue.
	loops   int
	watched bool

	// typical is a moving average of the time that a reconcile takes, and lastEnd when one last ended.
	typical time.Duration
	lastEnd time.Time
}

// endedTask is a reconcile that has returned, with the marks of its writes.
type endedTask struct {
	task   *task
	report protocol.Report
	marks  []protocol.Mark
}

// batchState says what should become of the ended tasks, now that one more has joined them.
type batchState int

const (
	batchOpened  batchState = iota // It is the first. Report them after reportLinger at the latest.
	batchGrowing                   // They can wait for more.
	batchDue                       // The waiting keys are running out. Report them now, to get more.
)

func newSlots(spec protocol.Controller) slots {
	return slots{concurrency: spec.Concurrency, mayPrefetch: spec.Limit == 0, running: map[protocol.Key]*task{}, typical: quickReconcile}
}

// add queues tasks. The caller must start that many more loops, each of which calls next until it
// gives nil, and if mustWatch is set, a goroutine that calls takeOverdue until no key waits.
func (s *slots) add(tasks []*task) (loops int, mustWatch bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.waiting = append(s.waiting, tasks...)
	loops, mustWatch = min(len(tasks), max(0, s.freeLoops())), !s.watched
	s.loops += loops
	s.watched = true
	return loops, mustWatch
}

// freeLoops is how many more loops may run. It is negative just after a hung reconcile has returned,
// if another has its slot. It needs the lock.
func (s *slots) freeLoops() int { return s.concurrency + len(s.hung) - s.loops }

// vacate takes the slot from a hung reconcile, and reports whether it had one.
func (s *slots) vacate(lease protocol.Lease) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	t := s.running[lease.Key]
	if t == nil || t.Token != lease.Token || len(s.hung) == maxHung || slices.Contains(s.hung, lease.Key) {
		return false
	}
	s.hung = append(s.hung, lease.Key)
	return true
}

// next starts the oldest waiting task whose key is not running. If there is none, or no slot, the loop ends.
func (s *slots) next() *task {
	s.mu.Lock()
	defer s.mu.Unlock()
	i := slices.IndexFunc(s.waiting, func(t *task) bool { return s.running[t.Key] == nil })
	if i < 0 || s.freeLoops() < 0 {
		s.loops--
		return nil
	}
	t := s.waiting[i]
	// The few tasks that were passed over move up, and not the many behind.
	copy(s.waiting[1:], s.waiting[:i])
	s.waiting[0], s.waiting = nil, s.waiting[1:]
	s.running[t.Key] = t
	return t
}

// end frees the slot of a reconcile that has returned, and adds it to the open batch.
func (s *slots) end(ended endedTask, began time.Time) (_ batchState, batchNumber uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.running, ended.task.Key)
	s.hung = slices.DeleteFunc(s.hung, func(key protocol.Key) bool { return key == ended.task.Key })
	if s.ended == nil {
		s.ended = make([]endedTask, 0, len(s.waiting)/2+1) // A batch is due when it is as long as the line.
	}
	s.ended = append(s.ended, ended)
	s.unreported++
	s.lastEnd = time.Now()
	// One very slow reconcile should stop the prefetch for only the next few.
	took := min(s.lastEnd.Sub(began), 2*quickReconcile)
	s.typical += (took - s.typical) / 4
	switch {
	case len(s.ended) >= len(s.waiting):
		return batchDue, s.batchNumber
	case len(s.ended) == 1:
		return batchOpened, s.batchNumber
	}
	return batchGrowing, s.batchNumber
}

// isOpen reports whether a batch has yet to be taken.
func (s *slots) isOpen(batchNumber uint64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.batchNumber == batchNumber
}

// takeBatch gives the ended tasks, and says whether the slots have no key to go on with. Call
// reported when they have been flushed.
func (s *slots) takeBatch() (batch []endedTask, starved bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	batch = s.ended
	s.ended = nil
	s.batchNumber++
	return batch, len(s.waiting) == 0
}

func (s *slots) reported(count int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unreported -= count
}

func (s *slots) countFenced(change int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.fenced += change
}

// takeOverdue removes the tasks that have waited longer than prefetchPatience.
func (s *slots) takeOverdue() (overdue []*task, anyWaits bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.waiting) > 0 && time.Since(s.waiting[0].arrivedAt) > prefetchPatience {
		overdue = append(overdue, s.waiting[0])
		s.waiting = s.waiting[1:]
	}
	if len(overdue) > 0 {
		s.typical = max(s.typical, quickReconcile) // Reconciles are no longer quick, whatever the last ones took.
	}
	s.watched = len(s.waiting) > 0
	return overdue, s.watched
}

// prefetch is how many more leases than its concurrency the controller can hold. It may be negative.
func (s *slots) prefetch() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	count := s.unreported + len(s.hung) + min(s.fenced, maxPrefetch) // These hold a lease and no slot.
	for _, t := range s.running {
		if t.ctx.Err() != nil {
			count-- // The dispatcher counts no cancelled lease.
		}
	}
	// How quick reconciles were before a pause says little of the next ones.
	busy := len(s.running) > len(s.hung) || time.Since(s.lastEnd) < reportLinger
	if s.mayPrefetch && busy && s.typical < quickReconcile {
		perSlot := max(2, int(prefetchWork/max(s.typical, time.Microsecond)))
		count += min(maxPrefetch, s.concurrency*perSlot)
	}
	return count
}
