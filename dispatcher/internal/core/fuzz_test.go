package core_test

import (
	"testing"
	"time"

	"github.com/crdbus/crdbus/internal/bus"
)

// No message that decodes may crash the core, or cost a healthy controller its next wake-up.
func FuzzMessages(f *testing.F) {
	held := bus.Lease{Token: bus.Stamp{Epoch: 1, Count: 1}, Controller: "sites", Key: bus.Key{Name: "a"}}
	f.Add(bus.Encode(bus.Beat{Worker: "x", Sequence: 1, Revision: 1, Declares: true, Controllers: []bus.Controller{{Name: "y"}}, Leases: []bus.Lease{held}}))
	f.Add(bus.Encode(bus.Reports{Worker: "w", Reports: []bus.Report{{Lease: held, Interests: []bus.Interest{{Names: []string{"n", "n"}}}}}}))
	f.Add(bus.Encode(bus.Wakes{Controller: "sites", Wakes: []bus.Wake{{Key: bus.Key{Name: "b"}, After: -1}}}))
	f.Add(bus.Encode(bus.KeyRecord{Controller: "sites", Key: bus.Key{Name: "b"}, Attempts: -5, State: bus.KeyGated}))
	f.Fuzz(func(t *testing.T, data []byte) {
		w := newWorld()
		w.setKind("Site", bus.Established)
		w.addWorker("w", specOf("sites", options{"for": "Site"}))
		w.change("Site", "a", func(*bus.Object) {}, false)
		w.settle()

		w.lossy = true // grants to made-up workers go nowhere
		feed(data, func(beat bus.Beat) { w.core.Beat(beat) })
		feed(data, func(reports bus.Reports) { w.core.Reports(reports) })
		feed(data, func(wakes bus.Wakes) { w.core.Wake(wakes) })
		feed(data, func(record bus.KeyRecord) { w.core.Restore(bus.Stored{Keys: []bus.KeyRecord{record}}) })
		feed(data, func(record bus.ControllerRecord) {
			w.core.Restore(bus.Stored{Controllers: []bus.ControllerRecord{record}})
		})
		feed(data, w.core.Event)
		w.worker("w").silent = true
		w.pass(2*lease, w.saveHeld)
		w.core.Status()

		w.setKind("Healthy", bus.Established)
		healthy := w.addWorker("healthy worker", specOf("healthy controller", options{"for": "Healthy"}))
		w.change("Healthy", "z", func(*bus.Object) {}, false)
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
	if message, err := bus.Decode[M](data); err == nil {
		handle(message)
	}
}
