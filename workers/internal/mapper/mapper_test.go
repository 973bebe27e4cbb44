package mapper

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/catalog"
)

const group = "example.com"

func served(version, kind, resource string) protocol.Kind {
	return protocol.Kind{KindID: protocol.KindID{Group: group, Version: version, Resource: resource}, Kind: kind, Condition: protocol.Condition{State: protocol.Established}}
}

type fixedWatcher struct {
	protocol.Watcher
	kinds []protocol.Kind
}

func (w fixedWatcher) Catalog(context.Context) (protocol.Catalog, error) {
	return protocol.Catalog{Pulse: protocol.Pulse{Catalog: protocol.CatalogRevision{Epoch: 1, Count: 1}}, Kinds: w.kinds}, nil
}

func TestAKindNamedLikeAListIsNotTakenForOne(t *testing.T) {
	allowLists := served("v1", "AllowList", "allowlists")
	allowLists.Namespaced = true
	mapping, err := Of(allowLists, served("v1", "Allow", "allows")).RESTMapping(schema.GroupKind{Group: group, Kind: "AllowList"})
	if err != nil || mapping.Scope.Name() != meta.RESTScopeNameNamespace {
		t.Errorf("got %+v, %v", mapping, err)
	}
}

func TestTheMapperIsKeptUntilItsSourceMayHaveChanged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		records := catalog.New(fixedWatcher{kinds: []protocol.Kind{served("v1", "Gadget", "gadgets")}})
		go records.Run(t.Context())
		synctest.Wait()
		discoveries := 0
		var missed []string
		m := New(records, func() (meta.RESTMapper, error) {
			discoveries++
			return Of(served("v3", "Widget", "widgets")), nil
		}, func(ref protocol.Ref) { missed = append(missed, ref.Kind) })
		expect := func(kind, wantVersion string, wantDiscoveries int) {
			t.Helper()
			version := ""
			if mapping, err := m.RESTMapping(schema.GroupKind{Group: group, Kind: kind}); err == nil {
				version = mapping.GroupVersionKind.Version
			}
			if version != wantVersion || discoveries != wantDiscoveries {
				t.Fatalf("%s maps to %q after %d discoveries; want %q after %d", kind, version, discoveries, wantVersion, wantDiscoveries)
			}
		}

		expect("WidgetList", "", 0)
		if !slices.Equal(missed, []string{"Widget", "WidgetList"}) {
			t.Errorf("missed %v", missed)
		}
		built := m.byGroup[group]
		expect("GadgetList", "v1", 0)
		if m.byGroup[group] != built {
			t.Error("the mapper was rebuilt though no record changed")
		}

		records.HearKind(protocol.KindEvent{Kind: served("v2beta1", "Widget", "widgets"), Epoch: 1, Revision: 2})
		expect("Widget", "v2beta1", 0)
		records.HearKind(protocol.KindEvent{Kind: served("v1", "Widget", "widgets"), Epoch: 1, Revision: 3})
		expect("Widget", "v1", 0)

		time.Sleep(protocol.PulseSilence)
		expect("Widget", "v3", 1)
		expect("Widget", "v3", 1)
		time.Sleep(DiscoveryLifetime)
		expect("Widget", "v3", 2)
	})
}
