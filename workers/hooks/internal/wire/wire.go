// Package wire spells the messages that hooks receive and return.
//
// A reply that decodes is safe to act on: every child is an object with a kind, a name and
// well-formed metadata. An error's text never quotes the reply; see [Error].
package wire

import (
	"encoding/json"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/workers/hooks/internal/api"
)

// Objects maps Kind.apiVersion, then a name, to an object.
type Objects map[string]map[string]map[string]any

// Declare gives the kind its key, which hooks index without a guard.
func (o Objects) Declare(kind schema.GroupVersionKind) map[string]map[string]any {
	key := kind.Kind + "." + kind.GroupVersion().String()
	if o[key] == nil {
		o[key] = map[string]map[string]any{}
	}
	return o[key]
}

// Add files an object under the name that the hook's version gives it. In v1, a namespaced parent
// sees nothing outside its namespace.
func (o Objects) Add(object *unstructured.Unstructured, version api.Version, parentNamespace string) {
	named := o.Declare(object.GroupVersionKind())
	namespace, name := object.GetNamespace(), object.GetName()
	switch {
	case version != api.V2 && parentNamespace != "":
		if namespace == parentNamespace {
			named[name] = object.Object
		}
	case namespace != "":
		named[namespace+"/"+name] = object.Object
	default:
		named[name] = object.Object
	}
}

// HasSecrets reports whether Secret is among the kinds.
func (o Objects) HasSecrets() bool { return o["Secret.v1"] != nil }

// CompositeRequest goes to a CompositeController's sync and finalize hooks.
type CompositeRequest struct {
	Controller json.RawMessage `json:"controller"`
	Parent     map[string]any  `json:"parent"`
	Children   Objects         `json:"children"`
	Related    Objects         `json:"related"`
	Finalizing bool            `json:"finalizing"`
}

// DecoratorRequest goes to a DecoratorController's sync and finalize hooks.
type DecoratorRequest struct {
	Controller  json.RawMessage `json:"controller"`
	Object      map[string]any  `json:"object"`
	Attachments Objects         `json:"attachments"`
	Related     Objects         `json:"related"`
	Finalizing  bool            `json:"finalizing"`
}

// CustomizeRequest goes to a customize hook.
type CustomizeRequest struct {
	Controller json.RawMessage `json:"controller"`
	Parent     map[string]any  `json:"parent"`
}
