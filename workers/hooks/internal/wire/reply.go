package wire

import (
	"bytes"
	"errors"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	kjson "sigs.k8s.io/json"

	"github.com/crdbus/crdbus/workers/hooks/internal/api"
)

// longestResync keeps resyncAfterSeconds within a time.Duration.
const longestResync = 365 * 24 * time.Hour

// Error says why a reply was refused.
type Error struct {
	Cause  string
	Detail error // may quote the reply, so it is not part of the text
}

func (e *Error) Error() string { return e.Cause }

// Reply is the answer of any hook.
type Reply interface{ validate() error }

// Outcome is what the sync and finalize hooks of both controller kinds return.
type Outcome struct {
	Status             map[string]any `json:"status"`
	ResyncAfterSeconds float64        `json:"resyncAfterSeconds"`
	Finalized          bool           `json:"finalized"`
}

// ResyncAfter is when the hook wants another sync, or zero.
func (o Outcome) ResyncAfter() time.Duration {
	return time.Duration(min(max(o.ResyncAfterSeconds, 0), longestResync.Seconds()) * float64(time.Second))
}

// CompositeReply comes from a CompositeController's sync and finalize hooks.
type CompositeReply struct {
	Outcome
	Children []map[string]any `json:"children"`
}

// DecoratorReply comes from a DecoratorController's sync and finalize hooks.
type DecoratorReply struct {
	Outcome
	Labels      map[string]*string `json:"labels"`
	Annotations map[string]*string `json:"annotations"`
	Attachments []map[string]any   `json:"attachments"`
}

// CustomizeReply comes from a customize hook.
type CustomizeReply struct {
	RelatedResources []api.RelatedRule `json:"relatedResources"`
}

// Decode fills reply from body. Under strict, unknown and duplicate fields are errors.
func Decode(body []byte, strict bool, reply Reply) error {
	// A bare null would decode as "no children", and so delete them all.
	if !bytes.HasPrefix(bytes.TrimSpace(body), []byte("{")) {
		return &Error{Cause: "the reply is empty or is not a JSON object"}
	}
	var refused []error
	var err error
	if strict {
		refused, err = kjson.UnmarshalStrict(body, reply)
	} else {
		err = kjson.UnmarshalCaseSensitivePreserveInts(body, reply)
	}
	if malformed, offset := kjson.SyntaxErrorOffset(err); malformed {
		return &Error{fmt.Sprintf("the reply is malformed JSON at byte %d", offset), err}
	}
	if err != nil {
		return &Error{"a field of the reply's JSON has the wrong type", err}
	}
	if len(refused) > 0 {
		return &Error{"the reply has unknown or duplicate fields, which strict mode refuses", errors.Join(refused...)}
	}
	return reply.validate()
}

func (r *CompositeReply) validate() error { return validateChildren("children", r.Children) }

func (r *DecoratorReply) validate() error { return validateChildren("attachments", r.Attachments) }

func (r *CustomizeReply) validate() error {
	for i, rule := range r.RelatedResources {
		var fault string
		switch {
		case !isAPIVersion(rule.APIVersion) || rule.Resource.Resource == "":
			fault = "needs an apiVersion and a resource"
		case len(rule.Names) > 0 && (rule.LabelSelector != nil || rule.NamespaceSelector != nil):
			fault = "has both names and a selector"
		case rule.Namespace != "" && rule.NamespaceSelector != nil:
			fault = "has both namespace and namespaceSelector"
		default:
			continue
		}
		return &Error{Cause: fmt.Sprintf("relatedResources[%d] %s", i, fault)}
	}
	return nil
}

func validateChildren(field string, children []map[string]any) error {
	for i, child := range children {
		metadata, _ := child["metadata"].(map[string]any)
		var fault string
		switch {
		case child == nil:
			fault = "is null"
		case !isAPIVersion(child["apiVersion"]):
			fault = "has no valid apiVersion"
		case !isText(child["kind"]):
			fault = "has no kind"
		case !isText(metadata["name"]):
			fault = "has no metadata.name"
		case !nullOr[string](metadata["namespace"]):
			fault = "has a metadata.namespace that is not a string"
		case !isStringMap(metadata["labels"]):
			fault = "has metadata.labels that are not all strings"
		case !isStringMap(metadata["annotations"]):
			fault = "has metadata.annotations that are not all strings"
		case !nullOr[[]any](metadata["ownerReferences"]):
			fault = "has metadata.ownerReferences that are not a list"
		default:
			continue
		}
		return &Error{Cause: fmt.Sprintf("%s[%d] %s", field, i, fault)}
	}
	return nil
}

func isText(value any) bool {
	text, _ := value.(string)
	return text != ""
}

func isAPIVersion(value any) bool {
	text, _ := value.(string)
	parsed, err := schema.ParseGroupVersion(text)
	return err == nil && parsed.Version != ""
}

func nullOr[T any](value any) bool {
	_, ok := value.(T)
	return ok || value == nil
}

func isStringMap(value any) bool {
	entries, _ := value.(map[string]any)
	for _, entry := range entries {
		if !nullOr[string](entry) {
			return false
		}
	}
	return nullOr[map[string]any](value)
}
