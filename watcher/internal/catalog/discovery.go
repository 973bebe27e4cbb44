package catalog

import (
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/crdbus/crdbus/internal/kinds"
	"github.com/crdbus/crdbus/internal/protocol"
)

// Discovery is the result of one round of discovery, which is how the catalog learns of built-in
// and aggregated kinds. Its zero value has found nothing.
type Discovery struct {
	began       time.Time
	groups      map[string][]protocol.Kind
	unwatchable sets.Set[protocol.KindID]
}

// NewDiscovery reads the resources that a round found, and the group versions that did not answer.
func NewDiscovery(began time.Time, lists []*metav1.APIResourceList, failed map[schema.GroupVersion]error) Discovery {
	d := Discovery{began: began, groups: map[string][]protocol.Kind{}, unwatchable: sets.New[protocol.KindID]()}
	for _, list := range lists {
		d.add(list)
	}
	for gv, cause := range failed {
		d.groups[gv.Group] = append(d.groups[gv.Group], protocol.Kind{
			KindID:    protocol.KindID{Group: gv.Group, Version: gv.Version},
			Condition: protocol.Condition{State: protocol.Unknown, Reason: protocol.ReasonUnreachable, Message: "discovery failed: " + cause.Error()},
		})
	}
	return d
}

func (d Discovery) add(list *metav1.APIResourceList) {
	gv, err := schema.ParseGroupVersion(list.GroupVersion)
	if err != nil {
		return
	}
	for _, resource := range list.APIResources {
		if isSubresource := strings.Contains(resource.Name, "/"); isSubresource {
			continue
		}
		kind := protocol.Kind{
			KindID: protocol.KindID{Group: gv.Group, Version: gv.Version, Resource: resource.Name},
			Kind:   resource.Kind, Namespaced: resource.Namespaced, Condition: kinds.Established(),
			HasStatus: slices.ContainsFunc(list.APIResources, func(r metav1.APIResource) bool { return r.Name == resource.Name+"/status" }),
		}
		d.groups[gv.Group] = append(d.groups[gv.Group], kind)
		if !slices.Contains(resource.Verbs, "list") || !slices.Contains(resource.Verbs, "watch") {
			d.unwatchable.Insert(kind.KindID)
		}
	}
}
