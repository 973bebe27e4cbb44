package store

import (
	"sort"
	"time"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/protocol"
)

const (
	// changeLifetime is how long a worker has to fetch the bodies of a change and route it.
	changeLifetime  = time.Minute
	maxChangeBytes  = 32 << 20
	changesPerReply = 256
)

// change is one event with its bodies. Workers fetch the bodies from here and not from the feed,
// which keeps them off the bus's disk and clear of its limit on a message's size.
type change struct {
	sequence      uint64
	at            time.Time
	before, after document.Document
	trace         string
}

func (c change) size() int { return len(c.before) + len(c.after) }

// history remembers recent changes, oldest first, within a bound on their age and on their size.
type history struct {
	changes []change
	bytes   int
	// forgotten is the sequence of the last change that was dropped.
	forgotten uint64
}

func (h *history) add(c change) {
	c.at = time.Now()
	h.changes = append(h.changes, c)
	h.bytes += c.size()
	for h.bytes > maxChangeBytes {
		h.forgetOldest()
	}
}

func (h *history) expire(now time.Time) {
	for len(h.changes) > 0 && now.Sub(h.changes[0].at) > changeLifetime {
		h.forgetOldest()
	}
}

func (h *history) forgetOldest() {
	h.forgotten = h.changes[0].sequence
	h.bytes -= h.changes[0].size()
	h.changes[0] = change{} // The slice's array would otherwise keep the bodies alive.
	h.changes = h.changes[1:]
}

// after returns the changes that follow a sequence, and whether none of them has been forgotten.
func (h *history) after(sequence uint64) (_ []change, complete bool) {
	first := sort.Search(len(h.changes), func(i int) bool { return h.changes[i].sequence > sequence })
	return h.changes[first:], sequence >= h.forgotten
}

// Changes returns the next changes after a sequence, each as an old and a new body. It goes on
// answering after Stop, so that a kind's last deletions can be routed.
func (s *Store) Changes(after uint64) (reply protocol.Changes, bodies []string) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	reply.Through = s.sequence
	changes, complete := s.history.after(after)
	if !complete {
		reply.Expired = true
		return reply, nil
	}
	if len(changes) > changesPerReply {
		changes = changes[:changesPerReply]
		reply.Through = changes[len(changes)-1].sequence
	}
	for _, c := range changes {
		bodies = append(bodies, string(c.before), string(c.after))
		reply.Traces = append(reply.Traces, c.trace)
	}
	return reply, bodies
}
