package serverside

import (
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/scheme"
)

func TestAKindInClientGosGlobalSchemeIsStillCustom(t *testing.T) {
	kind := schema.GroupVersionKind{Group: "example.com", Version: "v1", Kind: "Widget"}
	scheme.Scheme.AddKnownTypeWithName(kind, &metav1.PartialObjectMetadata{})
	widget := &unstructured.Unstructured{}
	widget.SetGroupVersionKind(kind)
	if patchType, _, err := threeWayPatch(widget, widget); err != nil || patchType != types.MergePatchType {
		t.Errorf("got a patch of type %s and error %v, but a custom kind takes only a merge patch", patchType, err)
	}
}
