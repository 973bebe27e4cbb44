package kinds_test

import (
	"testing"

	"github.com/crdbus/crdbus/internal/kinds"
	"github.com/crdbus/crdbus/internal/protocol"
)

func catalogOf(records ...protocol.Kind) *kinds.Catalog {
	catalog := &kinds.Catalog{}
	catalog.Replace(protocol.Catalog{Pulse: protocol.Pulse{Catalog: protocol.CatalogRevision{Epoch: 1, Count: 1}}, Kinds: records})
	return catalog
}

func record(version, resource, kind string, state protocol.State, reason protocol.Reason) protocol.Kind {
	return protocol.Kind{KindID: protocol.KindID{Group: "g", Version: version, Resource: resource}, Kind: kind, Condition: protocol.Condition{State: state, Reason: reason}}
}

func TestAKindIsAbsentOnlyWhenThatIsKnown(t *testing.T) {
	established := record("v1", "gates", "Gateway", protocol.Established, "")
	for name, test := range map[string]struct {
		catalog  *kinds.Catalog
		state    protocol.State
		resource string
	}{
		"no watcher yet":     {&kinds.Catalog{}, protocol.Unknown, "gateways"},
		"not installed":      {catalogOf(), protocol.Absent, "gateways"},
		"CRDs not watched":   {catalogOf(protocol.Kind{Condition: protocol.Condition{State: protocol.Unknown}}), protocol.Unknown, "gateways"},
		"discovery failed":   {catalogOf(record("v1", "", "", protocol.Unknown, protocol.ReasonUnreachable)), protocol.Unknown, "gateways"},
		"only other version": {catalogOf(record("v2", "gates", "Gateway", protocol.Established, "")), protocol.Unavailable, "gates"},
		"a rival for the name": {
			catalogOf(record("v1", "rivals", "Gateway", protocol.Pending, protocol.ReasonNotEstablished), established), protocol.Established, "gates",
		},
	} {
		got := test.catalog.Lookup(protocol.Ref{Group: "g", Version: "v1", Kind: "Gateway"})
		if got.State != test.state || got.Resource != test.resource {
			t.Errorf("%s: got %s %s, want %s %s", name, got.State, got.Resource, test.state, test.resource)
		}
	}
}

func TestAMissedChangeLeavesTheCatalogBehind(t *testing.T) {
	catalog := catalogOf()
	if !catalog.Apply(protocol.KindEvent{Kind: record("v1", "as", "A", protocol.Established, ""), Epoch: 1, Revision: 2}) || catalog.Behind() {
		t.Fatal("the next change was not taken")
	}
	if catalog.Apply(protocol.KindEvent{Kind: record("v1", "bs", "B", protocol.Established, ""), Epoch: 1, Revision: 4}) || !catalog.Behind() {
		t.Fatal("a change after a gap was taken")
	}
	catalog.Replace(protocol.Catalog{Pulse: protocol.Pulse{Catalog: protocol.CatalogRevision{Epoch: 1, Count: 3}}})
	if !catalog.Behind() {
		t.Fatal("a snapshot older than the last change heard of was thought enough")
	}
}

func TestAKindThatIsAskedForByTheWrongWordIsNotCalledUninstalled(t *testing.T) {
	catalog := catalogOf(record("v1", "gates", "Gateway", protocol.Established, ""))
	for resource, want := range map[string]protocol.Reason{
		"gateway": protocol.ReasonMisnamed, "Gateway": protocol.ReasonMisnamed, "Gates": protocol.ReasonMisnamed,
		"gates.g": protocol.ReasonMisnamed, "fences": protocol.ReasonNotInstalled,
	} {
		got := catalog.Lookup(protocol.Ref{Group: "g", Version: "v1", Resource: resource})
		if got.State != protocol.Absent || got.Reason != want {
			t.Errorf("%s: got %+v, want %s", resource, got.Condition, want)
		}
	}
}
