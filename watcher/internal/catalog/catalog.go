// Package catalog decides what each kind's record says, and which kinds are watched. It is pure:
// it takes CRDs, discovery, demand, the watches' reports and the time, and returns Actions. It
// guarantees:
//
//   - Every change of a record is one event, and the events' revisions rise by one.
//   - An input that changes nothing gives no action.
//   - A kind has one watch, however many controllers want it, and only while it is usable.
//   - A record names a watch only while that watch serves.
//   - An optional want never changes a kind's state, and holds up no standby.
//   - A kind is Absent only when the CRDs and discovery both show that.
package catalog

import (
	"maps"
	"slices"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/crdbus/crdbus/internal/kinds"
	"github.com/crdbus/crdbus/internal/protocol"
)

// Actions is what must be done after an input, in the order of its fields. The events come last so
// that what they say is true by the time that anyone hears it.
type Actions struct {
	Stop     []Stop
	SetPaths []SetPaths
	// SchemaChanged has the numbers of the watches whose CRD has a new spec.
	SchemaChanged []uint64
	Start         []Start
	Events        []protocol.KindEvent
}

// Start asks for a new watch.
type Start struct {
	// Watch is the watch's number, which is never used again.
	Watch uint64
	Kind  protocol.Kind
	Paths []string
	// JustInstalled says that the kind was not served a moment ago, so all its objects are new.
	JustInstalled bool
	// Since, unless zero, is the resourceVersion to which the watch's history should reach back.
	Since uint64
}

// Stop ends a watch.
type Stop struct {
	Watch uint64
	// KindGone says that the kind's CRD was deleted, and its objects with it.
	KindGone bool
}

// SetPaths changes the fields that a watch's events carry.
type SetPaths struct {
	Watch uint64
	Paths []string
}

// Catalog holds the kind records. It outlasts terms, so its events carry no epoch. It is not safe for concurrent use.
type Catalog struct {
	cluster cluster
	watches watches

	demand protocol.DemandID
	// wants holds the demand by API group.
	wants wantsByGroup

	records kinds.Catalog
	// missing holds the last event's content for each kind that is wanted and has no record.
	missing map[protocol.KindID]protocol.Kind
}

// New makes an empty catalog.
func New() *Catalog {
	return &Catalog{
		records: kinds.Empty(),
		cluster: newCluster(),
		watches: watches{byKind: map[protocol.KindID]*watch{}, restsUntil: map[protocol.KindID]time.Time{}},
		missing: map[protocol.KindID]protocol.Kind{},
	}
}

// SetCRD takes a CRD that was added or modified.
func (c *Catalog) SetCRD(crd *apiextensionsv1.CustomResourceDefinition, now time.Time) Actions {
	c.cluster.setCRD(crd)
	return c.refresh(now, crd.Spec.Group)
}

// DeleteCRD takes a CRD that was deleted.
func (c *Catalog) DeleteCRD(crd *apiextensionsv1.CustomResourceDefinition, now time.Time) Actions {
	c.cluster.deleteCRD(crd, now)
	return c.refresh(now, crd.Spec.Group)
}

// ReportCRDWatch takes the condition of the watch of the CRDs. While that watch fails, a kind with
// no record is Unknown instead of Absent.
func (c *Catalog) ReportCRDWatch(condition protocol.Condition, now time.Time) Actions {
	awaited := c.cluster.awaitsCRDs()
	c.cluster.reportCRDWatch(condition)
	if awaited != c.cluster.awaitsCRDs() {
		return c.refreshAll(now)
	}
	return c.refresh(now, "")
}

// SetDiscovery replaces what discovery last found.
func (c *Catalog) SetDiscovery(discovery Discovery, now time.Time) Actions {
	c.cluster.setDiscovery(discovery)
	return c.refreshAll(now)
}

func (c *Catalog) refreshAll(now time.Time) Actions {
	groups := c.cluster.groups().Union(sets.KeySet(c.wants))
	for _, kind := range c.records.All() {
		groups.Insert(kind.Group)
	}
	return c.refresh(now, sets.List(groups)...)
}

// SetDemand replaces the wanted kinds, or adds to them if the demand is partial. It ignores a demand
// that is older than the last.
func (c *Catalog) SetDemand(demand protocol.Demand, now time.Time) Actions {
	if demand.ID.Compare(c.demand) < 0 {
		return Actions{}
	}
	before := c.wants
	c.demand = demand.ID
	c.wants = wantsByGroup{}
	if demand.Partial {
		for _, wants := range before {
			c.wants.add(wants)
		}
	}
	c.wants.add(demand.Wants)
	return c.refresh(now, c.wants.groupsThatDiffer(before)...)
}

// ReportWatch takes the condition that a watch has found. It ignores a watch that has been stopped.
func (c *Catalog) ReportWatch(kind protocol.KindID, number uint64, condition protocol.Condition, now time.Time) Actions {
	w := c.watches.byKind[kind]
	if w == nil || w.number != number || w.condition == condition {
		return Actions{}
	}
	w.condition = condition
	w.hasServed = w.hasServed || w.state() == serving
	return c.refresh(now, kind.Group)
}

// Tick stops the watches that nobody has wanted for a while, and starts those whose rest is over.
func (c *Catalog) Tick(now time.Time) Actions {
	groups := sets.New[string]()
	for kind, w := range c.watches.byKind {
		if w.isAbandoned(now) {
			groups.Insert(kind.Group)
		}
	}
	for kind, until := range c.watches.restsUntil {
		if now.After(until) {
			delete(c.watches.restsUntil, kind)
			groups.Insert(kind.Group)
		}
	}
	return c.refresh(now, sets.List(groups)...)
}

// Listing names the resources whose first lists are worth waiting for.
func (c *Catalog) Listing(now time.Time) []string {
	var resources []string
	for kind, w := range c.watches.byKind {
		if !w.optional && w.isListing(now) {
			resources = append(resources, kind.GroupResource().String())
		}
	}
	slices.Sort(resources)
	return resources
}

// Demand names the demand that the watches follow.
func (c *Catalog) Demand() protocol.DemandID { return c.demand }

// WantsGroup reports whether the demand names a kind of an API group.
func (c *Catalog) WantsGroup(group string) bool { return len(c.wants[group]) > 0 }

// Records returns every record.
func (c *Catalog) Records() []protocol.Kind { return c.records.All() }

// Missing describes the kinds that are wanted and have no record, such as absent ones.
func (c *Catalog) Missing() []protocol.Kind { return slices.Collect(maps.Values(c.missing)) }

// Event makes an event that repeats a record and has no revision.
func (c *Catalog) Event(kind protocol.Kind) protocol.KindEvent {
	return protocol.KindEvent{Type: protocol.Lifecycle, Kind: kind}
}
