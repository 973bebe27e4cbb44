package queue

import (
	"slices"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// owed indexes the entries that a checkpoint must list, because no record says that they have to run.
type owed struct {
	entries []*entry
	// revision rises whenever the list, or an entry on it, may have changed.
	revision uint64
}

func (o *owed) update(e *entry) {
	isOwed := e.dirty || e.running || (e.unsaved && (e.state != protocol.KeyIdle || e.following))
	if !isOwed && e.owedSlot == 0 {
		return
	}
	o.revision++
	switch {
	case !isOwed:
		last := len(o.entries) - 1
		o.entries[e.owedSlot-1], o.entries[last].owedSlot = o.entries[last], e.owedSlot
		o.entries, e.owedSlot = slices.Delete(o.entries, last, last+1), 0
	case e.owedSlot == 0:
		o.entries = append(o.entries, e)
		e.owedSlot = len(o.entries)
	}
}

// OwedRevision stays the same for as long as the result of Owed does.
func (q *Queue) OwedRevision() uint64 { return q.owed.revision }

// Owed lists the keys that a new leader must run: those that are queued or running, and those whose
// records TakeUnsaved has yet to give. leaseOf gives the token of a running key's lease.
func (q *Queue) Owed(leaseOf func(protocol.Key) protocol.Token) []protocol.OwedKey {
	keys := make([]protocol.OwedKey, len(q.owed.entries))
	for i, e := range q.owed.entries {
		keys[i] = protocol.OwedKey{
			Key: e.key, Urgent: (e.dirty && e.priority == urgent) || (e.running && e.run.priority == urgent), Gone: e.gone, Claimed: e.claimed,
		}
		if e.saved.uid != "" && e.saved.uid != e.uid {
			keys[i].UID = e.uid
		}
		if e.running && !e.dirty && !e.run.superseded {
			keys[i].Run = new(leaseOf(e.key))
		}
	}
	return keys
}

// RestoreOwed takes a key of an earlier leader's checkpoint. What this queue has learned meanwhile stands.
func (q *Queue) RestoreOwed(key *protocol.OwedKey, now time.Time) {
	e := q.entry(key.Key)
	if e.uid == "" {
		e.uid, e.gone = key.UID, key.Gone
	}
	if key.Claimed != nil && e.claimed == nil {
		e.noteClaimed(*key.Claimed)
	}
	priority, wasDirty := routine, e.dirty
	if key.Urgent {
		priority = urgent
	}
	q.markDirty(e, priority, "", now)
	if !wasDirty {
		e.owedRun = key.Run
	}
	q.settle(e)
}

// Unmet gives a wake-up, in key order, for each key whose object has not been heard of since a scan
// began. That of a key which was never known to have an object is marked as a resync's.
func (q *Queue) Unmet(scan uint64) (wakes []protocol.Wake) {
	for key, e := range q.entries {
		if e.metIn < scan && !e.gone && key.Name != "" {
			wakes = append(wakes, protocol.Wake{Key: key, UID: e.uid, Generation: e.generation, Gone: e.uid != "", Resync: e.uid == ""})
		}
	}
	slices.SortFunc(wakes, func(a, b protocol.Wake) int { return a.Compare(b.Key) })
	return wakes
}
