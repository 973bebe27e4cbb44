package watcher

import (
	"context"
	"encoding/json"
	"strings"

	"github.com/tidwall/gjson"
	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/internal/document"
	"github.com/crdbus/crdbus/internal/kinds"
	"github.com/crdbus/crdbus/internal/protocol"
)

var crdKind = protocol.KindID{Group: apiextensionsv1.GroupName, Version: "v1", Resource: "customresourcedefinitions"}

// crdOutline leaves out the schemas, which are nearly all of a CRD.
const crdOutline = `{"metadata":metadata.{name,uid,resourceVersion,generation,deletionTimestamp},` +
	`"spec":spec.{group,names,scope,"versions":versions.#.{name,served,subresources,selectableFields}},"status":status.{conditions}}`

// watchCRDs calls tried once the CRDs have been listed, or could not be.
func (l *leader) watchCRDs(ctx context.Context, tried func()) {
	s := newStore(crdKind, func(event protocol.Event, doc document.Document) string {
		crd := &apiextensionsv1.CustomResourceDefinition{}
		if err := json.Unmarshal([]byte(doc), crd); err != nil {
			l.log.Error("cannot read a CRD", "name", event.Object.Name, "error", err)
			return ""
		}
		l.setCRD(ctx, crd, event.Type == protocol.Deleted)
		return ""
	})
	s.announcing = true
	r := l.newReflector(s, func(condition protocol.Condition) {
		if condition == listing {
			return
		}
		defer tried()
		trouble := protocol.Condition{}
		if condition != healthy {
			trouble = protocol.Condition{State: protocol.Unknown, Reason: condition.Reason, Message: "CRDs: " + condition.Message}
			if l.throttle.Allow("crds") {
				l.log.Warn("cannot watch CRDs; retrying", "error", condition.Message)
			}
		}
		l.mu.Lock()
		defer l.mu.Unlock()
		l.crdTrouble = trouble
		l.refresh(ctx, "")
	})
	r.keep = func(raw string) document.Document { return document.Document(gjson.Get(raw, crdOutline).Raw) }
	r.run(ctx)
}

func (l *leader) setCRD(ctx context.Context, crd *apiextensionsv1.CustomResourceDefinition, deleted bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	group := crd.Spec.Group
	l.custom.Insert(schema.GroupResource{Group: group, Resource: crd.Spec.Names.Plural})
	if l.crds[group] == nil {
		l.crds[group] = map[string]*apiextensionsv1.CustomResourceDefinition{}
	}
	l.crds[group][crd.Name] = crd
	if deleted {
		if delete(l.crds[group], crd.Name); len(l.crds[group]) == 0 {
			delete(l.crds, group)
		}
	}
	l.refresh(ctx, group)
}

func (l *leader) crdOf(kind protocol.KindID) *apiextensionsv1.CustomResourceDefinition {
	return l.crds[kind.Group][kind.GroupResource().String()]
}

// kindsOf gives a record for each version of a CRD.
func kindsOf(crd *apiextensionsv1.CustomResourceDefinition) []protocol.Kind {
	condition := healthy
	switch {
	case !apihelpers.IsCRDConditionTrue(crd, apiextensionsv1.Established):
		condition = protocol.Condition{State: protocol.Pending, Reason: protocol.ReasonNotEstablished, Message: "its CRD is not established yet"}
		if apihelpers.IsCRDConditionFalse(crd, apiextensionsv1.NamesAccepted) {
			condition.Message = "its CRD's names were refused: " + apihelpers.FindCRDCondition(crd, apiextensionsv1.NamesAccepted).Message
		}
	case crd.DeletionTimestamp != nil:
		condition = protocol.Condition{State: protocol.Terminating, Message: "its CRD is being deleted, and stays until its objects' finalizers are gone"}
	}
	var served []string
	for _, version := range crd.Spec.Versions {
		if version.Served {
			served = append(served, version.Name)
		}
	}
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
