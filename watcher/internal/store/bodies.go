package store

import (
	"sort"
	"time"

	"github.com/crdbus/crdbus/internal/document"
)

const (
	// bodyLifetime is how long a worker has to fetch the bodies of a change and route it in full.
	bodyLifetime = time.Minute
	maxBodyBytes = 32 << 20
)

// bodies is what a change's object was before and after it. Workers fetch them from the store and not
// from the feed, which keeps them off the bus's disk and clear of its limit on a message's size.
type bodies struct {
	sequence      uint64
	at            time.Time
	before, after document.Document
	trace         string
}

func (b bodies) size() int { return len(b.before) + len(b.after) }

// bodyLog remembers the bodies of changes, oldest first, within a bound on their age and on their size.
type bodyLog struct {
	lifetime time.Duration
	entries  []bodies
	bytes    int
}

func (l *bodyLog) add(b bodies) {
	l.entries = append(l.entries, b)
	l.bytes += b.size()
	l.expire(b.at)
}

func (l *bodyLog) expire(now time.Time) {
	for len(l.entries) > 0 && (l.bytes > maxBodyBytes || now.Sub(l.entries[0].at) > l.lifetime) {
		l.bytes -= l.entries[0].size()
		l.entries[0] = bodies{} // The slice's array would otherwise keep the bodies alive.
		l.entries = l.entries[1:]
	}
	if len(l.entries) == 0 {
		l.entries = nil
	}
}

func (l *bodyLog) find(sequence uint64) (bodies, bool) {
	i := sort.Search(len(l.entries), func(i int) bool { return l.entries[i].sequence >= sequence })
	if i == len(l.entries) || l.entries[i].sequence != sequence {
		return bodies{}, false
	}
	return l.entries[i], true
}
