package serverside

import (
	"strings"
	"sync"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/runtime"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/kubernetes/scheme"
)

// The names of the CustomResourceDefinition kind.
var (
	CRDKind     = apiextensionsv1.Kind("CustomResourceDefinition")
	CRDResource = apiextensionsv1.SchemeGroupVersion.WithResource("customresourcedefinitions")
)

// builtInTypes is not client-go's global scheme, because programs add their custom kinds to that.
var builtInTypes = sync.OnceValue(func() *runtime.Scheme {
	types := runtime.NewScheme()
	utilruntime.Must(scheme.AddToScheme(types))
	return types
})

// IsBuiltIn reports whether no CRD can add to the group.
func IsBuiltIn(group string) bool {
	return !strings.Contains(group, ".") || group == CRDKind.Group || group == "apiregistration.k8s.io" || builtInTypes().IsGroupRegistered(group)
}
