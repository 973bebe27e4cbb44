package workers

import (
	"slices"

	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/crdbus/crdbus/internal/protocol"
)

// coreFields are the selectable fields of built-in kinds whose value is the text at their own path.
// Only the API server can answer for the others, or say which exist in its version.
var coreFields = map[string][]string{
	"pods":       {"spec.nodeName", "spec.restartPolicy", "spec.schedulerName", "spec.serviceAccountName", "status.phase", "status.nominatedNodeName"},
	"services":   {"spec.clusterIP", "spec.type"},
	"namespaces": {"status.phase"},
	"events": {
		"involvedObject.kind", "involvedObject.namespace", "involvedObject.name", "involvedObject.uid", "involvedObject.apiVersion",
		"involvedObject.resourceVersion", "involvedObject.fieldPath", "reason", "reportingComponent", "type",
	},
}

// watcherSelects reports whether the watcher selects by a field exactly as the API server does.
func watcherSelects(kind protocol.Kind, field string) bool {
	return field == "metadata.name" || (field == "metadata.namespace" && kind.Namespaced) ||
		slices.Contains(kind.Selectable, field) || (kind.Group == "" && slices.Contains(coreFields[kind.Resource], field))
}

// selectsNothing finds the selectors that match no object, whose text would match all.
func selectsNothing(byLabel labels.Selector, byField fields.Selector) bool {
	if byLabel != nil {
		if _, selects := byLabel.Requirements(); !selects {
			return true
		}
	}
	return byField != nil && !byField.Empty() && len(byField.Requirements()) == 0
}
