package kinds

import (
	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/protocol"
)

// withoutSetbacks merges a new leader's provisional records with the known ones. Where the new leader
// may merely lag, the known record stays, with no watch, until a catalog comes that is not provisional.
func (c *Catalog) withoutSetbacks(provisional []protocol.Kind) []protocol.Kind {
	known := map[protocol.KindID]protocol.Kind{}
	for _, kind := range c.All() {
		if kind.Resource != "" && !kind.Missing() {
			known[kind.KindID] = kind
		}
	}
	var merged []protocol.Kind
	for _, kind := range provisional {
		old, wasKnown := known[kind.KindID]
		older := wasKnown && (kind.UID != old.UID || kind.Generation < old.Generation || kind.Missing())
		deleted := kind.UID != "" && kind.UID == c.removed[kind.KindID]
		if !older && !deleted {
			merged = append(merged, kind)
			delete(known, kind.KindID)
		}
	}
	for _, kind := range c.All() {
		if _, kept := known[kind.KindID]; kept {
			kind.Watch = 0
			kind.Paths = nil
			kind.Message = "a new watcher has yet to catch up with it"
			merged = append(merged, kind)
		}
	}
	return merged
}

func (c *Catalog) noteRemoval(kind protocol.Kind) {
	if c.removed == nil {
		c.removed = map[protocol.KindID]types.UID{}
	}
	c.removed[kind.KindID] = kind.UID
}
