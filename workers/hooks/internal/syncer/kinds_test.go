package syncer

import (
	"testing"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/workers"
)

func TestKindsWhoseStatusKubernetesKeepsAreBuiltIn(t *testing.T) {
	for name, want := range map[string]bool{
		"Deployment.v1.apps":                               true,
		"APIService.v1.apiregistration.k8s.io":             true,
		"CustomResourceDefinition.v1.apiextensions.k8s.io": true,
		"Gateway.v1.gateway.networking.k8s.io":             false,
	} {
		gvk, _ := schema.ParseKindArg(name)
		if got := builtIn(workers.Kind{GroupVersionKind: *gvk}); got != want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}
