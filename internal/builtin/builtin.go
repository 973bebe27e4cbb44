// Package builtin tells Kubernetes's own kinds from custom ones. Its answers never depend on what a
// program has added to client-go's global scheme.
package builtin

import (
	"strings"
	"sync"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/kubernetes/scheme"
)

// Types has the Go types of the built-in kinds. It must not be changed.
var Types = sync.OnceValue(func() *runtime.Scheme {
	types := runtime.NewScheme()
	utilruntime.Must(scheme.AddToScheme(types))
	return types
})

// IsGroup reports whether no CRD can add to a group.
func IsGroup(group string) bool {
	return !strings.Contains(group, ".") || isOutsideClientGo(group) || Types().IsGroupRegistered(group)
}

// IsKnownVersion reports whether a version is built in, and no newer than this build's client-go.
func IsKnownVersion(version schema.GroupVersion) bool {
	return isOutsideClientGo(version.Group) || Types().IsVersionRegistered(version)
}

// isOutsideClientGo names the two groups that the API server has and client-go lacks.
func isOutsideClientGo(group string) bool {
	return group == "apiextensions.k8s.io" || group == "apiregistration.k8s.io"
}
