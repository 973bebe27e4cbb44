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
	w.core.Catalog(protocol.Catalog{Pulse: w.pulse(), Kinds: []protocol.Kind{w.kinds["Site"].record}})
	w.greet()
	w.pass(lease/4, func() {})
	if runs := w.worker("w1").runs; len(runs) != 1 || runs[0].Key.Name != "b" {
		t.Errorf("want only the edited key running, got %+v", runs)
	}
	if a := w.explain("a")[0]; a.State != protocol.KeyRetrying || a.Attempts != 1 {
		t.Errorf("the failed key is %+v", a)
	}
}
