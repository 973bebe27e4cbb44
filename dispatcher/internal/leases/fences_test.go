package leases_test

import (
	"fmt"
	"testing"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/crdbus/crdbus/dispatcher/internal/leases"
	"github.com/crdbus/crdbus/internal/protocol"
)

func TestAFenceForAResourceConcernsNoOtherResourceOrKey(t *testing.T) {
	fences := leases.NewFences(2)
	pods, jobs := schema.GroupResource{Resource: "pods"}, schema.GroupResource{Group: "batch", Resource: "jobs"}
	expect := func(name string, want [2]uint64) {
		t.Helper()
		var task protocol.Task
		task.Fence, task.ResourceFences = fences.ForGrant("sites", protocol.Key{Name: name}, at(0))
		if got := [...]uint64{task.FenceFor(pods).Count, task.FenceFor(jobs).Count}; got != want {
			t.Errorf("%s reads pods and jobs behind the fences %v, want %v", name, got, want)
		}
	}
	fences.RequireFor("sites", protocol.Key{Name: "a"}, pods)
	expect("a", [...]uint64{1, 0})
	expect("b", [...]uint64{0, 0})

	fences.Require("sites", protocol.Key{Name: "a"})
	expect("a", [...]uint64{2, 2})

	for i := range 5000 {
		fences.RequireFor("sites", protocol.Key{Name: fmt.Sprint(i)}, jobs)
	}
	expect("0", [...]uint64{0, 3})
}
