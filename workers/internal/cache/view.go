package cache

import (
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/internal/topics"
)

// Need says how new the answer to a read must be.
type Need struct {
	// Since is the earliest time at which asking the watcher would have done.
	Since time.Time
	// Written is the highest resourceVersion that the reader has written.
	Written uint64
	// Gone says that the reader has deleted something. Only the watcher can tell whether its store has that.
	Gone bool
	// Floor and Fence are those of the reader's task.
	Floor uint64
	Fence protocol.Fence
}

// NeedOf gives what the answer to a read satisfies, if the watcher is asked no earlier than since.
func NeedOf(read *protocol.Read, since time.Time) Need {
	return Need{Since: since, Written: read.Mark.Version, Gone: len(read.Mark.Gone) > 0, Floor: read.Floor.Version, Fence: read.Fence}
}

// covers reports whether an answer that satisfies n satisfies other too.
func (n Need) covers(other Need) bool {
	return !other.Gone && !n.Since.Before(other.Since) && n.Written >= other.Written && n.Floor >= other.Floor && n.Fence.Compare(other.Fence) >= 0
}

// view is what the cache knows of one watch's store. Every answer of the watcher brings it up to date.
type view struct {
	watch protocol.WatchID
	// uid is that of the kind's CRD.
	uid types.UID

	mu sync.RWMutex
	// touched has every change up to serial, at which the store had reached version.
	touched         topics.Table
	serial, version uint64
	// met is what the store was known to satisfy by then. Its Since is when the watcher was asked.
	met Need
	// flight is the latest that was started, or nil.
	flight *flight
}

// newView knows nothing of the changes before the answer that starts it.
func newView(uid types.UID, answer *protocol.Answer) *view {
	v := &view{watch: answer.Watch, uid: uid, serial: answer.Serial}
	v.touched.TouchAll(answer.Serial)
	return v
}

func (v *view) cached() protocol.Cached {
	v.mu.RLock()
	defer v.mu.RUnlock()
	return protocol.Cached{Watch: v.watch, Serial: v.serial}
}

// stands reports whether a cached answer is the one that the watcher would give to a reader, and gives
// the resourceVersion that it has reached.
func (v *view) stands(q *Query, answered uint64, need Need) (version uint64, ok bool) {
	v.mu.RLock()
	defer v.mu.RUnlock()
	met := v.met
	met.Floor = max(met.Floor, v.version)
	return v.version, met.covers(need) && v.untouched(q, answered)
}

// untouched reports whether no change is known to have altered an answer. Such a change touches all of
// the query's topics, so one untouched topic is enough. It needs the lock.
func (v *view) untouched(q *Query, answered uint64) bool {
	return slices.ContainsFunc(q.Topics, func(t topics.Topic) bool { return !v.touched.TouchedAfter(t, answered) })
}

// advance takes the answer to a read that said how far this view had come, and that met a need.
func (v *view) advance(answer *protocol.Answer, met Need) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if answer.Serial > v.serial {
		v.touched.TouchListed(answer.Touched, answer.AllTouched, answer.Serial)
	}
	// Versions go back when etcd is restored, so the latest counts, and not the highest.
	if answer.Serial >= v.serial {
		v.serial, v.version, v.met.Floor, v.met.Written = answer.Serial, answer.Version, met.Floor, met.Written
	}
	if met.Since.After(v.met.Since) {
		v.met.Since = met.Since
	}
	v.met.Fence = v.met.Fence.Later(met.Fence)
}
