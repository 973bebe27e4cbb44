package rollout

import (
	"fmt"
	"reflect"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/workers/hooks/internal/api"
)

func TestNameIsTheTypeAndAHashOfUIDAndPatch(t *testing.T) {
	patch, err := Patch(map[string]any{"spec": map[string]any{"a": "<", "b": "2"}}, []string{"spec.a", "spec.absent"})
	if err != nil {
		t.Fatal(err)
	}
	// printf '%s' 'uid{"spec":{"a":"\u003c"}}' | sha1sum
	if got, want := Name(schema.GroupResource{Resource: "services"}, "uid", patch), "services.core-9c8662faf94452e2a6ee8d2ee481eda261a2b754"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	if got := Name(schema.GroupResource{Resource: "things", Group: strings.Repeat("g", 240)}, "uid", patch); len(got) != 253 {
		t.Errorf("a long name has %d characters", len(got))
	}
}

func claims(names string) []Claim {
	var list []Claim
	for name := range strings.FieldsSeq(names) {
		list = append(list, Claim{schema.GroupKind{Kind: "Pod"}, name})
	}
	return list
}

func TestClaimsSurviveStorage(t *testing.T) {
	want := append(claims("b a"), Claim{schema.GroupKind{Group: "apps", Kind: "Deployment"}, "a"})
	revision := &unstructured.Unstructured{Object: map[string]any{}}
	SetClaims(revision, want)
	if got := ClaimsOf(revision.DeepCopy()); !reflect.DeepEqual(got, want) {
		t.Errorf("got %v", got)
	}
}

// pods builds children from name:state words.
func pods(states string) []Child {
	var children []Child
	for word := range strings.FieldsSeq(states) {
		name, state, _ := strings.Cut(word, ":")
		ready := map[string]any{"type": "Ready", "status": "True", "reason": "Fine"}
		status := map[string]any{"observedGeneration": int64(2), "conditions": []any{ready}}
		child := Child{
			Claim:    claims(name)[0],
			UpToDate: state != "old" && state != "missing",
			Observed: &unstructured.Unstructured{Object: map[string]any{"metadata": map[string]any{"generation": int64(2)}, "status": status}},
			Strategy: api.UpdateStrategy{Method: api.RollingInPlace, StatusChecks: api.StatusChecks{
				Conditions: []api.ConditionCheck{{Type: "Ready", Status: new("True"), Reason: new("Fine")}},
			}},
		}
		switch state {
		case "missing":
			child.Observed = nil
		case "behind":
			status["observedGeneration"] = int64(1)
		case "type", "status", "reason":
			ready[state] = "other"
		}
		children = append(children, child)
	}
	return children
}

func TestPlan(t *testing.T) {
	for name, c := range map[string]struct{ latest, old, pods, wantLatest, wantOld, wantCondition string }{
		"new children start on the latest":    {"", "", "a:missing b:missing", "a b", "", "OnLatestRevision latest ControllerRevision: r"},
		"the first in the answer moves":       {"", "a b", "b:old a:old", "b", "a", "RolloutProgressing updating Pod b"},
		"up-to-date children move for free":   {"", "a b c d", "a:old b:ok c:ok d:old", "a b c", "d", "RolloutProgressing updating Pod a"},
		"the latest wins a duplicate claim":   {"a", "a b b", "a:old b:old", "a", "b", "RolloutWaiting Pod a is not up to date yet"},
		"claims on omitted children go":       {"a x", "y", "a:ok", "a", "", "OnLatestRevision"},
		"a missing child holds it":            {"b", "a", "a:old b:missing", "b", "a", "RolloutWaiting Pod b is missing"},
		"an unobserved generation holds it":   {"a", "b", "a:behind b:old", "a", "b", "RolloutWaiting Pod a has not observed"},
		"a missing condition holds it":        {"a", "b", "a:type b:old", "a", "b", "RolloutWaiting Pod a has no condition Ready"},
		"a wrong status holds it":             {"a", "b", "a:status b:old", "a", "b", "RolloutWaiting Pod a: the status"},
		"a wrong reason holds it":             {"a", "b", "a:reason b:old", "a", "b", "RolloutWaiting Pod a: the reason"},
		"a lost old child keeps its revision": {"a", "b", "a:status b:missing", "a", "b", "RolloutWaiting"},
	} {
		t.Run(name, func(t *testing.T) {
			step := Plan("r", [][]Claim{claims(c.latest), claims(c.old)}, pods(c.pods))
			if want := [][]Claim{claims(c.wantLatest), claims(c.wantOld)}; !reflect.DeepEqual(step.Claims, want) {
				t.Errorf("claims = %v, want %v", step.Claims, want)
			}
			if got := fmt.Sprint(step.Condition["reason"], " ", step.Condition["message"]); !strings.HasPrefix(got, c.wantCondition) {
				t.Errorf("condition = %q, want %q", got, c.wantCondition)
			}
		})
	}
}
