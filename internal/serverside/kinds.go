package serverside

import (
	"strings"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/client-go/kubernetes/scheme"
)

// The names of the CustomResourceDefinition kind.
var (
	CRDKind     = apiextensionsv1.Kind("CustomResourceDefinition")
	CRDResource = apiextensionsv1.SchemeGroupVersion.WithResource("customresourcedefinitions")
)

// IsBuiltIn reports whether no CRD can add to the group.
func IsBuiltIn(group string) bool {
	return !strings.Contains(group, ".") || group == CRDKind.Group || group == "apiregistration.k8s.io" || scheme.Scheme.IsGroupRegistered(group)
}
