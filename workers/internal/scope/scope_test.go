package scope

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/crdbus/crdbus/internal/protocol"
	"github.com/crdbus/crdbus/workers/internal/objects"
)

func mustNew(t *testing.T, namespaces []string, selectors ...Selector) Scope {
	t.Helper()
	s, err := New(scheme.Scheme, namespaces, selectors)
	if err != nil {
		t.Fatal(err)
	}
	return s
}

// A dispatcher stores held keys under the controller's name, which starts with this one.
func TestAScopeKeepsTheNameThatItHadInTheFirstRelease(t *testing.T) {
	pods := Selector{Object: &corev1.Pod{}, Labels: labels.SelectorFromSet(labels.Set{"a": "b"}), Fields: fields.ParseSelectorOrDie("status.phase=Running,spec.nodeName!=n")}
	jobs := Selector{Object: objects.ByPlural("batch/v1", "jobs")}
	for _, s := range []Scope{mustNew(t, []string{"x", "y"}, pods, jobs), mustNew(t, []string{"y", "x", "y"}, jobs, pods)} {
		if got := s.Name(); got != "scope-18f24b3a" {
			t.Errorf("got %s", got)
		}
	}
}

func TestTheWatcherDecidesOnlyByASecretsMetadata(t *testing.T) {
	secrets := protocol.Kind{KindID: protocol.KindID{Version: "v1", Resource: "secrets"}, Kind: "Secret", Namespaced: true}
	for selector, want := range map[string]string{
		"metadata.name!=a":                 "metadata.name!=a",
		"type=Opaque":                      "",
		"metadata.namespace=n,type=Opaque": "metadata.namespace=n",
	} {
		s := mustNew(t, nil, Selector{Object: &corev1.Secret{}, Fields: fields.ParseSelectorOrDie(selector)})
		filter, complete, err := s.WatcherFilter(secrets)
		if err != nil || filter.Fields != want || complete != (want == selector) {
			t.Errorf("%s: got %q, %t, %v", selector, filter.Fields, complete, err)
		}
	}
}
