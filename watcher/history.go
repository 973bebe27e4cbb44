package watcher

import (
	"sort"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/document"
)

const (
	changeLifetime = time.Minute
	maxChangeBytes = 32 << 20
	graveLifetime  = 10 * time.Minute
	maxGraves      = 50_000
)

// change is one event with its bodies, kept for workers to route. Keeping bodies here, and not in
// the feed, keeps them off the bus's disk and its size limit.
type change struct {
	sequence      uint64
	at            time.Time
	before, after document.Document
	trace         string
}

func (c change) size() int { return len(c.before) + len(c.after) }

type grave struct {
	uid types.UID
	at  time.Time
}

// history remembers a store's recent changes and deletions, within fixed bounds.
type history struct {
	changes []change
	bytes   int
	// forgotten is the sequence of the last change that was dropped.
	forgotten uint64

	// A UID's absence from the store would not show that it was deleted: it may be yet to come.
	graves []grave
	buried map[types.UID]struct{}
}

func (h *history) add(c change) {
	c.at = time.Now()
	h.changes, h.bytes = append(h.changes, c), h.bytes+c.size()
	for h.bytes > maxChangeBytes {
		h.forgetChange()
	}
}

func (h *history) forgetChange() {
	h.forgotten, h.bytes = h.changes[0].sequence, h.bytes-h.changes[0].size()
	h.changes[0] = change{}
	h.changes = h.changes[1:]
}

// since returns the changes after a sequence, unless some of them are forgotten.
func (h *history) since(sequence uint64) ([]change, bool) {
	first := sort.Search(len(h.changes), func(i int) bool { return h.changes[i].sequence > sequence })
	return h.changes[first:], sequence >= h.forgotten
}

func (h *history) bury(uid types.UID) {
	if h.buried == nil {
		h.buried = map[types.UID]struct{}{}
	}
	uid = types.UID(strings.Clone(string(uid))) // or it would keep the whole body
	h.graves, h.buried[uid] = append(h.graves, grave{uid, time.Now()}), struct{}{}
	if len(h.graves) > maxGraves {
		h.forgetGrave()
	}
}

func (h *history) forgetGrave() {
	delete(h.buried, h.graves[0].uid)
	h.graves = h.graves[1:]
}

func (h *history) buriedAll(uids []types.UID) bool {
	for _, uid := range uids {
		if _, ok := h.buried[uid]; !ok {
			return false
		}
	}
	return true
}

func (h *history) expire(now time.Time) {
	for len(h.changes) > 0 && now.Sub(h.changes[0].at) > changeLifetime {
		h.forgetChange()
	}
	for len(h.graves) > 0 && now.Sub(h.graves[0].at) > graveLifetime {
		h.forgetGrave()
	}
}
