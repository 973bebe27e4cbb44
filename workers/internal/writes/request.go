package writes

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"path"
	"slices"
	"strings"

	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// target is what a request's path names. It is zero for a path that is not a resource's.
type target struct {
	resource          schema.GroupResource
	name, subresource string
}

// targetOf reads /api/VERSION/... and /apis/GROUP/VERSION/.... The prefix is removed first, because
// it may itself contain "api". A client whose host was changed has some other prefix, which is skipped.
func targetOf(prefix, urlPath string) (to target) {
	parts := strings.Split(strings.TrimPrefix(urlPath, path.Join("/", prefix)+"/"), "/")
	root := slices.IndexFunc(parts, func(part string) bool { return part == "api" || part == "apis" })
	if root < 0 || len(parts) < root+3 {
		return to
	}
	rest := parts[root+2:]
	if parts[root] == "apis" {
		to.resource.Group = parts[root+1]
		rest = rest[1:]
	}
	if len(rest) > 2 && rest[0] == "namespaces" {
		ofNamespaceItself := to.resource.Group == "" && (rest[2] == "status" || rest[2] == "finalize")
		if !ofNamespaceItself {
			rest = rest[2:]
		}
	}
	rest = append(rest, "", "", "")
	to.resource.Resource, to.name, to.subresource = rest[0], rest[1], rest[2]
	return to
}

// isDryRun looks for the option where the API server does. known is false if the option may be in a
// body that cannot be read.
func isDryRun(to target, request *http.Request) (dryRun, known bool) {
	inQuery := request.URL.Query().Has("dryRun")
	hasBody := request.Body != nil && request.Body != http.NoBody
	switch {
	case request.Method == http.MethodDelete && hasBody && to.subresource != "proxy":
		// The API server ignores the query of a deletion that has a body.
		var options metav1.DeleteOptions
		known = decodeRequest(request, &options)
		return known && len(options.DryRun) > 0, known
	case to.subresource == "eviction" && !inQuery:
		var eviction policyv1.Eviction
		known = decodeRequest(request, &eviction)
		return known && eviction.DeleteOptions != nil && len(eviction.DeleteOptions.DryRun) > 0, known
	}
	return inQuery, true
}

// message is an API type, which has both a JSON and a protobuf form.
type message interface{ Unmarshal([]byte) error }

func decodeRequest(request *http.Request, into message) bool {
	return decodeBody(request.Header.Get("Content-Type"), bodyOf(request), into)
}

func decodeBody(contentType string, body []byte, into message) bool {
	if !strings.HasPrefix(contentType, runtime.ContentTypeProtobuf) {
		return json.Unmarshal(body, into) == nil
	}
	envelope, ok := openEnvelope(body)
	return ok && into.Unmarshal(envelope.Raw) == nil
}

// openEnvelope reads the wrapping that Kubernetes puts around every protobuf object.
func openEnvelope(body []byte) (envelope runtime.Unknown, ok bool) {
	data, ok := bytes.CutPrefix(body, []byte("k8s\x00"))
	if !ok {
		return envelope, false
	}
	err := envelope.Unmarshal(data)
	return envelope, err == nil
}

// bodyOf gives a copy of a request's body, or nil if the body was a stream that cannot be read twice.
func bodyOf(request *http.Request) []byte {
	if request.GetBody == nil {
		return nil
	}
	reader, err := request.GetBody()
	if err != nil {
		return nil
	}
	defer reader.Close()
	body, err := io.ReadAll(reader)
	if err != nil {
		return nil
	}
	return body
}

// Mentions reports whether the request's body contained some text.
func (w Write) Mentions(text string) bool { return bytes.Contains(bodyOf(w.request), []byte(text)) }
