package syncer

import (
	"reflect"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
)

// setStatus puts status on parent and reports true, unless writing it would change nothing.
func (p *pass) setStatus(parent *unstructured.Unstructured, status map[string]any) bool {
	current := parent.Object["status"]
	if reflect.DeepEqual(current, status) || p.isSettled(topic{parent.GetUID(), "status"}, digestOf(p.parentKind.Generation, status, current)) {
		return false
	}
	parent.Object["status"] = status
	return true
}

// statusStored notes what the server made of a status, if it pruned or defaulted any of it.
func (p *pass) statusStored(parent *unstructured.Unstructured, sent map[string]any) {
	if stored := parent.Object["status"]; !reflect.DeepEqual(stored, sent) {
		p.settled.Put(topic{parent.GetUID(), "status"}, digestOf(p.parentKind.Generation, sent, stored), 0)
	}
}
