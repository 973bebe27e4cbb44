package document

import (
	"testing"

	"github.com/crdbus/crdbus/internal/protocol"
)

func TestAFieldsMeaningDependsOnTheKind(t *testing.T) {
	const doc = Document(`{"metadata":{"name":"a"},"spec":{},"status":{"succeeded":2}}`)
	for _, test := range []struct {
		group, resource, selector string
		want                      bool
	}{
		{"", "nodes", "spec.unschedulable=false", true},
		{"", "nodes", "spec.unschedulable=", false},
		{"example.com", "nodes", "spec.unschedulable=false", false},
		{"example.com", "nodes", "spec.unschedulable=", true},
		{"batch", "jobs", "status.successful=2,metadata.name!=b", true},
		{"example.com", "jobs", "status.successful=2", false},
		{"example.com", "jobs", "status.succ*=2", false},
	} {
		matcher, err := Compile(protocol.KindID{Group: test.group, Resource: test.resource}, protocol.Filter{Fields: test.selector})
		if err != nil || matcher.Matches(doc) != test.want {
			t.Errorf("%+v: got %t, %v", test, !test.want, err)
		}
	}
}
