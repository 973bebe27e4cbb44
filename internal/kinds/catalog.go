// Package kinds keeps the watcher's kind records, for the watcher and for those who follow it.
//
// Every role resolves a reference by the same rule. A kind is Absent only when the catalog is known
// to be complete for its group and version; otherwise it is Unknown. A new leader that lags behind
// the last does not take a copy back in time.
package kinds

import (
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/protocol"
)

// Catalog is a set of kind records. Its zero value knows nothing. It is not safe for concurrent use.
type Catalog struct {
	groups map[string][]protocol.Kind
	// revision is how far the records have come, and newest is the highest revision heard of.
	revision, newest protocol.CatalogRevision
	// removed has the UID of the CRD with which each kind was last removed.
	removed map[protocol.KindID]types.UID
}

// Empty makes a catalog that knows that there are no kinds, at the first revision.
func Empty() Catalog {
	return Catalog{groups: map[string][]protocol.Kind{}, revision: protocol.CatalogRevision{Count: 1}}
}

// Revision is the epoch and revision that the catalog has reached.
func (c *Catalog) Revision() protocol.CatalogRevision { return c.revision }

// Behind reports whether a change was missed, so that the whole catalog must be fetched.
func (c *Catalog) Behind() bool { return c.revision.Compare(c.newest) < 0 }

// Hear notes that the watcher has reached a revision.
func (c *Catalog) Hear(revision protocol.CatalogRevision) {
	if revision.Compare(c.newest) > 0 {
		c.newest = revision
	}
}

// Replace takes a whole catalog, unless it is no newer, and reports whether it did.
func (c *Catalog) Replace(snapshot protocol.Catalog) bool {
	if snapshot.Catalog.Compare(c.revision) <= 0 {
		return false
	}
	records := snapshot.Kinds
	if snapshot.Provisional {
		records = c.withoutSetbacks(records)
	}
	c.revision = snapshot.Catalog
	c.groups = map[string][]protocol.Kind{}
	for _, kind := range records {
		c.groups[kind.Group] = append(c.groups[kind.Group], kind)
	}
	return true
}

// Apply takes a change if it is the next one, and reports whether it did.
func (c *Catalog) Apply(event protocol.KindEvent) bool {
	c.Hear(protocol.CatalogRevision{Epoch: event.Epoch, Count: event.Revision})
	if c.groups == nil || event.Epoch != c.revision.Epoch || event.Revision != c.revision.Count+1 {
		return false
	}
	c.revision.Count++
	group := slices.DeleteFunc(c.groups[event.Group], func(k protocol.Kind) bool { return k.KindID == event.KindID })
	if event.Removed {
		c.noteRemoval(event.Kind)
	} else {
		group = append(group, event.Kind)
	}
	c.groups[event.Group] = group
	if len(group) == 0 {
		delete(c.groups, event.Group)
	}
	return true
}

// Group returns a copy of one group's records.
func (c *Catalog) Group(group string) []protocol.Kind { return slices.Clone(c.groups[group]) }

// All returns every record.
func (c *Catalog) All() []protocol.Kind {
	var all []protocol.Kind
	for _, group := range c.groups {
		all = append(all, group...)
	}
	return all
}

// Lookup gives the record for ref, or makes one that says why there is none.
func (c *Catalog) Lookup(ref protocol.Ref) protocol.Kind {
	kind, found := Find(c.groups[ref.Group], ref)
	if found {
		return kind
	}
	if c.groups == nil {
		kind.Condition = protocol.Condition{State: protocol.Unknown, Reason: protocol.ReasonNoWatcher, Message: "no watcher has answered yet"}
	} else if failure, failed := c.failure(ref); failed {
		kind.Condition = failure.Condition
		kind.Since = failure.Since
	}
	return kind
}

// failure finds a record which says that ref's kind may exist unseen, because discovery of its group
// version failed or the CRDs cannot be watched.
func (c *Catalog) failure(ref protocol.Ref) (protocol.Kind, bool) {
	for _, id := range []protocol.KindID{{Group: ref.Group, Version: ref.Version}, {}} {
		group := c.groups[id.Group]
		if i := slices.IndexFunc(group, func(k protocol.Kind) bool { return k.KindID == id }); i >= 0 {
			return group[i], true
		}
	}
	return protocol.Kind{}, false
}

// Find looks for ref among the records of its group. Without one, it describes what is missing.
// A ref with no version matches any that is served.
func Find(group []protocol.Kind, ref protocol.Ref) (kind protocol.Kind, found bool) {
	var served []string
	var sibling *protocol.Kind
	for i := range group {
		k := &group[i]
		if k.Resource == "" || (ref.Kind != k.Kind && ref.Resource != k.Resource) {
			continue
		}
		switch {
		case k.Version != ref.Version && (ref.Version != "" || k.Reason == protocol.ReasonVersionNotServed):
			sibling = k
			if k.Reason != protocol.ReasonVersionNotServed {
				served = append(served, k.Version)
			}
		case !found || kind.Reason == protocol.ReasonNotEstablished:
			// Two CRDs may ask for one Kind. Only one of them is established, and that one counts.
			kind, found = *k, true
		}
	}
	if found {
		return kind, true
	}
	kind = protocol.Kind{KindID: protocol.KindID{Group: ref.Group, Version: ref.Version, Resource: ref.Resource}, Kind: ref.Kind}
	if sibling != nil {
		kind.Resource = sibling.Resource
		kind.Kind = sibling.Kind
		kind.Namespaced = sibling.Namespaced
		kind.Condition = NotServed(ref.Version, served)
		return kind, false
	}
	if kind.Resource == "" {
		kind.Resource = guessPlural(ref.Kind)
	}
	kind.Condition = absence(group, ref)
	return kind, false
}

// absence says why none of a group's records is ref.
func absence(group []protocol.Kind, ref protocol.Ref) protocol.Condition {
	for i := range group {
		if k := &group[i]; k.IsCalled(ref.Resource) {
			return protocol.Condition{State: protocol.Absent, Reason: protocol.ReasonMisnamed, Message: "its plural is " + k.Resource}
		}
		if k := &group[i]; k.IsCalled(ref.Kind) {
			return protocol.Condition{State: protocol.Absent, Reason: protocol.ReasonMisnamed, Message: "its Kind is " + k.Kind}
		}
	}
	message := "its CRD is not installed"
	if !strings.Contains(ref.Group, ".") { // a CRD's group has a dot
		message = "the API server has no such kind"
	}
	return protocol.Condition{State: protocol.Absent, Reason: protocol.ReasonNotInstalled, Message: message}
}

// Established is the condition of a kind that is in working order.
func Established() protocol.Condition { return protocol.Condition{State: protocol.Established} }

// Listing is the condition of a kind whose first list has not yet ended.
func Listing() protocol.Condition {
	return protocol.Condition{State: protocol.Pending, Reason: protocol.ReasonListing, Message: "it is being listed"}
}

// NotServed is the condition of a version that a kind does not serve.
func NotServed(version string, served []string) protocol.Condition {
	message := fmt.Sprintf("version %s is not served", version)
	if len(served) > 0 {
		message += "; served: " + strings.Join(slices.Sorted(slices.Values(served)), ", ")
	}
	return protocol.Condition{State: protocol.Unavailable, Reason: protocol.ReasonVersionNotServed, Message: message}
}

// guessPlural names an absent kind in messages for people. Requests never use it. apimachinery's own
// guess is not used because it turns Gateway into "gatewaies".
func guessPlural(kind string) string {
	name := strings.ToLower(kind)
	endsIn := func(suffixes ...string) bool {
		return slices.ContainsFunc(suffixes, func(s string) bool { return strings.HasSuffix(name, s) })
	}
	switch {
	case endsIn("ss", "us", "as", "x", "ch", "sh"):
		return name + "es"
	case endsIn("s"):
		return name
	case endsIn("y") && !endsIn("ay", "ey", "oy", "uy"):
		return strings.TrimSuffix(name, "y") + "ies"
	}
	return name + "s"
}
