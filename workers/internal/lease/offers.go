package lease

import (
	"maps"
	"slices"

	"github.com/crdbus/crdbus/internal/protocol"
)

// offers keeps the worker subscribed to the keys of the kinds that exist. Only the goroutine that
// sends heartbeats uses it.
type offers struct {
	catalog Catalog
	inbox   Inbox
	// current names, for each controller that takes keys, the kind that it is subscribed to.
	current map[string]protocol.KindID
	// drained lists the controllers that the last heartbeat's reply said have no work left.
	drained []string
}

// update follows the controllers and their kinds, and reports whether the offers changed.
func (o *offers) update(controllers []Controller, problems map[string][]protocol.Problem) bool {
	wanted := map[string]protocol.KindID{}
	for _, c := range controllers {
		if c.Removing || protocol.Stops(problems[c.Spec.Name]) {
			continue
		}
		if kind, offered := o.offerOf(c.Spec); offered {
			wanted[c.Spec.Name] = kind
		}
	}
	o.drained = nil
	if maps.Equal(wanted, o.current) {
		return false
	}
	if o.inbox.Subscribe(slices.Collect(maps.Values(wanted))) != nil {
		wanted = nil // Keys would be lost on their way, so nothing is offered until a later try succeeds.
	}
	o.current = wanted
	return true
}

func (o *offers) offerOf(spec protocol.Controller) (_ protocol.KindID, offered bool) {
	kind, _ := o.catalog.Lookup(spec.Sources[0].Ref)
	switch {
	case kind.State.Usable() && kind.Watch != 0:
		return kind.KindID, true
	case kind.Missing() && slices.Contains(o.drained, spec.Name):
		return protocol.KindID{}, false
	}
	// An offer outlasts its kind, because the deletions of the kind's objects are still to be reconciled.
	before, offered := o.current[spec.Name]
	return before, offered
}
