package writes

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/client-go/kubernetes/scheme"
)

type recordingAuthor struct {
	refusal  error
	requests int
	writes   []Write
}

func (a *recordingAuthor) NoteRequest(schema.GroupResource)                       { a.requests++ }
func (a *recordingAuthor) StartWrite(context.Context, schema.GroupResource) error { return a.refusal }
func (a *recordingAuthor) EndWrite(write Write)                                   { a.writes = append(a.writes, write) }

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(request *http.Request) (*http.Response, error) { return f(request) }

// send puts "METHOD URL" through a guard, and gives the body that the client gets back.
func send(t *testing.T, author Author, line, body string, next roundTripFunc) (string, error) {
	t.Helper()
	method, url, _ := strings.Cut(line, " ")
	request, err := http.NewRequestWithContext(t.Context(), method, url, strings.NewReader(body))
	if err != nil {
		t.Fatal(err)
	}
	request.Header = headerFor(body)
	response, err := (&Guard{AuthorOf: func(context.Context) Author { return author }, Next: next}).RoundTrip(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	return string(answer), err
}

func headerFor(body string) http.Header {
	if strings.HasPrefix(body, "k8s") {
		return http.Header{"Content-Type": {runtime.ContentTypeProtobuf}}
	}
	return http.Header{"Content-Type": {runtime.ContentTypeJSON}}
}

func inProtobuf(t *testing.T, kind string, object runtime.Object) string {
	t.Helper()
	object.GetObjectKind().SetGroupVersionKind(corev1.SchemeGroupVersion.WithKind(kind))
	data, err := runtime.Encode(protobuf.NewSerializer(scheme.Scheme, scheme.Scheme), object)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func TestEachWriteLeavesTheRightEffect(t *testing.T) {
	const (
		pods     = "/api/v1/namespaces/n/pods"
		stored   = `{"metadata":{"uid":"u","resourceVersion":"7"}}`
		deleting = `{"metadata":{"uid":"u","resourceVersion":"7","deletionTimestamp":"2020-01-01T00:00:00Z"`
		deleted  = `{"kind":"Status","apiVersion":"v1","details":{"uid":"u"}}`
	)
	nothing, version, gone, fence := Effect{}, Effect{Version: 7}, Effect{Gone: "u"}, Effect{NeedsFence: true}
	dryRun := &metav1.DeleteOptions{DryRun: []string{metav1.DryRunAll}}
	for name, test := range map[string]struct {
		request, body string
		code          int
		answer        string
		want          Effect
	}{
		"create":                      {"POST " + pods, "{}", 201, stored, version},
		"create in protobuf":          {"POST " + pods, "{}", 201, inProtobuf(t, "Pod", &corev1.Pod{ObjectMeta: metav1.ObjectMeta{ResourceVersion: "7"}}), version},
		"status":                      {"PUT " + pods + "/a/status", "{}", 200, stored, version},
		"a custom kind named Status":  {"POST /apis/example.com/v1/statuses", "{}", 201, `{"kind":"Status","apiVersion":"example.com/v1",` + stored[1:], version},
		"delete, answered by Status":  {"DELETE " + pods + "/a", "", 200, deleted, gone},
		"delete in protobuf":          {"DELETE " + pods + "/a", "", 200, inProtobuf(t, "Status", &metav1.Status{Details: &metav1.StatusDetails{UID: "u"}}), gone},
		"delete, answered by object":  {"DELETE " + pods + "/a", "{}", 200, stored, gone},
		"delete, held by a finalizer": {"DELETE " + pods + "/a", "{}", 200, deleting + `,"finalizers":["f"]}}`, version},
		"delete with a grace period":  {"DELETE " + pods + "/a", "{}", 200, deleting + `,"deletionGracePeriodSeconds":30}}`, version},
		"the last finalizer goes":     {"PATCH " + pods + "/a", "{}", 200, deleting + "}}", gone},
		"delete a namespace":          {"DELETE /api/v1/namespaces/n", "{}", 200, deleting + "}}", fence},
		"delete a collection":         {"DELETE " + pods, "{}", 200, "{}", fence},
		"evict":                       {"POST " + pods + "/a/eviction", "{}", 201, "{}", fence},
		"a version that is no number": {"PUT " + pods + "/a", "{}", 200, `{"metadata":{"resourceVersion":"x1"}}`, fence},
		"an answer that is no object": {"PUT " + pods + "/a", "{}", 200, "<html>", fence},
		"a server error":              {"PUT " + pods + "/a", "{}", 504, "{}", fence},
		"a time-out":                  {"PUT " + pods + "/a", "{}", 408, "{}", fence},
		"a dead webhook":              {"PUT " + pods + "/a", "{}", 500, `{"message":"Internal error occurred: failed calling webhook \"w\": refused"}`, nothing},
		"a dead webhook in protobuf":  {"PUT " + pods + "/a", "{}", 500, inProtobuf(t, "Status", &metav1.Status{Message: `Internal error occurred: failed calling webhook "w"`}), nothing},
		"a webhook denies with a 503": {"PUT " + pods + "/a", "{}", 503, `{"message":"admission webhook \"w\" denied the request"}`, nothing},
		"etcd times out":              {"PUT " + pods + "/a", "{}", 500, `{"message":"etcdserver: request timed out"}`, fence},
		"a collection, denied midway": {"DELETE " + pods, "{}", 403, `{"message":"admission webhook \"w\" denied the request"}`, fence},
		"a conflict":                  {"PUT " + pods + "/a", "{}", 409, "{}", nothing},
		"a review":                    {"POST /apis/authentication.k8s.io/v1/tokenreviews", "{}", 201, `{"metadata":{}}`, nothing},
		"a token":                     {"POST /api/v1/namespaces/n/serviceaccounts/a/token", "{}", 201, stored, nothing},
		"no resource":                 {"PUT /debug/flags/v", "2", 500, "", nothing},

		"dry create":                      {"POST " + pods + "?dryRun=All", "{}", 201, stored, nothing},
		"dry delete":                      {"DELETE " + pods + "/a", `{"dryRun":["All"]}`, 200, deleted, nothing},
		"dry delete in protobuf":          {"DELETE " + pods + "/a", inProtobuf(t, "DeleteOptions", dryRun), 200, deleted, nothing},
		"dry delete with no body":         {"DELETE " + pods + "/a?dryRun=All", "", 200, deleted, nothing},
		"dry delete that fails":           {"DELETE " + pods + "/a", `{"dryRun":["All"]}`, 500, "{}", nothing},
		"dry delete of a collection":      {"DELETE " + pods, `{"dryRun":["All"]}`, 200, "{}", nothing},
		"dry eviction":                    {"POST " + pods + "/a/eviction", inProtobuf(t, "Eviction", &policyv1.Eviction{DeleteOptions: dryRun}), 201, "{}", nothing},
		"dry eviction by query":           {"POST " + pods + "/a/eviction?dryRun=All", "{}", 201, "{}", nothing},
		"a body overrides a dry query":    {"DELETE " + pods + "/a?dryRun=All", "{}", 200, deleted, gone},
		"options in an unknown encoding":  {"DELETE " + pods + "/a", "dryRun: [All]", 200, deleted, fence},
		"an object with a field so named": {"POST " + pods, `{"dryRun":["All"]}`, 201, stored, version},
	} {
		author := &recordingAuthor{}
		answer, err := send(t, author, test.request, test.body, func(*http.Request) (*http.Response, error) {
			return &http.Response{StatusCode: test.code, Header: headerFor(test.answer), Body: io.NopCloser(strings.NewReader(test.answer))}, nil
		})
		if err != nil || answer != test.answer {
			t.Errorf("%s: the client got %q, %v", name, answer, err)
		}
		if len(author.writes) != 1 || author.writes[0].Effect != test.want {
			t.Errorf("%s: got %+v, want %+v", name, author.writes, test.want)
		}
	}
}

func TestAWriteWhoseAnswerIsLostNeedsAFence(t *testing.T) {
	broken := errors.New("the connection broke")
	for _, next := range []roundTripFunc{
		func(*http.Request) (*http.Response, error) { return nil, broken },
		func(*http.Request) (*http.Response, error) {
			return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(iotest.ErrReader(broken))}, nil
		},
	} {
		author := &recordingAuthor{}
		_, err := send(t, author, "PUT /api/v1/nodes/a", "{}", next)
		if !errors.Is(err, broken) || len(author.writes) != 1 || !author.writes[0].NeedsFence {
			t.Errorf("got %v and %+v", err, author.writes)
		}
	}
}

func TestAWriteThatFoundNoConnectionNeedsNoFence(t *testing.T) {
	author := &recordingAuthor{}
	_, err := send(t, author, "PUT /api/v1/nodes/a", "{}", func(*http.Request) (*http.Response, error) {
		return nil, &net.OpError{Op: "dial", Err: errors.New("connection refused")}
	})
	if err == nil || len(author.writes) != 1 || author.writes[0].NeedsFence {
		t.Errorf("got %v and %+v", err, author.writes)
	}
}

func TestARefusedWriteIsNotSentButAReadIs(t *testing.T) {
	author := &recordingAuthor{refusal: errors.New("no lease")}
	var sent []string
	next := func(request *http.Request) (*http.Response, error) {
		sent = append(sent, request.Method)
		return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
	}
	_, writeErr := send(t, author, "PUT /api/v1/nodes/a", "{}", next)
	_, readErr := send(t, author, "GET /api/v1/nodes/a", "", next)
	if !errors.Is(writeErr, author.refusal) || readErr != nil || len(sent) != 1 || sent[0] != http.MethodGet || author.requests != 2 || len(author.writes) != 0 {
		t.Errorf("write: %v, read: %v, sent: %v, author: %+v", writeErr, readErr, sent, author)
	}
}

func TestAPathNamesTheSameTargetUnderAnyPrefix(t *testing.T) {
	core := func(resource string) schema.GroupResource { return schema.GroupResource{Resource: resource} }
	for path, want := range map[string]target{
		"/api/v1/namespaces/api/secrets/apis":                    {resource: core("secrets"), name: "apis"},
		"/api/v1/namespaces/n":                                   {resource: core("namespaces"), name: "n"},
		"/api/v1/namespaces/n/finalize":                          {core("namespaces"), "n", "finalize"},
		"/api/v1/nodes":                                          {resource: core("nodes")},
		"/apis/apps/v1/namespaces/n/deployments/d/scale":         {schema.GroupResource{Group: "apps", Resource: "deployments"}, "d", "scale"},
		"/apis/example.com/v1/namespaces/n/status/kind-so-named": {resource: schema.GroupResource{Group: "example.com", Resource: "status"}, name: "kind-so-named"},
		"/api/v1":  {},
		"/version": {},
	} {
		for _, prefix := range []string{"", "/", "/api", "/apis/", "/api/v1", "/api/endpoints/1/kubernetes", "/apis/x/v1/clusters/a/proxy", "/k8s/clusters/c"} {
			if got := targetOf(prefix, strings.TrimSuffix(prefix, "/")+path); got != want {
				t.Errorf("%s under %q: got %+v, want %+v", path, prefix, got, want)
			}
		}
		if got := targetOf("/clusters/a", "/clusters/b"+path); got != want {
			t.Errorf("%s under a prefix that the client changed: got %+v, want %+v", path, got, want)
		}
	}
}
