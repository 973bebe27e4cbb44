package core_test

import (
	"testing"

	"github.com/crdbus/crdbus/dispatcher/internal/core"
	"github.com/crdbus/crdbus/internal/protocol"
)

func TestAHandoverKeepsBackOffWhileHeldIsSlow(t *testing.T) {
	w := newWorld()
	for _, words := range [][]string{{"kind", "Site", "Established"}, {"worker", "w1", "sites", "for=Site"}, {"edit", "Site", "a"}, {"failed", "w1", "a"}} {
		w.command(t, words[0], words[1:])
		w.settle()
	}
	handover, _ := w.core.Handover()
	w.change("Site", "b", func(*protocol.Object) {}, true)

	w.core = core.New(core.Term{Epoch: w.epoch + 1, Previous: w.epoch, Handover: handover}, w.now)
	w.core.Catalog(w.watcher.catalog())
	w.greet()
	w.pass(lease/4, func() {})
	if runs := w.worker("w1").runs; len(runs) != 1 || runs[0].Key.Name != "b" {
		t.Errorf("want only the edited key running, got %+v", runs)
	}
	if a := w.explain("a")[0]; a.State != protocol.KeyRetrying || a.Attempts != 1 {
		t.Errorf("the failed key is %+v", a)
	}
}

// Neither lease names an object, but only one of them is on the empty key.
func TestARoutingLeaseIsNotAdoptedAsTheEmptyKey(t *testing.T) {
	w := newWorld()
	w.setKind("Site", protocol.Established)
	w.setKind("Theme", protocol.Established)
	worker := w.addWorker("w1", specOf("sites", options{"for": "Site", "watches": "Theme"}))
	w.lossy = true
	w.settle()
	w.deliver(w.transit[0])
	task := worker.runs[0]
	if task.Route == nil {
		t.Fatalf("want a routing task, got %+v", task.Task)
	}

	w.elect(protocol.Handover{})
	w.greet()
	if task.lease.Err() == nil {
		t.Error("the new leader did not refuse its predecessor's routing task")
	}
	if empty := w.explain(`""`)[0]; empty.State != protocol.KeyIdle {
		t.Errorf("the empty key is %s", empty.State)
	}
}
