package catalog

import (
	"maps"
	"slices"
	"strings"
	"time"

	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/crdbus/crdbus/internal/builtin"
	"github.com/crdbus/crdbus/internal/kinds"
	"github.com/crdbus/crdbus/internal/protocol"
)

// cluster is what the API server says of its kinds, through CRDs and through discovery.
type cluster struct {
	// crds holds the CRDs by API group and then by name.
	crds map[string]map[string]*apiextensionsv1.CustomResourceDefinition
	// crdFailure is zero unless the CRDs cannot be watched.
	crdFailure protocol.Condition
	// crdsSettled says that the CRDs have been listed, or that trying again will not help.
	crdsSettled bool
	// deleted says when each resource lost its CRD, until discovery can be trusted to know of that.
	deleted   map[schema.GroupResource]time.Time
	discovery Discovery
}

// discoveryLag is how long discovery may go on listing a kind after its CRD is deleted. What it lists
// later than that is served by an aggregated API.
const discoveryLag = 5 * time.Second

func newCluster() cluster {
	return cluster{crds: map[string]map[string]*apiextensionsv1.CustomResourceDefinition{}, deleted: map[schema.GroupResource]time.Time{}}
}

func (c *cluster) setCRD(crd *apiextensionsv1.CustomResourceDefinition) {
	group := crd.Spec.Group
	if c.crds[group] == nil {
		c.crds[group] = map[string]*apiextensionsv1.CustomResourceDefinition{}
	}
	c.crds[group][crd.Name] = crd
}

func (c *cluster) deleteCRD(crd *apiextensionsv1.CustomResourceDefinition, now time.Time) {
	group := crd.Spec.Group
	c.deleted[schema.GroupResource{Group: group, Resource: crd.Spec.Names.Plural}] = now
	delete(c.crds[group], crd.Name)
	if len(c.crds[group]) == 0 {
		delete(c.crds, group)
	}
}

func (c *cluster) setDiscovery(discovery Discovery) {
	c.discovery = discovery
	maps.DeleteFunc(c.deleted, func(_ schema.GroupResource, at time.Time) bool { return discovery.began.Sub(at) > discoveryLag })
}

func (c *cluster) reportCRDWatch(condition protocol.Condition) {
	c.crdsSettled = c.crdsSettled || condition.State != protocol.Unknown
	c.crdFailure = protocol.Condition{}
	if condition.State != protocol.Established {
		c.crdFailure = protocol.Condition{State: protocol.Unknown, Reason: condition.Reason, Message: "CRDs: " + condition.Message}
	}
}

// awaitsCRDs reports whether the first list of the CRDs is failing for now. Discovery cannot stand in for it:
// a kind without its CRD's UID would pass for another one, and the dispatcher would drop its position.
func (c *cluster) awaitsCRDs() bool { return !c.crdsSettled && c.crdFailure.State != "" }

// crdUID is empty if the kind has no CRD.
func (c *cluster) crdUID(kind protocol.KindID) types.UID {
	if crd := c.crds[kind.Group][kind.GroupResource().String()]; crd != nil {
		return crd.UID
	}
	return ""
}

// isWatchable reports whether the API server can list and watch a kind. It can for every CRD.
func (c *cluster) isWatchable(record protocol.Kind) bool {
	return record.UID != "" || !c.discovery.unwatchable.Has(record.KindID)
}

func (c *cluster) groups() sets.Set[string] {
	return sets.KeySet(c.crds).Union(sets.KeySet(c.discovery.groups)).Insert("")
}

// records describes the kinds of one API group.
func (c *cluster) records(group string) groupRecords {
	var records groupRecords
	for _, name := range slices.Sorted(maps.Keys(c.crds[group])) {
		records = append(records, recordsOfCRD(c.crds[group][name])...)
	}
	if c.awaitsCRDs() && !builtin.IsGroup(group) {
		return records
	}
	for _, kind := range c.discovery.groups[group] {
		if _, deleted := c.deleted[kind.GroupResource()]; !deleted && c.crdUID(kind.KindID) == "" {
			records = append(records, kind)
		}
	}
	if group == "" && c.crdFailure.State != "" {
		records = append(records, protocol.Kind{Condition: c.crdFailure})
	}
	return records
}

// recordsOfCRD gives a record for each version of a CRD.
func recordsOfCRD(crd *apiextensionsv1.CustomResourceDefinition) []protocol.Kind {
	var served []string
	for _, version := range crd.Spec.Versions {
		if version.Served {
			served = append(served, version.Name)
		}
	}
	condition := conditionOfCRD(crd)
	records := make([]protocol.Kind, 0, len(crd.Spec.Versions))
	for _, version := range crd.Spec.Versions {
		kind := protocol.Kind{
			KindID: protocol.KindID{Group: crd.Spec.Group, Version: version.Name, Resource: crd.Spec.Names.Plural},
			Kind:   crd.Spec.Names.Kind, UID: crd.UID, Generation: crd.Generation, Condition: condition,
			Namespaced: crd.Spec.Scope == apiextensionsv1.NamespaceScoped,
			HasStatus:  version.Subresources != nil && version.Subresources.Status != nil,
		}
		for _, field := range version.SelectableFields {
			kind.Selectable = append(kind.Selectable, strings.TrimPrefix(field.JSONPath, "."))
		}
		if !version.Served {
			kind.Condition = kinds.NotServed(version.Name, served)
		}
		records = append(records, kind)
	}
	return records
}

func conditionOfCRD(crd *apiextensionsv1.CustomResourceDefinition) protocol.Condition {
	switch {
	case !apihelpers.IsCRDConditionTrue(crd, apiextensionsv1.Established):
		message := "its CRD is not established yet"
		if apihelpers.IsCRDConditionFalse(crd, apiextensionsv1.NamesAccepted) {
			message = "its CRD's names were refused: " + apihelpers.FindCRDCondition(crd, apiextensionsv1.NamesAccepted).Message
		}
		return protocol.Condition{State: protocol.Pending, Reason: protocol.ReasonNotEstablished, Message: message}
	case crd.DeletionTimestamp != nil:
		return protocol.Condition{State: protocol.Terminating, Message: "its CRD is being deleted, and stays until its objects' finalizers are gone"}
	default:
		return kinds.Established()
	}
}
