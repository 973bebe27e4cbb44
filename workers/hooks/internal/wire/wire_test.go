package wire

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/crdbus/crdbus/workers/hooks/internal/api"
	"github.com/crdbus/crdbus/workers/hooks/internal/merge"
)

func TestObjectsAreNamedByVersionAndScope(t *testing.T) {
	for _, c := range []struct {
		version        api.Version
		parent, object string
		want           []string
	}{
		{api.V1, "a", "a", []string{"x"}}, {api.V2, "a", "a", []string{"a/x"}},
		{api.V1, "a", "b", nil}, {api.V2, "a", "b", []string{"b/x"}},
		{api.V1, "a", "", nil}, {api.V2, "a", "", []string{"x"}},
		{api.V1, "", "b", []string{"b/x"}}, {api.V2, "", "b", []string{"b/x"}},
		{api.V1, "", "", []string{"x"}}, {api.V2, "", "", []string{"x"}},
	} {
		objects := Objects{}
		objects.Add(&unstructured.Unstructured{Object: map[string]any{
			"apiVersion": "apps/v1", "kind": "Deployment", "metadata": map[string]any{"name": "x", "namespace": c.object},
		}}, c.version, c.parent)
		named, declared := objects["Deployment.apps/v1"]
		if !declared || !slices.Equal(slices.Collect(maps.Keys(named)), c.want) {
			t.Errorf("%+v: got %v", c, objects)
		}
	}
}

const child = `{"apiVersion":"v1","kind":"Secret","metadata":{"name":"a"},"stringData":{"k":"v"},"n":9007199254740993}`

var refused = map[string]string{
	``:                             "empty",
	`null`:                         "not a JSON object",
	`{"status": hunter2}`:          "malformed JSON",
	`{} hunter2`:                   "malformed JSON",
	`{"status": "hunter2"}`:        "wrong type",
	`{"children": [1]}`:            "wrong type",
	`{"children": [null]}`:         "children[0] is null",
	`{"children": [{"kind":"K"}]}`: "apiVersion",
	`{"children": [` + child + `,{"apiVersion":"v1"}]}`:                                             "children[1] has no kind",
	`{"children": [{"apiVersion":"v1","kind":"K","metadata":[]}]}`:                                  "metadata.name",
	`{"children": [{"apiVersion":"v1","kind":"K","metadata":{"name":"a","labels":{"hunter2":1}}}]}`: "labels",
}

func TestBadRepliesAreRefusedWithoutBeingQuoted(t *testing.T) {
	for body, want := range refused {
		err := Decode([]byte(body), false, &CompositeReply{})
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v, want %q", body, err, want)
		}
	}
}

func TestOnlyStrictModeRefusesUnknownAndDuplicateFields(t *testing.T) {
	for _, body := range []string{`{"Children": [` + child + `]}`, `{"finalized": true, "finalized": false}`, `{"labels": {}}`} {
		var reply CompositeReply
		if err := Decode([]byte(body), false, &reply); err != nil || reply.Children != nil || reply.Finalized {
			t.Errorf("loose %s: %+v, %v", body, reply, err)
		}
		if Decode([]byte(body), true, &reply) == nil {
			t.Errorf("strict mode accepted %s", body)
		}
	}
}

func TestNumbersKeepTheirValue(t *testing.T) {
	var reply DecoratorReply
	if err := Decode([]byte(`{"resyncAfterSeconds": 0.25, "attachments": [`+child+`]}`), true, &reply); err != nil {
		t.Fatal(err)
	}
	if reply.ResyncAfter() != 250*time.Millisecond || reply.Attachments[0]["n"] != int64(9007199254740993) {
		t.Errorf("got %+v", reply)
	}
}

func TestContradictoryRelatedRulesAreRefused(t *testing.T) {
	for _, filters := range []string{`"names":["a"],"labelSelector":{}`, `"names":["a"],"namespaceSelector":{}`, `"namespace":"a","namespaceSelector":{}`} {
		if Decode([]byte(`{"relatedResources":[{"apiVersion":"v1","resource":"pods",`+filters+`}]}`), true, &CustomizeReply{}) == nil {
			t.Errorf("accepted %s", filters)
		}
	}
}

// FuzzDecode checks that whatever decodes is safe to apply.
func FuzzDecode(f *testing.F) {
	for body := range refused {
		f.Add([]byte(body), false)
	}
	f.Add([]byte(`{"children":[`+child+`],"status":{"a":1},"resyncAfterSeconds":1e300}`), true)
	f.Add([]byte(`{"attachments":[`+child+`],"labels":{"a":null},"relatedResources":[null]}`), false)
	f.Fuzz(func(t *testing.T, body []byte, strict bool) {
		var composite CompositeReply
		var decorator DecoratorReply
		_ = Decode(body, strict, &CustomizeReply{})
		if Decode(body, strict, &composite) != nil {
			composite = CompositeReply{}
		} else if !json.Valid(body) {
			t.Fatal("accepted invalid JSON")
		}
		if Decode(body, strict, &decorator) != nil {
			decorator = DecoratorReply{}
		}
		if composite.ResyncAfter() < 0 {
			t.Fatalf("resync after %s", composite.ResyncAfter())
		}
		for _, desired := range append(composite.Children, decorator.Attachments...) {
			created := unstructured.Unstructured{Object: merge.Object(nil, desired)}
			if created.GetName() == "" || created.GroupVersionKind().Kind == "" || created.GetAnnotations()[api.LastAppliedAnnotation] == "" {
				t.Fatalf("accepted a child that cannot be created: %v", desired)
			}
			merge.Differences(merge.Object(created.DeepCopy().Object, desired), desired)
		}
	})
}
