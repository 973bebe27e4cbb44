package client

import (
	"fmt"
	"io"
	"net/http"
	"reflect"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	ctrlclient "sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/mapper"
)

// cannedServer gives one answer, and describes the last request.
type cannedServer struct {
	code          int
	answer, heard string
}

func (s *cannedServer) RoundTrip(r *http.Request) (*http.Response, error) {
	body, err := io.ReadAll(r.Body)
	s.heard = fmt.Sprint(r.Method, " ", r.URL, r.Header, strings.TrimSpace(string(body)))
	header := http.Header{"Content-Type": {"application/json"}}
	return &http.Response{StatusCode: s.code, Header: header, Body: io.NopCloser(strings.NewReader(s.answer))}, err
}

func TestUnstructuredWritesAreThoseOfControllerRuntime(t *testing.T) {
	ctx := t.Context()
	writes := map[string]func(ctrlclient.Client, ctrlclient.Object) error{
		"create": func(c ctrlclient.Client, o ctrlclient.Object) error {
			return c.Create(ctx, o, ctrlclient.DryRunAll, ctrlclient.FieldOwner("me"))
		},
		"update": func(c ctrlclient.Client, o ctrlclient.Object) error {
			return c.Update(ctx, o, ctrlclient.FieldValidation("Strict"))
		},
		"status": func(c ctrlclient.Client, o ctrlclient.Object) error {
			return c.Status().Update(ctx, o, ctrlclient.FieldOwner("me"))
		},
		"nameless update": func(c ctrlclient.Client, o ctrlclient.Object) error {
			o.SetName("")
			return c.Update(ctx, o)
		},
	}
	servers := []*cannedServer{
		{code: 200, answer: `{"apiVersion":"example.com/v1","kind":"Site","metadata":{"name":"blog","generation":2},"status":{"load":0.5}}`},
		{code: 409, answer: `{"apiVersion":"v1","kind":"Status","status":"Failure","reason":"Conflict","code":409,"message":"too late"}`},
		{code: 200, answer: `{"apiVersion":"v1","kind":"Status","status":"Success"}`},
		{code: 200, answer: `{"apiVersion":"example.com/v1","kind":"Site",`},
		{code: 200},
	}
	for name, write := range writes {
		for _, server := range servers {
			for _, namespaced := range []bool{true, false} {
				kind := protocol.Kind{KindID: protocol.KindID{Group: "example.com", Version: "v1", Resource: "sites"}, Kind: "Site", Namespaced: namespaced}
				config := &rest.Config{Host: "http://cluster.invalid/prefix", QPS: -1}
				options := ctrlclient.Options{HTTPClient: &http.Client{Transport: server}, Scheme: scheme.Scheme, Mapper: mapper.Of(kind)}
				outcome := func(c ctrlclient.Client, err error) []any {
					if err != nil {
						t.Fatal(err)
					}
					server.heard = ""
					object := &unstructured.Unstructured{Object: map[string]any{
						"apiVersion": "example.com/v1", "kind": "Site", "metadata": map[string]any{"namespace": "web", "name": "blog"},
						"spec": map[string]any{"title": "<é>\n", "replicas": int64(1 << 60), "share": 0.25, "tags": []any{true, nil}},
					}}
					failure := fmt.Sprint(write(c, object))
					return []any{server.heard, failure, object.Object}
				}
				got, want := outcome(newUnstructuredWriter(kind, config, options)), outcome(ctrlclient.New(config, options))
				if !reflect.DeepEqual(got, want) {
					t.Errorf("%s, answered %d %s:\n got %v\nwant %v", name, server.code, server.answer, got, want)
				}
			}
		}
	}
}
