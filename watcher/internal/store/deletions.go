package store

import (
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"
)

const (
	// deletionLifetime is how long after a deletion a mark that names it can still be recognised.
	deletionLifetime = 10 * time.Minute
	maxDeletions     = 50_000
)

type deletion struct {
	uid types.UID
	at  time.Time
}

// deletions remembers the UIDs of recently deleted objects. That a UID is not in the store does
// not show that it was deleted, because the store may not have seen it created yet.
type deletions struct {
	oldestFirst []deletion
	uids        map[types.UID]struct{}
}

func (d *deletions) add(uid types.UID) {
	if d.uids == nil {
		d.uids = map[types.UID]struct{}{}
	}
	// The UID is a part of the object's JSON, all of which it would keep in memory.
	uid = types.UID(strings.Clone(string(uid)))
	d.oldestFirst = append(d.oldestFirst, deletion{uid, time.Now()})
	d.uids[uid] = struct{}{}
	if len(d.oldestFirst) > maxDeletions {
		d.forgetOldest()
	}
}

func (d *deletions) hasAll(uids []types.UID) bool {
	for _, uid := range uids {
		if _, deleted := d.uids[uid]; !deleted {
			return false
		}
	}
	return true
}

func (d *deletions) expire(now time.Time) {
	for len(d.oldestFirst) > 0 && now.Sub(d.oldestFirst[0].at) > deletionLifetime {
		d.forgetOldest()
	}
}

func (d *deletions) forgetOldest() {
	delete(d.uids, d.oldestFirst[0].uid)
	d.oldestFirst = d.oldestFirst[1:]
}
