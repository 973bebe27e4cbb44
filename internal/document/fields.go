package document

import (
	"slices"

	"github.com/crdbus/crdbus/internal/protocol"
)

// The fields that selectors can use on nearly every kind.
const (
	NameField      = "metadata.name"
	NamespaceField = "metadata.namespace"
)

// selectorField says how the API server computes the value that a field selector compares.
type selectorField struct {
	// paths are in gjson's syntax. The first that has a value gives the field's.
	paths []string
	// unset is the value when none has. The API server compares Go values, whose false and 0 JSON omits.
	unset string
}

func (f selectorField) valueIn(d Document) string {
	for _, path := range f.paths {
		if value := d.scalar(path); value != "" {
			return value
		}
	}
	return f.unset
}

// builtInKind lists the fields, besides the name, by which the API server selects a built-in kind.
type builtInKind struct {
	group, kind, resource string
	// plain fields are the text at their own path.
	plain    []string
	computed map[string]selectorField
}

// builtInKinds has every built-in kind that is not selected by exactly its name and namespace. In
// the source of Kubernetes, each API group's conversion.go has the names, and each kind's GetAttrs
// the values.
var builtInKinds = []builtInKind{
	{
		kind: "Pod", resource: "pods",
		plain: []string{
			NamespaceField, "spec.nodeName", "spec.restartPolicy", "spec.schedulerName", "spec.serviceAccountName",
			"status.phase", "status.nominatedNodeName",
		},
		computed: map[string]selectorField{
			"spec.host":        {paths: []string{"spec.nodeName"}},
			"spec.hostNetwork": {paths: []string{"spec.hostNetwork"}, unset: "false"},
			"status.podIP":     {paths: []string{"status.podIPs.0.ip"}},
			"status.podIPs":    {}, // The API server accepts this name, but gives it no value.
		},
	},
	{
		kind: "Node", resource: "nodes",
		computed: map[string]selectorField{"spec.unschedulable": {paths: []string{"spec.unschedulable"}, unset: "false"}},
	},
	{kind: "ReplicationController", resource: "replicationcontrollers", plain: []string{NamespaceField, "status.replicas"}},
	{kind: "Namespace", resource: "namespaces", plain: []string{"status.phase"}},
	{kind: "Secret", resource: "secrets", plain: []string{NamespaceField, "type"}},
	{kind: "Service", resource: "services", plain: []string{NamespaceField, "spec.clusterIP", "spec.type"}},
	{
		kind: "Event", resource: "events",
		plain: []string{
			NamespaceField, "involvedObject.kind", "involvedObject.namespace", "involvedObject.name", "involvedObject.uid",
			"involvedObject.apiVersion", "involvedObject.resourceVersion", "involvedObject.fieldPath", "reason", "reportingComponent", "type",
		},
		computed: map[string]selectorField{"source": {paths: []string{"source.component", "reportingComponent"}}},
	},
	{
		group: "events.k8s.io", kind: "Event", resource: "events",
		plain: []string{
			NamespaceField, "regarding.kind", "regarding.namespace", "regarding.name", "regarding.uid",
			"regarding.apiVersion", "regarding.resourceVersion", "regarding.fieldPath", "reason", "reportingController", "type",
		},
	},
	{
		group: "batch", kind: "Job", resource: "jobs", plain: []string{NamespaceField},
		computed: map[string]selectorField{"status.successful": {paths: []string{"status.succeeded"}, unset: "0"}},
	},
	{group: "certificates.k8s.io", kind: "CertificateSigningRequest", resource: "certificatesigningrequests", plain: []string{"spec.signerName"}},
	{group: "certificates.k8s.io", kind: "ClusterTrustBundle", resource: "clustertrustbundles", plain: []string{"spec.signerName"}},
	{
		group: "certificates.k8s.io", kind: "PodCertificateRequest", resource: "podcertificaterequests",
		plain: []string{"spec.signerName", "spec.podName", "spec.nodeName"},
	},
	{group: "resource.k8s.io", kind: "ResourceSlice", resource: "resourceslices", plain: []string{"spec.nodeName", "spec.driver", "spec.pool.name"}},
}

// findBuiltIn looks for a kind by its Kind or its plural, whichever is given.
func findBuiltIn(group, kind, resource string) (builtInKind, bool) {
	for _, known := range builtInKinds {
		if known.group == group && (known.kind == kind || known.resource == resource) {
			return known, true
		}
	}
	return builtInKind{}, false
}

func selectorFieldOf(kind protocol.KindID, name string) selectorField {
	known, _ := findBuiltIn(kind.Group, "", kind.Resource)
	if field, computed := known.computed[name]; computed {
		return field
	}
	return selectorField{paths: []string{gjsonPath(name)}}
}

// SelectorValue gives the value that a field selector compares, in an object of the given kind.
func (d Document) SelectorValue(kind protocol.KindID, field string) string {
	return selectorFieldOf(kind, field).valueIn(d)
}

// SelectableFields lists, in order, the fields by which a Matcher selects a kind exactly as the API
// server does. The API server refuses any other, unless the kind belongs to an aggregated API.
func SelectableFields(kind protocol.Kind) []string {
	names := []string{NameField}
	if known, ok := findBuiltIn(kind.Group, kind.Kind, kind.Resource); ok {
		names = append(names, known.plain...)
		for name := range known.computed {
			names = append(names, name)
		}
	} else if custom := kind.UID != ""; kind.Namespaced || !custom {
		names = append(names, NamespaceField)
	}
	names = append(names, kind.Selectable...)
	slices.Sort(names)
	return names
}
