package builtin_test

import (
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/crdbus/crdbus/internal/builtin"
)

func TestOnlyKubernetesOwnGroupsAreBuiltIn(t *testing.T) {
	scheme.Scheme.AddKnownTypeWithName(schema.GroupVersionKind{Group: "example.com", Version: "v1", Kind: "Widget"}, &metav1.PartialObjectMetadata{})
	for group, want := range map[string]bool{
		"": true, "apps": true, "networking.k8s.io": true, "apiregistration.k8s.io": true, "apiextensions.k8s.io": true,
		"gateway.networking.k8s.io": false, "example.com": false,
	} {
		if builtin.IsGroup(group) != want || builtin.IsKnownVersion(schema.GroupVersion{Group: group, Version: "v1"}) != want {
			t.Errorf("%q: want %t", group, want)
		}
	}
	if builtin.IsKnownVersion(schema.GroupVersion{Group: "apps", Version: "v9"}) {
		t.Error("a version from the future is known")
	}
}
