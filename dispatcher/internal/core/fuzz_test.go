package core_test

import (
	"testing"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// No message that decodes may crash the core, or cost a healthy controller its next wake-up.
func FuzzMessages(f *testing.F) {
	held := protocol.Lease{Token: protocol.Token{Epoch: 1, Count: 1}, Controller: "sites", Key: protocol.Key{Name: "a"}}
	f.Add(protocol.Encode(protocol.Heartbeat{Worker: "x", Protocol: protocol.Revision, Epoch: 1, Sequence: 1, Declaration: 1, Declares: true, Controllers: []protocol.Controller{{Name: "y"}}, Leases: []protocol.HeldLease{{Lease: held, Cancelled: true}}}))
	f.Add(protocol.Encode(protocol.Reports{Worker: "w", Reports: []protocol.Report{{Lease: held, Interests: []protocol.Interest{{Names: []string{"n", "n"}}}}}}))
	f.Add(protocol.Encode(protocol.Wakes{Controller: "sites", Wakes: []protocol.Wake{{Key: protocol.Key{Name: "b"}, After: -1}}}))
	f.Add(protocol.Encode(protocol.KeyRecord{Controller: "sites", Key: protocol.Key{Name: "b"}, Attempts: -5, State: protocol.KeyGated}))
	f.Fuzz(func(t *testing.T, data []byte) {
		w := newWorld()
		w.setKind("Site", protocol.Established)
		w.addWorker("w", specOf("sites", options{"for": "Site"}))
		w.change("Site", "a", func(*protocol.Object) {}, false)
		w.settle()

		w.lossy = true // grants to made-up workers go nowhere
		feed(data, func(heartbeat protocol.Heartbeat) { w.core.Heartbeat(heartbeat) })
		feed(data, func(reports protocol.Reports) { w.core.Reports(reports) })
		feed(data, func(wakes protocol.Wakes) { w.core.Wake(wakes) })
		feed(data, func(record protocol.KeyRecord) { w.core.RestoreKeys([]protocol.KeyRecord{record}) })
		feed(data, func(record protocol.ControllerRecord) {
			w.core.Restore(protocol.Stored{Controllers: []protocol.ControllerRecord{record}})
		})
		feed(data, func(checkpoint protocol.Checkpoint) {
			record := protocol.ControllerRecord{Controller: w.worker("w").spec}
			w.core.Restore(protocol.Stored{Controllers: []protocol.ControllerRecord{record}, Checkpoints: []protocol.Checkpoint{checkpoint}})
		})
		feed(data, w.core.Event)
		w.worker("w").silent = true
		w.pass(2*lease, w.saveHeld)
		w.core.Status()

		w.setKind("Healthy", protocol.Established)
		healthy := w.addWorker("healthy worker", specOf("healthy controller", options{"for": "Healthy"}))
		w.change("Healthy", "z", func(*protocol.Object) {}, false)
		w.transit = nil
		w.pass(time.Second, func() {})
		for _, delivery := range w.transit {
			if delivery.Worker == healthy.id {
				return
			}
		}
		t.Error("a healthy controller got no work")
	})
}

func feed[M any](data []byte, handle func(M)) {
	if message, err := protocol.Decode[M](data); err == nil {
		handle(message)
	}
}
