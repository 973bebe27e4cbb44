package syncer

import (
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/crdbus/crdbus/workers/hooks/internal/api"
)

const (
	// ManagerPrefix starts the field manager of crdbus's writes, server-side applies aside.
	ManagerPrefix = "crdbus/"
	// metacontrollerManager is the field manager of Metacontroller's writes.
	metacontrollerManager = "metacontroller"
)

// ForeignWrite is a write that another program made in the role of this controller.
type ForeignWrite struct {
	Manager, Object string
	At              time.Time
}

// noticeForeignWrites looks through the managedFields of what the sync has read for signs that
// another program serves the same controller. It needs no request.
func (p *pass) noticeForeignWrites() {
	for id, live := range p.observed {
		p.noticeWritesTo(id, live, func(manager string, fields map[string]any) bool {
			// Decorators write metadata and status, and may be another program's by right.
			return hasField(fields, "f:metadata", "f:annotations", "f:"+api.LastAppliedAnnotation) || p.runsHooks(manager) && hasContent(fields)
		})
	}
	if p.definition.Kind == api.Composite {
		p.noticeWritesTo(p.parentID(), p.parent, func(manager string, fields map[string]any) bool {
			return p.runsHooks(manager) && hasField(fields, "f:status", "f:observedGeneration")
		})
	}
}

// noticeWritesTo reads the entries as maps, since converting them would slow every sync.
func (p *pass) noticeWritesTo(id childID, object *unstructured.Unstructured, telling func(manager string, fields map[string]any) bool) {
	metadata, _ := object.Object["metadata"].(map[string]any)
	entries, _ := metadata["managedFields"].([]any)
	for _, element := range entries {
		entry, _ := element.(map[string]any)
		manager, _ := entry["manager"].(string)
		fields, _ := entry["fieldsV1"].(map[string]any)
		ours := manager == p.UpdateManager || p.ServerSideApply && manager == p.FieldManager && entry["operation"] == "Apply"
		if ours || !telling(manager, fields) {
			continue
		}
		text, _ := entry["time"].(string)
		if at, err := time.Parse(time.RFC3339, text); err == nil {
			p.supervisor.NoticeForeignWrite(ForeignWrite{Manager: manager, Object: id.String(), At: at})
		}
	}
}

// runsHooks reports whether a field manager is Metacontroller, or an installation of crdbus.
func (c *Cluster) runsHooks(manager string) bool {
	return manager == metacontrollerManager || manager == c.FieldManager || strings.HasPrefix(manager, ManagerPrefix)
}

func hasField(fields map[string]any, path ...string) bool {
	_, found, _ := unstructured.NestedFieldNoCopy(fields, path...)
	return found
}

func hasContent(fields map[string]any) bool {
	for key := range fields {
		if key != "f:metadata" && key != "f:status" {
			return true
		}
	}
	return false
}
