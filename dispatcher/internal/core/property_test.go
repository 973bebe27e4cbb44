package core_test

import (
	"flag"
	"fmt"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/crdbus/crdbus/internal/protocol"
)

var objectNames = []string{"a", "b", "c", "d", "e"}

// checkOneAtATime is P3: no two runs of one object could write at the same moment.
func checkOneAtATime(runs []*run) error {
	for i, first := range runs {
		for _, second := range runs[i+1:] {
			if first.Key != second.Key {
				continue
			}
			for _, a := range first.writable {
				for _, b := range second.writable {
					if a.from.Before(a.to) && b.from.Before(b.to) && a.from.Before(b.to) && b.from.Before(a.to) {
						return fmt.Errorf("%s and %s could both write %s at %s", first.worker, second.worker, first.Key, b.from.Sub(start))
					}
				}
			}
		}
	}
	return nil
}

// checkNoLostWakeUp is P2: the controller has reconciled the object as it is now.
func checkNoLostWakeUp(runs []*run, controller string, object protocol.Object) error {
	if slices.ContainsFunc(runs, func(r *run) bool {
		return r.Controller == controller && r.succeeded && r.saw.UID == object.UID && r.saw.Generation == object.Generation
	}) {
		return nil
	}
	return fmt.Errorf("%s never reconciled generation %d of %s", controller, object.Generation, object.Key)
}

// checkStillWaiting is P5: a new leader has a waiting key's attempts, back-off and timer.
func checkStillWaiting(before protocol.KeyRecord, after []protocol.KeyRecord) error {
	if before.State != protocol.KeyRetrying && before.State != protocol.KeyTimed {
		return nil
	}
	if slices.ContainsFunc(after, func(r protocol.KeyRecord) bool {
		return r.Controller == before.Controller && r.Attempts == before.Attempts && r.RetryAt.Equal(before.RetryAt) && r.TimerAt.Equal(before.TimerAt)
	}) {
		return nil
	}
	return fmt.Errorf("%+v became %+v", before, after)
}

// checkTimerFired is P5 too: a run began soon after a timer was due.
func checkTimerFired(runs []*run, timer protocol.KeyRecord) error {
	if slices.ContainsFunc(runs, func(r *run) bool {
		return r.Controller == timer.Controller && r.Key == timer.Key && !r.began.Before(timer.TimerAt) && r.began.Before(timer.TimerAt.Add(time.Second))
	}) {
		return nil
	}
	return fmt.Errorf("the timer of %s, due at %s, did not fire", timer.Key, timer.TimerAt.Sub(start))
}

func TestCheckersRejectBadHistories(t *testing.T) {
	at := func(seconds int) time.Time { return start.Add(time.Duration(seconds) * time.Second) }
	key := protocol.Key{Name: "a"}
	ran := func(from, to int) *run {
		return &run{
			Task: protocol.Task{Lease: protocol.Lease{Controller: "c", Key: key}}, began: at(from), succeeded: true,
			saw: protocol.Object{UID: "1", Generation: 1}, writable: []span{{at(from), at(to)}},
		}
	}
	waiting := protocol.KeyRecord{Controller: "c", Key: key, State: protocol.KeyRetrying, Attempts: 3, TimerAt: at(5)}
	for name, err := range map[string]error{
		"overlapping runs": checkOneAtATime([]*run{ran(0, 2), ran(1, 3)}),
		"an unseen edit":   checkNoLostWakeUp([]*run{ran(0, 1)}, "c", protocol.Object{UID: "1", Generation: 2}),
		"lost attempts":    checkStillWaiting(waiting, []protocol.KeyRecord{{Controller: "c", TimerAt: at(5)}}),
		"a late timer":     checkTimerFired([]*run{ran(4, 5), ran(9, 10)}, waiting),
	} {
		if err == nil {
			t.Errorf("%s passed", name)
		}
	}
}

func (w *world) explain(name string) []protocol.KeyRecord {
	return w.core.Explain(protocol.Explain{Group: "example.com", Resource: "sites", Key: protocol.Key{Name: name}}).Keys
}

// Two controllers share a kind by claims, one of them gated, while messages are lost and delayed,
// workers pause, and leaders change.
func TestPromisesHoldInAnyInterleaving(t *testing.T) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "300", "rapid.steps": "120", "rapid.nofailfile": "true"} {
		if f := flag.Lookup(name); f.Value.String() == f.DefValue {
			if err := f.Value.Set(value); err != nil {
				t.Fatal(err)
			}
		}
	}
	rapid.Check(t, func(t *rapid.T) {
		w := newWorld()
		w.lossy = true
		w.setKind("Site", protocol.Established)
		w.setKind("Route", protocol.Established)
		for _, id := range []string{"red1", "red2"} {
			w.addWorker(id, specOf("red", options{"for": "Site", "requires": "Route", "claims": "red", "slots": "2"}))
		}
		w.addWorker("blue1", specOf("blue", options{"for": "Site", "claims": "blue", "slots": "2"}))
		actions := w.randomActions()
		actions[""] = func(*rapid.T) { w.settle() }
		t.Repeat(actions)

		timers := w.heal()
		if err := checkOneAtATime(w.runs); err != nil {
			t.Fatal(err)
		}
		for _, object := range w.kinds["Site"].objects {
			if err := checkNoLostWakeUp(w.runs, object.Fields[claimPath], object); err != nil {
				t.Fatal(err)
			}
		}
		for _, timer := range timers {
			if err := checkTimerFired(w.runs, timer); err != nil {
				t.Fatal(err)
			}
		}
		if len(w.heldKeys) > 0 {
			t.Fatalf("HELD is not empty at rest: %+v", w.heldKeys)
		}
	})
}

func (w *world) randomActions() map[string]func(*rapid.T) {
	name := func(t *rapid.T) string { return rapid.SampledFrom(objectNames).Draw(t, "object") }
	worker := func(t *rapid.T) *simWorker { return w.workers[rapid.IntRange(0, len(w.workers)-1).Draw(t, "worker")] }
	lost := func(t *rapid.T) bool { return rapid.IntRange(0, 4).Draw(t, "loss") == 4 }
	return map[string]func(*rapid.T){
		"edit": func(t *rapid.T) {
			provider := rapid.SampledFrom([]string{"red", "red", "blue"}).Draw(t, "provider")
			w.change("Site", name(t), func(o *protocol.Object) { editObject(o, options{"provider": provider}) }, lost(t))
		},
		"delete": func(t *rapid.T) {
			if object := name(t); w.kinds["Site"].objects[object].UID != "" && lost(t) {
				w.change("Site", object, nil, lost(t))
			}
		},
		"required kind": func(t *rapid.T) {
			if w.kinds["Route"] == nil {
				w.setKind("Route", protocol.Established)
			} else if lost(t) {
				w.setKind("Route", protocol.Absent)
			}
		},
		"deliver": func(t *rapid.T) {
			for len(w.transit) > 0 && !lost(t) {
				i := rapid.IntRange(0, len(w.transit)-1).Draw(t, "grant")
				if !lost(t) {
					w.deliver(w.transit[i])
				}
				w.transit = slices.Delete(w.transit, i, i+1)
			}
		},
		"finish": func(t *rapid.T) {
			from := worker(t)
			if i := slices.IndexFunc(from.runs, func(r *run) bool { return r.report == nil }); i >= 0 {
				w.finish(from.runs[i], rapid.SampledFrom([]protocol.Report{{}, {After: 30 * time.Second}, {Outcome: protocol.Failed, Error: "oops"}}).Draw(t, "report"))
			}
			if !from.silent {
				w.sendReports(from, lost(t))
			}
		},
		"reconnect": func(t *rapid.T) { worker(t).reconnected = true },
		"beat":      func(t *rapid.T) { w.beat(worker(t), lost(t)) },
		"pause":     func(t *rapid.T) { worker(t).silent = rapid.IntRange(0, 2).Draw(t, "silent") == 2 },
		"time":      func(t *rapid.T) { w.pass(step*time.Duration(rapid.IntRange(1, 60).Draw(t, "steps")), func() {}) },
		"save":      func(*rapid.T) { w.saveHeld() },
		"leader": func(t *rapid.T) {
			w.changeLeader(t, rapid.SampledFrom([]string{"stays", "stays", "hands over", "crashes", "crashes unsaved", "wiped"}).Draw(t, "leader"))
		},
	}
}

func (w *world) changeLeader(t *rapid.T, how string) {
	var handover protocol.Handover
	var waiting []protocol.KeyRecord
	switch how {
	case "stays":
		return
	case "wiped":
		clear(w.heldKeys)
		clear(w.heldControllers)
	case "hands over", "crashes":
		if w.saveHeld(); how == "hands over" {
			handover, _ = w.core.Handover()
		}
		for _, name := range objectNames {
			waiting = append(waiting, w.explain(name)...)
		}
	}
	w.elect(handover)
	for _, before := range waiting {
		if err := checkStillWaiting(before, w.explain(before.Key.Name)); err != nil {
			t.Fatal(err)
		}
	}
}

// heal ends the faults and lets all work succeed. It returns the timers that were still far off.
func (w *world) heal() (timers []protocol.KeyRecord) {
	w.lossy, w.transit = false, nil
	if w.kinds["Route"] == nil {
		w.setKind("Route", protocol.Established)
	}
	for _, worker := range w.workers {
		worker.silent = false
	}
	work := func() {
		for _, worker := range w.workers {
			for _, r := range worker.runs {
				if r.report == nil {
					w.finish(r, protocol.Report{})
				}
			}
			w.sendReports(worker, false)
		}
		w.saveHeld()
	}
	w.pass(3*lease, work)
	for _, record := range w.heldKeys {
		if record.TimerAt.After(w.now) {
			timers = append(timers, record)
		}
	}
	w.pass(2*time.Minute, work)
	return timers
}
