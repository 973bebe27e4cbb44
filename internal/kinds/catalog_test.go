package kinds_test

import (
	"testing"

	"github.com/crdbus/crdbus/internal/bus"
	"github.com/crdbus/crdbus/internal/kinds"
)

func catalogOf(records ...bus.Kind) *kinds.Catalog {
	catalog := &kinds.Catalog{}
	catalog.Replace(bus.Catalog{Pulse: bus.Pulse{Catalog: bus.Stamp{Epoch: 1, Count: 1}}, Kinds: records})
	return catalog
}

func record(version, resource, kind string, state bus.State, reason bus.Reason) bus.Kind {
	return bus.Kind{KindID: bus.KindID{Group: "g", Version: version, Resource: resource}, Kind: kind, Condition: bus.Condition{State: state, Reason: reason}}
}

func TestAKindIsAbsentOnlyWhenThatIsKnown(t *testing.T) {
	established := record("v1", "gates", "Gateway", bus.Established, "")
	for name, test := range map[string]struct {
		catalog  *kinds.Catalog
		state    bus.State
		resource string
	}{
		"no watcher yet":     {&kinds.Catalog{}, bus.Unknown, "gateways"},
		"not installed":      {catalogOf(), bus.Absent, "gateways"},
		"CRDs not watched":   {catalogOf(bus.Kind{Condition: bus.Condition{State: bus.Unknown}}), bus.Unknown, "gateways"},
		"discovery failed":   {catalogOf(record("v1", "", "", bus.Unknown, bus.ReasonUnreachable)), bus.Unknown, "gateways"},
		"only other version": {catalogOf(record("v2", "gates", "Gateway", bus.Established, "")), bus.Unavailable, "gates"},
		"a rival for the name": {
			catalogOf(record("v1", "rivals", "Gateway", bus.Pending, bus.ReasonNotEstablished), established), bus.Established, "gates",
		},
	} {
		got := test.catalog.Lookup(bus.Ref{Group: "g", Version: "v1", Kind: "Gateway"})
		if got.State != test.state || got.Resource != test.resource {
			t.Errorf("%s: got %s %s, want %s %s", name, got.State, got.Resource, test.state, test.resource)
		}
	}
}

func TestAMissedChangeLeavesTheCatalogBehind(t *testing.T) {
	catalog := catalogOf()
	if !catalog.Apply(bus.KindEvent{Kind: record("v1", "as", "A", bus.Established, ""), Epoch: 1, Revision: 2}) || catalog.Behind() {
		t.Fatal("the next change was not taken")
	}
	if catalog.Apply(bus.KindEvent{Kind: record("v1", "bs", "B", bus.Established, ""), Epoch: 1, Revision: 4}) || !catalog.Behind() {
		t.Fatal("a change after a gap was taken")
	}
	catalog.Replace(bus.Catalog{Pulse: bus.Pulse{Catalog: bus.Stamp{Epoch: 1, Count: 3}}})
	if !catalog.Behind() {
		t.Fatal("a snapshot older than the last change heard of was thought enough")
	}
}
