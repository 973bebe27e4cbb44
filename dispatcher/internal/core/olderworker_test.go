package core_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/crdbus/crdbus/internal/protocol"
)

// The roles are upgraded before the workers, so a worker may know nothing of a message's newer fields.

// do plays commands as a scenario does.
func (w *world) do(t *testing.T, commands ...string) {
	t.Helper()
	for _, command := range commands {
		words := strings.Fields(command)
		w.command(t, words[0], words[1:])
		w.settle()
		w.saveHeld()
	}
}

// startOlderRouting makes a change, and gives its routing task to a worker that keeps only the first
// fields of a lease. The task is left running.
func (w *world) startOlderRouting(t *testing.T, change string) *run {
	t.Helper()
	w.lossy = true
	defer func() { w.lossy, w.transit = false, nil }()
	w.do(t, change)
	if len(w.transit) != 1 || w.transit[0].Grants.Tasks[0].Route == nil {
		t.Fatalf("want one routing task, got %+v", w.transit)
	}
	delivery := w.transit[0]
	task := &delivery.Grants.Tasks[0]
	task.Lease = protocol.Lease{Token: task.Token, Controller: task.Controller, Key: task.Key}
	w.deliver(delivery)
	runs := w.worker(delivery.Worker).runs
	return runs[len(runs)-1]
}

func (w *world) grantedKeys() (keys []string) {
	for _, r := range w.runs {
		keys = append(keys, keyText(r.Key))
	}
	return keys
}

func TestAnOlderWorkersRoutingTaskIsNotAdoptedAsTheEmptyKey(t *testing.T) {
	w := newWorld()
	w.do(t, "kind Site Established", "kind Theme Established", "worker w1 sites for=Site watches=Theme")
	routing := w.startOlderRouting(t, "edit Theme dark target=a")

	w.do(t, "leader crashes")
	w.finish(routing, protocol.Report{Outcome: protocol.Failed})
	w.do(t, "wait 2500ms", "done w1 a")
	w.pass(time.Minute, w.saveHeld)

	if got := w.grantedKeys(); !slices.Equal(got, []string{"a"}) {
		t.Errorf("granted %v, want only a", got)
	}
}

func TestAnOlderWorkerHearsOfAnObjectThatLeavesItsClaim(t *testing.T) {
	w := newWorld()
	w.do(t, "kind Site Established", "worker w1 red for=Site claims=red routed", "edit Site a provider=red", "done w1 a")
	routing := w.startOlderRouting(t, "edit Site a provider=blue")

	report := w.route(w.worker("w1"), routing.Route)
	for i := range report.Routed.Wakes {
		report.Routed.Wakes[i].Claimed = protocol.Claimed{}
	}
	w.finish(routing, report)
	w.do(t, "wait 1s")

	if got := w.grantedKeys(); !slices.Equal(got, []string{"a", "a"}) {
		t.Errorf("granted %v, want a once more, to undo the work on it", got)
	}
}
