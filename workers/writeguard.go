package workers

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/gjson"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/crdbus/crdbus/internal/protocol"
)

var (
	secretsResource    = schema.GroupResource{Resource: "secrets"}
	namespacesResource = schema.GroupResource{Resource: "namespaces"}
	crdsResource       = schema.GroupResource{Group: "apiextensions.k8s.io", Resource: "customresourcedefinitions"}
)

// writeGuard holds each write until its lease is confirmed, and notes what the write changed. It
// sits in the HTTP transport because client-go retries, and so that every client is covered.
type writeGuard struct {
	worker *Worker
	next   http.RoundTripper
}

// effect is what a later read must find: a version, or the absence of a UID.
type effect struct {
	version uint64
	gone    types.UID
	unknown bool
}

// target is what a request's path names.
type target struct {
	resource          schema.GroupResource
	name, subresource string
}

func (g *writeGuard) RoundTrip(request *http.Request) (*http.Response, error) {
	ctx := request.Context()
	s, to := g.worker.sessionOf(ctx), targetOf(request.URL.Path)
	s.requests.Add(1)
	if to.resource == secretsResource {
		s.locked(func() { s.touchedSecret, s.secretAt = true, time.Now() })
	}
	if request.Method == http.MethodGet || request.Method == http.MethodHead {
		return g.next.RoundTrip(request)
	}
	if err := g.admit(ctx, s); err != nil {
		if request.Body != nil {
			_ = request.Body.Close()
		}
		return nil, err
	}
	var e effect
	response, err := g.next.RoundTrip(request)
	switch {
	case to.resource.Resource == "" || request.URL.Query().Has("dryRun"):
	case err != nil || response.StatusCode >= http.StatusInternalServerError || response.StatusCode == http.StatusRequestTimeout:
		e.unknown = true
	case response.StatusCode >= http.StatusOK && response.StatusCode < http.StatusMultipleChoices:
		if e, err = g.effectOf(s, to, request, response); err != nil {
			response = nil
		}
	}
	if s.endWrite(to.resource, e); s.task == nil {
		g.worker.flushAmbient(context.WithoutCancel(ctx))
	}
	return response, err
}

// WrappedRoundTripper lets client-go find the connection beneath.
func (g *writeGuard) WrappedRoundTripper() http.RoundTripper { return g.next }

func (g *writeGuard) admit(ctx context.Context, s *session) error {
	if s.task != nil {
		if err := g.worker.leases.confirm(ctx, s.task); err != nil {
			return err
		}
	}
	return s.startWrite()
}

func (g *writeGuard) effectOf(s *session, to target, request *http.Request, response *http.Response) (effect, error) {
	deleting := request.Method == http.MethodDelete
	switch {
	case to.subresource == "eviction" || to.subresource == "binding" || (deleting && to.name == ""):
		return effect{unknown: true}, nil
	case to.subresource == "proxy" || (to.subresource != "" && request.Method == http.MethodPost):
		return effect{}, nil
	}
	body, err := io.ReadAll(response.Body)
	if err = errors.Join(err, response.Body.Close()); err != nil {
		return effect{unknown: true}, err
	}
	response.Body = io.NopCloser(bytes.NewReader(body))
	object, deleted, ok := decodeWritten(response.Header.Get("Content-Type"), body)
	if !ok {
		return effect{unknown: true}, nil
	}
	// An update that removes the last finalizer answers with the old version.
	unheld := object.DeletionTimestamp != nil && len(object.Finalizers) == 0 &&
		(object.DeletionGracePeriodSeconds == nil || *object.DeletionGracePeriodSeconds == 0)
	switch {
	case unheld && to.resource == namespacesResource: // its spec has finalizers of its own
		return effect{unknown: true}, nil
	case deleted || unheld || (deleting && object.DeletionTimestamp == nil):
		return effect{gone: object.UID, unknown: object.UID == ""}, nil
	case object.ResourceVersion == "": // a review, which is not stored
		return effect{}, nil
	}
	if to.resource == crdsResource && object.DeletionTimestamp == nil {
		g.worker.kinds.expect(schema.ParseGroupResource(object.Name), object.UID)
	}
	if len(object.Finalizers) > 0 && s.isOwn(to.resource, protocol.Key{Namespace: object.Namespace, Name: object.Name}) {
		s.noteFinalizers(object.Finalizers, request)
	}
	version, parseErr := strconv.ParseUint(object.ResourceVersion, 10, 64)
	return effect{version: version, unknown: parseErr != nil}, nil
}

// decodeWritten reads the metadata of a write's answer, or the UID from a deletion's Status.
func decodeWritten(contentType string, body []byte) (object metav1.ObjectMeta, deleted, ok bool) {
	var status metav1.Status
	switch {
	case strings.HasPrefix(contentType, runtime.ContentTypeJSON):
		if gjson.GetBytes(body, "kind").Str != "Status" || gjson.GetBytes(body, "apiVersion").Str != "v1" {
			return object, false, json.Unmarshal([]byte(gjson.GetBytes(body, "metadata").Raw), &object) == nil
		}
		ok = json.Unmarshal(body, &status) == nil
	case strings.HasPrefix(contentType, runtime.ContentTypeProtobuf):
		var envelope runtime.Unknown
		if envelope.Unmarshal(bytes.TrimPrefix(body, []byte("k8s\x00"))) != nil {
			return object, false, false
		}
		if envelope.Kind != "Status" {
			var partial metav1.PartialObjectMetadata
			ok = partial.Unmarshal(envelope.Raw) == nil
			return partial.ObjectMeta, false, ok
		}
		ok = status.Unmarshal(envelope.Raw) == nil
	}
	if !ok || status.Details == nil {
		return object, false, false
	}
	return metav1.ObjectMeta{UID: status.Details.UID}, true, true
}

// noteFinalizers learns the controller's finalizers: those that are new since the task last saw its
// object, and that its own request named.
func (s *session) noteFinalizers(finalizers []string, request *http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ownRead && request.GetBody != nil {
		for _, finalizer := range finalizers {
			if slices.Contains(s.ownFinalizers, finalizer) {
				continue
			}
			if body, err := request.GetBody(); err == nil {
				if sent, _ := io.ReadAll(body); bytes.Contains(sent, []byte(finalizer)) {
					s.added = append(s.added, finalizer)
				}
			}
		}
	}
	s.ownRead, s.ownFinalizers = true, finalizers
}

// targetOf reads /api/VERSION/... and /apis/GROUP/VERSION/..., after any prefix of a proxy.
func targetOf(path string) (to target) {
	parts := strings.Split(path, "/")
	root := slices.IndexFunc(parts, func(part string) bool { return part == "api" || part == "apis" })
	if root < 0 || len(parts) < root+3 {
		return to
	}
	rest := parts[root+2:]
	if parts[root] == "apis" {
		to.resource.Group, rest = parts[root+1], rest[1:]
	}
	if len(rest) > 2 && rest[0] == "namespaces" && (to.resource.Group != "" || (rest[2] != "status" && rest[2] != "finalize")) {
		rest = rest[2:]
	}
	rest = append(rest, "", "", "")
	to.resource.Resource, to.name, to.subresource = rest[0], rest[1], rest[2]
	return to
}
