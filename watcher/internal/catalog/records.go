package catalog

import (
	"cmp"
	"maps"
	"reflect"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/crdbus/crdbus/internal/kinds"
	"github.com/crdbus/crdbus/internal/protocol"
)

// groupRecords holds the records of one API group.
type groupRecords []protocol.Kind

// get returns the zero Kind if there is no such record.
func (g groupRecords) get(id protocol.KindID) (_ protocol.Kind, found bool) {
	if i := slices.IndexFunc(g, func(k protocol.Kind) bool { return k.KindID == id }); i >= 0 {
		return g[i], true
	}
	return protocol.Kind{}, false
}

// groupChange is the work of bringing one API group up to date.
type groupChange struct {
	now time.Time
	// before has the records as they were published, and after has them as they should be.
	before, after groupRecords
	// wanted has the usable kinds that the demand names.
	wanted  map[protocol.KindID]need
	actions *Actions
}

// refresh brings the watches and records of some groups in line with the cluster and the demand.
// A group is the unit of work because a reference can only resolve to a kind of its own group.
func (c *Catalog) refresh(now time.Time, groups ...string) (actions Actions) {
	for _, group := range groups {
		change := &groupChange{now: now, before: c.records.Group(group), after: c.cluster.records(group), actions: &actions}
		change.wanted = resolve(c.wants[group], change.after)
		c.watches.adjust(change, &c.cluster)
		for i := range change.after {
			c.addWatchState(change, &change.after[i])
		}
		c.removeRecords(change)
		c.updateRecords(change)
		c.updateMissing(change, group)
	}
	return actions
}

// addWatchState amends a record, which so far says what the cluster does, by what its watch found.
func (c *Catalog) addWatchState(change *groupChange, record *protocol.Kind) {
	w := c.watches.byKind[record.KindID]
	if w == nil {
		if change.wanted[record.KindID].required && !c.cluster.isWatchable(*record) {
			record.Condition = protocol.Condition{
				State: protocol.Unavailable, Reason: protocol.ReasonNotWatchable, Message: "the API server cannot list and watch it",
			}
		}
		return
	}
	if w.optional && w.state() != serving {
		return // Its readers ask the API server meanwhile, so nothing is wrong with the kind.
	}
	switch w.state() {
	case serving:
		record.Watch = w.number
		record.Paths = w.paths
		record.Message = cmp.Or(w.condition.Message, record.Message)
	case stalled:
		record.Condition = w.condition
	case starting:
		// A kind that was usable stays so, because most first lists take only a moment.
		if old, _ := change.before.get(record.KindID); !old.State.Usable() || old.UID != record.UID {
			record.Condition = kinds.Listing()
		}
	}
}

// removeRecords removes the records of kinds that are gone. A kind whose CRD was replaced by
// another of the same name is removed too, and then added again by updateRecords. One that was
// known only through discovery has not gone when its CRD turns up.
func (c *Catalog) removeRecords(change *groupChange) {
	for _, old := range change.before {
		if record, found := change.after.get(old.KindID); found && (record.UID == old.UID || old.UID == "") {
			continue
		}
		event := c.Event(old)
		event.Removed = true
		event.Watch = 0
		event.Paths = nil
		event.Since = change.now.UTC()
		event.Condition = whyRemoved(old.KindID, change.after)
		c.missing[old.KindID] = event.Kind
		c.commit(change, event)
	}
}

// whyRemoved gives the condition that a kind has without a record of its own.
func whyRemoved(id protocol.KindID, group groupRecords) protocol.Condition {
	others := slices.DeleteFunc(slices.Clone(group), func(k protocol.Kind) bool { return k.KindID == id })
	if failure, failed := others.get(protocol.KindID{Group: id.Group, Version: id.Version}); failed {
		return failure.Condition
	}
	missing, _ := kinds.Find(others, id.Ref())
	return missing.Condition
}

// updateRecords commits the records that are new or different.
func (c *Catalog) updateRecords(change *groupChange) {
	for _, record := range change.after {
		old, _ := change.before.get(record.KindID)
		record.Since = old.Since
		if old.UID != record.UID || old.State != record.State || old.Reason != record.Reason {
			record.Since = change.now.UTC()
		} else if record.Reason == protocol.ReasonUnreachable || record.Reason == protocol.ReasonConversionFailing {
			// The text of a network error differs with each attempt, which is no news.
			record.Message = old.Message
		}
		if !reflect.DeepEqual(old, record) {
			c.commit(change, c.Event(record))
		}
	}
}

// commit gives an event the next revision, and applies it to the records.
func (c *Catalog) commit(change *groupChange, event protocol.KindEvent) {
	event.Revision = c.records.Revision().Count + 1
	c.records.Apply(event)
	change.actions.Events = append(change.actions.Events, event)
}

// updateMissing makes events for the wanted kinds that have no record. The other roles can work
// out such a kind's condition from the catalog, but someone who only reads the feed cannot.
func (c *Catalog) updateMissing(change *groupChange, group string) {
	stillMissing := sets.New[protocol.KindID]()
	for _, want := range c.wants[group] {
		if _, found := kinds.Find(change.after, want.Ref); found || want.Optional {
			continue
		}
		kind := c.records.Lookup(want.Ref)
		stillMissing.Insert(kind.KindID)
		if c.missing[kind.KindID].Condition != kind.Condition {
			kind.Since = change.now.UTC()
			c.missing[kind.KindID] = kind
			change.actions.Events = append(change.actions.Events, c.Event(kind))
		}
	}
	maps.DeleteFunc(c.missing, func(id protocol.KindID, _ protocol.Kind) bool { return id.Group == group && !stillMissing.Has(id) })
}
