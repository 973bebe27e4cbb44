package kinds_test

import (
	"testing"

	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/kinds"
	"github.com/crdbus/crdbus/internal/protocol"
)

var gateways = protocol.Ref{Group: "g", Version: "v1", Kind: "Gateway"}

func watched(uid types.UID, generation int64, watch uint64) protocol.Kind {
	kind := record("v1", "gates", "Gateway", protocol.Established, "")
	kind.UID, kind.Generation, kind.Watch = uid, generation, watch
	return kind
}

// hearNewLeader gives a catalog the next snapshot of the second epoch.
func hearNewLeader(catalog *kinds.Catalog, provisional bool, records ...protocol.Kind) protocol.Kind {
	revision := protocol.CatalogRevision{Epoch: 2, Count: catalog.Revision().Count + 1}
	catalog.Replace(protocol.Catalog{Pulse: protocol.Pulse{Catalog: revision}, Kinds: records, Provisional: provisional})
	return catalog.Lookup(gateways)
}

func TestAProvisionalCatalogTakesNoKindBack(t *testing.T) {
	notEstablished := watched("b", 2, 0)
	notEstablished.Condition = protocol.Condition{State: protocol.Pending, Reason: protocol.ReasonNotEstablished}
	for name, lagging := range map[string][]protocol.Kind{
		"no record":        nil,
		"not established":  {notEstablished},
		"an older spec":    {watched("b", 1, 9)},
		"another CRD":      {watched("a", 5, 9)},
		"failed discovery": {record("v1", "", "", protocol.Unknown, protocol.ReasonUnreachable)},
	} {
		catalog := catalogOf(watched("b", 2, 3))
		for range 2 {
			if got := hearNewLeader(catalog, true, lagging...); got.State != protocol.Established || got.UID != "b" || got.Generation != 2 || got.Watch != 0 {
				t.Errorf("%s: got %+v", name, got)
			}
		}
		if got := hearNewLeader(catalog, true, watched("b", 2, 9)); got.Watch != 9 {
			t.Errorf("%s: once the leader has caught up, got %+v", name, got)
		}
		if got := hearNewLeader(catalog, false); got.State != protocol.Absent {
			t.Errorf("%s: once the leader is sure, got %+v", name, got)
		}
	}
}

func TestAProvisionalCatalogBringsNewKindsButNoDeletedOne(t *testing.T) {
	catalog := catalogOf(watched("a", 1, 3))
	catalog.Apply(protocol.KindEvent{Kind: watched("a", 1, 0), Removed: true, Epoch: 1, Revision: 2})
	if got := hearNewLeader(catalog, true, watched("a", 1, 9)); got.State != protocol.Absent {
		t.Errorf("the deleted CRD gave %+v", got)
	}
	if got := hearNewLeader(catalog, true, watched("b", 1, 9)); got.Watch != 9 {
		t.Errorf("a new CRD gave %+v", got)
	}
}
