package core

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// undeclaredLinger is how long an undeclared kind stays in the demand after the last heartbeat that
// named it, so that a worker's restart costs no list.
const undeclaredLinger = time.Minute

// undeclaredKinds has the kinds that tasks read although no controller names them. They only add to
// the demand: none is a source, so none gates, wakes or resyncs anything.
type undeclaredKinds struct {
	// namedAt says when a heartbeat last named each kind for each controller.
	namedAt map[undeclaredUse]time.Time
	// changed says that a use has come or gone since the demand was last worked out.
	changed bool
}

type undeclaredUse struct {
	controller string
	ref        protocol.Ref
}

func (u *undeclaredKinds) hear(byController map[string][]protocol.Ref, now time.Time) {
	for controller, refs := range byController {
		for _, ref := range refs {
			use := undeclaredUse{controller, ref}
			_, known := u.namedAt[use]
			u.namedAt[use], u.changed = now, u.changed || !known
		}
	}
}

func (u *undeclaredKinds) expire(now time.Time) {
	before := len(u.namedAt)
	maps.DeleteFunc(u.namedAt, func(_ undeclaredUse, at time.Time) bool { return now.Sub(at) > undeclaredLinger })
	u.changed = u.changed || len(u.namedAt) < before
}

func (u *undeclaredKinds) takeChanged() (changed bool) {
	changed, u.changed = u.changed, false
	return changed
}

// refs gives, in a fixed order, the kinds of the controllers that match.
func (u *undeclaredKinds) refs(matches func(controller string) bool) (refs []protocol.Ref) {
	for use := range u.namedAt {
		if matches(use.controller) {
			refs = append(refs, use.ref)
		}
	}
	slices.SortFunc(refs, func(a, b protocol.Ref) int { return strings.Compare(a.String(), b.String()) })
	return slices.Compact(refs)
}

// addTo gives a copy of wants with an optional one for each kind that it lacks.
func (u *undeclaredKinds) addTo(wants []protocol.Want) []protocol.Want {
	all := slices.Clone(wants)
	for _, ref := range u.refs(func(string) bool { return true }) {
		if !slices.ContainsFunc(wants, func(want protocol.Want) bool { return want.Ref == ref }) {
			all = append(all, protocol.Want{Ref: ref, Optional: true})
		}
	}
	return all
}

// addUndeclaredKinds shows only those that are served from memory. Any other is no fault.
func (c *Core) addUndeclaredKinds(status *protocol.ControllerStatus) {
	for _, ref := range c.undeclared.refs(func(controller string) bool { return controller == status.Name }) {
		shown := slices.ContainsFunc(status.Kinds, func(kind protocol.KindStatus) bool { return kind.Is(ref) })
		if kind := c.catalog.Lookup(ref); !shown && kind.Watch != 0 && kind.State == protocol.Established && kind.Message == "" {
			status.Kinds = append(status.Kinds, protocol.KindStatus{Role: protocol.Reads, Kind: kind})
		}
	}
}
