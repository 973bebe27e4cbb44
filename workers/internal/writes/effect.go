package writes

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"strings"

	"github.com/goccy/go-json"
	"github.com/tidwall/gjson"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/protocol"
)

var namespacesResource = schema.GroupResource{Resource: "namespaces"}

// Effect is what a later read must find. At most one field is set, and none if nothing changed.
type Effect struct {
	// Version is the resourceVersion that the write stored.
	Version uint64
	// Gone is the object that the write removed.
	Gone types.UID
	// NeedsFence says that something may have changed, and that the answer did not show what.
	NeedsFence bool
}

// effectOf judges a write that succeeded. It leaves the response's body for the client to read again.
func effectOf(to target, method string, response *http.Response) (_ Effect, stored *metav1.ObjectMeta, _ error) {
	deleting := method == http.MethodDelete
	switch {
	case to.subresource == "eviction" || to.subresource == "binding" || (deleting && to.name == ""):
		return Effect{NeedsFence: true}, nil, nil
	case to.subresource == "proxy" || (to.subresource != "" && method == http.MethodPost):
		return Effect{}, nil, nil // These store nothing, like a request for a token.
	}
	body, err := peekBody(response)
	if err != nil {
		return Effect{NeedsFence: true}, nil, err
	}
	object, deleted, ok := decodeAnswer(response.Header.Get("Content-Type"), body)
	if !ok {
		return Effect{NeedsFence: true}, nil, nil
	}
	// An update that removes the last finalizer deletes the object, but answers with its old version.
	released := object.DeletionTimestamp != nil && len(object.Finalizers) == 0 &&
		(object.DeletionGracePeriodSeconds == nil || *object.DeletionGracePeriodSeconds == 0)
	switch {
	case released && to.resource == namespacesResource:
		return Effect{NeedsFence: true}, nil, nil // The finalizers in a Namespace's spec may still keep it.
	case deleted || released || (deleting && object.DeletionTimestamp == nil):
		return Effect{Gone: object.UID, NeedsFence: object.UID == ""}, nil, nil
	case object.ResourceVersion == "":
		return Effect{}, nil, nil // It is a review, such as a TokenReview, which is not stored.
	}
	version := protocol.ParseVersion(object.ResourceVersion)
	return Effect{Version: version, NeedsFence: version == 0}, &object, nil
}

// peekBody reads a response's body, and leaves it to be read again.
func peekBody(response *http.Response) ([]byte, error) {
	body, err := io.ReadAll(response.Body)
	err = errors.Join(err, response.Body.Close())
	response.Body = io.NopCloser(bytes.NewReader(body))
	return body, err
}

// decodeAnswer reads the metadata in a write's answer. Some deletions answer with a Status instead
// of the object; then deleted is true, and only the UID is set.
func decodeAnswer(contentType string, body []byte) (object metav1.ObjectMeta, deleted, ok bool) {
	var status metav1.Status
	switch {
	case strings.HasPrefix(contentType, runtime.ContentTypeJSON):
		if gjson.GetBytes(body, "kind").Str != "Status" || gjson.GetBytes(body, "apiVersion").Str != "v1" {
			err := json.Unmarshal([]byte(gjson.GetBytes(body, "metadata").Raw), &object)
			return object, false, err == nil
		}
		ok = json.Unmarshal(body, &status) == nil
	case strings.HasPrefix(contentType, runtime.ContentTypeProtobuf):
		envelope, opened := openEnvelope(body)
		if !opened {
			return object, false, false
		}
		if envelope.Kind != "Status" {
			var partial metav1.PartialObjectMetadata
			err := partial.Unmarshal(envelope.Raw)
			return partial.ObjectMeta, false, err == nil
		}
		ok = status.Unmarshal(envelope.Raw) == nil
	}
	if !ok || status.Details == nil {
		return object, false, false
	}
	return metav1.ObjectMeta{UID: status.Details.UID}, true, true
}
