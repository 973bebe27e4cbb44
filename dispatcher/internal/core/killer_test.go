package core_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

func TestAHandlerThatKillsItsWorkerIsFoundWithinThreeDeaths(t *testing.T) {
	for name, busy := range map[string]bool{"alone on its worker": false, "beside a key that may be the cause": true} {
		t.Run(name, func(t *testing.T) {
			w := newWorld()
			spec := specOf("sites", options{"for": "Site", "watches": "Page"})
			w.setKind("Site", protocol.Established)
			w.setKind("Page", protocol.Established)
			worker := w.addWorker("w0", spec)
			w.pass(time.Second, func() {})

			w.lossy = true // No routing task is answered from now on.
			w.change("Page", "poison", func(*protocol.Object) {}, false)
			for death := range 3 {
				if busy {
					w.change("Site", fmt.Sprint(death), func(*protocol.Object) {}, false)
				}
				w.settle()
				w.kill(worker)
				w.pass(lease+time.Second, func() {})
				worker = w.addWorker(fmt.Sprint("w", death+1), spec)
				w.pass(step, func() {})
			}
			message := w.core.Status().Controllers[0].Message
			if blamed := strings.Contains(message, "kill the worker"); blamed == busy {
				t.Errorf("after three deaths, status says %q", message)
			}
		})
	}
}
