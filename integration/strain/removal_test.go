package strain_test

import (
	"fmt"
	"testing"

	"github.com/crdbus/crdbus/integration/testbed"
	"github.com/crdbus/crdbus/internal/protocol"
)

// The dispatcher hears nothing of the deletions until their kind has gone, and its watch has ended.
func TestDeletionsThatGoWithTheirCRDAreNotLost(t *testing.T) {
	t.Parallel()
	outages := map[string]outage{
		"a lone dispatcher stops": outages["a lone dispatcher stops"],
		"NATS restarts":           outages["NATS restarts"],
		"the watcher pauses beside a standby": func(f *fixture) func(func()) {
			leader := f.SpawnWatcher(f.t)
			f.StartDispatcher(f.t)
			return func(meanwhile func()) {
				testbed.Eventually(f.t, isReady(f.t, f.StartWatcher(f.t)))
				leader.Pause()
				meanwhile()
			}
		},
	}
	for name, outage := range outages {
		for _, routed := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s, routed %v", name, routed), func(t *testing.T) {
				f := newFixture(t, 2)
				cause := outage(f)
				f.runOperator(operator{Routed: routed})
				f.awaitIdle(2)
				f.awaitCheckpoint(0)

				cause(func() { f.cluster.Uninstall(t, f.widgets) })

				f.awaitDeletions(numbered(0), numbered(1))
				f.awaitStatus(func(c protocol.ControllerStatus) bool { return c.Keys == protocol.KeyCounts{} })
			})
		}
	}
}
